"""Rows in which one of softmax's three products lies right beside the point where it is cut.

Only there can a multiplier's lowest bits change a result; random rows show them once in a million.
"""

import numpy as np

from bwgmma.model import softmax as model
from bwgmma.model import softmax_constants as const
from bwgmma.model.formats import FP16, FP32
from bwgmma.tb.operations import SoftmaxRows

LENGTH = 32
RATE_CUT = FP32.frac_bits + const.LOG2E_BITS - const.RATE_BITS
POWER_CUT = const.GAP_BITS + const.RATE_BITS - const.CURVE_IN_BITS
PRODUCT_CUT = 2 * const.CURVE_OUT_BITS - const.PRODUCT_BITS


def _row(gaps: np.ndarray, significand: int = 1 << FP32.frac_bits) -> SoftmaxRows:
    """Under a maximum of 0, in the format and scale that show the most bits."""
    scores = np.append(0, -gaps).astype(np.float32)
    return SoftmaxRows(scores[None], FP16, significand / 2**FP32.frac_bits, FP16.max_exponent)


def _beside(values: np.ndarray, period: int, count: int) -> np.ndarray:
    """The places of the values that are nearest to a multiple of the period, on either side."""
    return np.argpartition(np.abs((values + period // 2) % period - period // 2), count)[:count]


def rate_edges(rng: np.random.Generator, count: int) -> list[SoftmaxRows]:
    significands = np.arange(1 << FP32.frac_bits, 2 << FP32.frac_bits)
    nearest = significands[_beside(significands * const.LOG2E, 1 << RATE_CUT, count // 4)]
    return [_row(rng.uniform(4, 10, LENGTH - 1), int(each)) for each in rng.choice(nearest, count)]


def power_edges(rng: np.random.Generator, count: int) -> list[SoftmaxRows]:
    rows = []
    while len(rows) < count:
        significand = int(rng.integers(1 << FP32.frac_bits, 3 << FP32.frac_bits - 1))
        if (rate := significand * const.LOG2E >> RATE_CUT) % 2:
            ends = rng.integers(-8, 8, LENGTH - 1) << rng.integers(0, 8, LENGTH - 1)
            rows.append(_row(ends * pow(rate, -1, 1 << POWER_CUT) % (1 << POWER_CUT) / 2**const.GAP_BITS, significand))
    return rows


def product_edges(rng: np.random.Generator, count: int) -> list[SoftmaxRows]:
    """Two large weights set the reciprocal. The others are too small to move it, and are picked to suit it."""
    gaps, zero, one = 17 + np.arange(1 << 17) / 2**17, np.zeros(1), 2**const.CURVE_OUT_BITS
    mantissas = (model.exponential(-gaps, zero, 1.0)[0] * one).astype(np.int64)
    rows = []
    for second in rng.uniform(0, 3, (count, 1)).astype(np.float32):
        weight, octaves = model.exponential(-second.astype(np.float64), zero, 1.0)
        products = mantissas * int(model.reciprocal(1 + np.ldexp(weight, -octaves))[0][0] * one)
        step = np.where(products < one**2 // 2, one**2 // 4, one**2 // 2) >> FP16.frac_bits
        # Above an even code, a cut product rounds up once it is past the tie.
        turning = step // 2 + np.where(products // step % 2, 0, 1 << PRODUCT_CUT)
        rows.append(_row(np.append(second, gaps[_beside(products % step - turning, one**2, LENGTH - 2)])))
    return rows
