"""Plain definitions in exact fractions. They share no code with the model or the RTL."""

import math
from fractions import Fraction

import numpy as np


def bits(values):
    values = np.asarray(values)
    return values.view(f"u{values.itemsize}")


def same_bits(got, wanted):
    assert np.shape(got) == np.shape(wanted)
    np.testing.assert_array_equal(bits(got), bits(wanted))


def nearest_even(value, dtype):
    """A non-zero fraction rounded once to a numpy float type."""
    info = np.finfo(dtype)
    exponent = abs(value).numerator.bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size = round(abs(value) / step) * step
    return dtype(math.copysign(math.inf if size > Fraction(float(info.max)) else size, -1 if value < 0 else 1))


def exact_dot(a, b, c):
    """One result of profile `exact`, in c's type: one rounding for each 32 products."""
    dtype = type(c)
    pairs = [(float(x), float(y)) for x, y in zip(a, b, strict=True)]
    pairs += [(0.0, 0.0)] * (-len(pairs) % 32)
    for start in range(0, len(pairs), 32):
        terms = [(float(c), 1.0), *pairs[start : start + 32]]
        if special := [x * y for x, y in terms if not (math.isfinite(x) and math.isfinite(y))]:
            c = dtype(sum(special))
        elif total := sum(Fraction(x) * Fraction(y) for x, y in terms):
            c = nearest_even(total, dtype)
        else:
            c = dtype(-0.0 if all(math.copysign(1, x) != math.copysign(1, y) for x, y in terms) else 0.0)
    return np.array(np.iinfo(bits(c).dtype).max >> 1, bits(c).dtype).view(dtype)[()] if np.isnan(c) else c


def float64_softmax(scores, scale=1.0):
    """For rows without NaN or +Inf. A wholly masked row gives zeros."""
    scores = scores.astype(np.float64)
    top = np.maximum(scores.max(axis=-1, keepdims=True), -np.finfo(np.float32).max)
    weights = np.exp(scale * (scores - top))
    return weights / np.maximum(weights.sum(axis=-1, keepdims=True), 1)
