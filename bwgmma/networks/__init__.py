"""Importers, which turn a network into graphs."""
