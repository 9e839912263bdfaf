"""Tests that need a simulator or the C compiler."""
