"""Tests that need no tool: no simulator, compiler, torch or network."""
