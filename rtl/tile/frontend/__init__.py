"""From an accepted instruction to an engine's command: decoding, order and status."""
