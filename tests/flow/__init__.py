"""Tests that need synthesis, proofs, LiteX, torch, downloads or a cluster, or builds that few tests use."""
