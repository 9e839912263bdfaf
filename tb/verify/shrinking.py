"""Making a failing dot product simpler, one step at a time."""

import itertools

import numpy as np

from bwgmma.model.profiles import Product
from bwgmma.model.rounding import decode, encode
from bwgmma.tb.benches.dot_cases import Cases


def complexity(a: np.ndarray, b: np.ndarray, c: np.ndarray, product: Product) -> np.ndarray:
    """Terms count most, then operands that are not 1, then set bits."""
    words = c.view(product.c.code_dtype)
    operands = ((a, product.a), (b, product.b))
    unusual = sum(((x != 0) & (decode(x, fmt) != 1)).sum(axis=-1) for x, fmt in operands)
    ones = sum(np.bitwise_count(x).sum(axis=-1, dtype=int) for x, _ in operands) + np.bitwise_count(words)
    return (((a | b) != 0).sum(axis=-1) + (words != 0)) * 2**24 + unusual * 2**12 + ones


def simpler_cases(a: np.ndarray, b: np.ndarray, c: np.ndarray, product: Product) -> Cases:
    places, words = np.flatnonzero(a | b), c.view(product.c.code_dtype)
    parts = [part for pieces in (2, 4, len(places)) for part in np.array_split(places, max(pieces, 1))]
    kept = [~np.isin(np.arange(len(a)), part) for part in parts]
    variants = [(a * each, b * each, words) for each in kept] + [
        (a, b, words & mask) for mask in (0 * words, words - 1, product.c.magnitude_mask)
    ]
    for k, (side, fmt) in itertools.product(places[:4], enumerate((product.a, product.b))):
        one = 1 if fmt.is_integer else int(encode(np.ones(1), fmt)[0]) << fmt.ignored_bits
        code = int((a, b)[side][k])
        for simpler in (one, code & code - 1):
            changed = [a.copy(), b.copy()]
            changed[side][k] = simpler
            variants.append((changed[0], changed[1], words))
    left, right, addends = (np.stack(each) for each in zip(*variants, strict=True))
    addends = addends[:, 0].view(c.dtype)
    smaller = complexity(left, right, addends, product) < complexity(a[None], b[None], c, product)
    return left[smaller], right[smaller], addends[smaller]
