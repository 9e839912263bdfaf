"""The tile: its instruction set and register map as tables, and a model that executes them."""
