"""Bounds on the exponents of a product's sums, found without computing it."""

import math

import numpy as np

from bwgmma.graph.jobs import Gemm
from bwgmma.model.formats import FP32, Format, format_of
from bwgmma.model.rounding import decode, widen
from bwgmma.progress import PIECE, pieces_of


def exponent_range(codes: np.ndarray, fmt: Format | None) -> tuple[float, float]:
    """Of the finite values but zero: the last place of the smallest, and the place above the largest.

    Block scales come without a format, and have at most three bits of fraction.
    """
    low, high = math.inf, -math.inf
    for piece in pieces_of(codes, PIECE):
        values = widen(piece) if fmt is None else decode(piece, fmt)
        if (exponents := np.frexp(values[np.isfinite(values) & (values != 0)])[1]).size:
            low, high = min(low, int(exponents.min())), max(high, int(exponents.max()))
    return low - 4 if fmt is None else max(low - 1 - fmt.frac_bits, fmt.tiny_exponent), high


def product_range(job: Gemm) -> tuple[float, float]:
    """Each finite product is a multiple of 2 to the first, and less than 2 to the second."""
    factors = [(job.operands.a, job.product.a), (job.operands.b, job.product.b)]
    ranges = [exponent_range(*each) for each in (*factors, *((x, None) for x in job.operands.scales or ()))]
    return sum(low for low, _ in ranges), sum(high for _, high in ranges)


def sum_exponents(job: Gemm) -> tuple[int, int]:
    """The same for the sums without c. Narrow formats bound them well enough, and spare a look at the operands."""
    a, b = job.product.a, job.product.b
    low, high = a.tiny_exponent + b.tiny_exponent, a.max_exponent + b.max_exponent + 2
    if job.operands.scales or max(a.exp_bits, b.exp_bits) >= FP32.exp_bits:
        low, high = product_range(job)
    return int(min(low, 0)), int(max(high, 0)) + job.operands.a.shape[2].bit_length()


def stays_normal(job: Gemm, exponent: int) -> bool:
    """Whether no number on the way to `2^exponent * (a @ b) + c` can be subnormal in FP32, overflow, or be -0."""
    low, high = sum_exponents(job)
    if job.c is not None and (fmt := format_of(job.c.dtype)):
        codes = job.c.view(fmt.code_dtype)
        if any((piece == 1 << fmt.magnitude_bits).any() for piece in pieces_of(codes, PIECE)):
            return False
        c_low, c_high = exponent_range(codes, fmt)
        low, high = min(low, c_low - exponent), max(high, c_high - exponent) + 1
    return FP32.min_exponent <= min(low, low + exponent, -exponent) and max(high, high + exponent) < FP32.max_exponent
