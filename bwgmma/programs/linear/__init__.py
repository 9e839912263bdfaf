"""The job of a linear layer: a product in FP8 that the vector unit finishes."""
