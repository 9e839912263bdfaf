"""Whole language models. The host looks up embeddings and picks tokens; the tile does everything between."""
