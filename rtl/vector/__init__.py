"""Arithmetic on rows of FP32 numbers, element by element."""
