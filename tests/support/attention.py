"""Operands for the tests of attention."""

import numpy as np

import bwgmma


def fp8(values):
    return bwgmma.convert(np.asarray(values, np.float32))


def operands(rng, heads, key_heads, queries, keys, size, value_size=None, batch=()):
    shapes = (heads, queries, size), (key_heads, keys, size), (key_heads, keys, value_size or size)
    return [bwgmma.convert(rng.normal(size=batch + shape).astype(np.float32)) for shape in shapes]
