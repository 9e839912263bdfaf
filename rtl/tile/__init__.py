"""The tile: banked memories, six engines, and the front end that keeps their work in order."""
