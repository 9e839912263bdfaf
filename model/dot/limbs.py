"""Exact sums of any width, as arrays of 24-bit digits."""

from collections.abc import Iterator

import numpy as np

from bwgmma.model.dot.factors import Factors
from bwgmma.model.formats import FP64, Format

BITS = 24  # So that float64 holds a sum of 32 products of two limbs.
HEADROOM = 2  # Limbs for carries and the sign.


def wide_sum(a: Factors, b: Factors, c: np.ndarray, fmt: Format) -> tuple[np.ndarray, np.ndarray]:
    """`c + a.T @ b` rounded once to nearest even, and where it is exactly zero."""
    parts = [(place, limb.astype(np.int64)) for place, limb in _limbs(c)]
    right = list(_limbs(b.values))
    sums: dict[int, np.ndarray] = dict(parts)
    for i, x in _limbs(a.values):
        for j, y in right:
            sums[i + j] = sums.get(i + j, 0) + (x.mT @ y).astype(np.int64)
    low = min(sums, default=0)
    digits = np.zeros((max(sums, default=0) - low + 1 + HEADROOM, *c.shape), np.int64)
    for place, limb in sums.items():
        digits[place - low] = limb
    _carry(digits)
    negative = digits[-1] < 0
    digits *= np.where(negative, -1, 1)
    _carry(digits)
    size = _rounded(digits.astype(np.float64), low, fmt)
    return np.where(negative, -size, size), np.asarray(~digits.any(axis=0))


def _limbs(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Signed digits with their places, leaving out those that are zero throughout."""
    half, exponent = np.frexp(values)
    present = exponent[half != 0]
    if present.size:
        precision = FP64.frac_bits + 1
        for place in range((int(present.min()) - precision) // BITS, (int(present.max()) - 1) // BITS + 1):
            whole = np.trunc(np.ldexp(half, np.clip(exponent - place * BITS, -1, precision + BITS)))
            limb = whole - np.trunc(whole * 2.0**-BITS) * 2.0**BITS
            if limb.any():
                yield place, limb


def _carry(digits: np.ndarray) -> None:
    for place in range(len(digits) - 1):
        digits[place + 1] += digits[place] >> BITS
        digits[place] &= (1 << BITS) - 1


def _rounded(digits: np.ndarray, low: int, fmt: Format) -> np.ndarray:
    weights = (BITS * (low + np.arange(len(digits), dtype=np.int32))).reshape(-1, *[1] * (digits.ndim - 1))
    leading = np.where(digits > 0, weights + np.frexp(digits)[1] - 1, fmt.min_exponent).max(axis=0)
    step = np.maximum(leading, fmt.min_exponent) - fmt.frac_bits
    # Digits share no bit, so each can be cut at the last place by itself.
    steps = np.ldexp(digits, np.clip(weights - step, -2 * BITS, fmt.bits))
    whole = np.floor(steps)
    rest = steps - whole
    half, below_half = (rest >= 0.5).any(axis=0), ((rest != 0) & (rest != 0.5)).any(axis=0)
    truncated = whole.sum(axis=0)
    size = np.ldexp(truncated + (half & (below_half | (truncated % 2 == 1))), step)
    return np.where(size > fmt.largest, np.inf, size)
