"""Softmax, bit for bit as the unit computes it.

Every step is exact arithmetic on float64 followed by a stated truncation; `softmax_constants` has the widths.
"""

import numpy as np

from bwgmma.model import softmax_constants as const
from bwgmma.model.formats import FP32, Format
from bwgmma.model.rounding import encode, widen
from bwgmma.model.softmax_constants import Curve


def softmax(scores: np.ndarray, fmt: Format, scale: float = 1.0, out_exponent: int = 0) -> np.ndarray:
    """The codes of `2^out_exponent * softmax(scale * scores)` along the last axis of a float32 array."""
    values = widen(scores)
    invalid = ~(values < np.inf).all(axis=-1, keepdims=True)
    visible = np.isfinite(values) & ~invalid
    maximum = np.where(visible, values, -FP32.largest).max(axis=-1, keepdims=True)
    mantissa, right_shift = exponential(np.where(visible, values, maximum), maximum, scale)
    mantissa[~visible] = 0
    total = _truncate(np.ldexp(mantissa, -right_shift), const.SUM_BITS).sum(axis=-1, keepdims=True)
    # A row with nothing visible has only zero weights, so any divisor serves.
    inverse, total_exponent = reciprocal(np.maximum(total, 1))
    product = _truncate(mantissa * inverse, const.PRODUCT_BITS)
    codes = encode(np.ldexp(product, out_exponent - right_shift - total_exponent), fmt)
    return np.where(invalid, fmt.magnitude_mask, codes)


def exponential(scores: np.ndarray, maximum: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """`exp(scale * (scores - maximum))` as `mantissa * 2^-right_shift`, for finite scores up to `maximum`."""
    larger = np.maximum(np.maximum(np.abs(scores), np.abs(maximum)), 2.0**FP32.min_exponent)
    step = np.ldexp(1.0, _split(larger)[1] - FP32.frac_bits - const.GUARD_BITS)
    difference = (np.trunc(maximum / step) - np.trunc(scores / step)) * step

    scale_significand, scale_exponent = _split(np.asarray(scale, np.float64))
    rate = _truncate(scale_significand * const.LOG2E / 2**const.LOG2E_BITS, const.RATE_BITS)
    gap = _truncate(np.ldexp(difference, scale_exponent), const.GAP_BITS)
    power = _truncate(gap * rate, const.CURVE_IN_BITS)
    vanishes = (gap >= 2**const.GAP_INT_BITS) | (power >= 2**const.RIGHT_SHIFT_BITS)
    fraction, right_shift = np.modf(np.where(vanishes, 0, power))
    return np.where(vanishes, 0, interpolate(const.HALVING, fraction)), right_shift.astype(np.int32)


def reciprocal(total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`1 / total` as `mantissa * 2^-exponent`."""
    significand, exponent = _split(total)
    return interpolate(const.RECIPROCAL, _truncate(significand - 1, const.CURVE_IN_BITS)), exponent


def interpolate(curve: Curve, x: np.ndarray) -> np.ndarray:
    """The curve at x in [0, 1): the knot before it, less the truncated fall since then."""
    knots = np.array(curve.knots, np.float64)
    past, before = np.modf(x * (len(knots) - 1))
    index = before.astype(np.intp)
    return (knots[index] - np.floor(past * -np.diff(knots)[index])) / 2**const.CURVE_OUT_BITS


def _split(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A significand in [1, 2) and its exponent."""
    half, exponent = np.frexp(x)
    return 2 * half, exponent - 1


def _truncate(x: np.ndarray, fraction_bits: int) -> np.ndarray:
    return np.floor(x * 2.0**fraction_bits) / 2.0**fraction_bits
