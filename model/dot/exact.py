"""A group's exact sum, rounded once. For any operands; `exact_quick` is for the usual ones."""

import numpy as np

from bwgmma.model.dot.factors import Factors, chain
from bwgmma.model.dot.limbs import wide_sum
from bwgmma.model.formats import FP64, Format
from bwgmma.model.profiles import Product
from bwgmma.model.rounding import round_to_odd, widen

FLOAT64_BITS = FP64.frac_bits + 1


def accumulate(a: Factors, b: Factors, c: np.ndarray, product: Product) -> np.ndarray:
    group, fmt = product.rule.group, product.c
    spread = sum(side.exponent_range[1] - side.exponent_range[0] for side in (a, b)) if group > 1 else 0
    # Each significand is below 2, or below 4 with a scale's fraction in it.
    bits = spread + a.frac_bits + b.frac_bits + 4 + (group - 1).bit_length()
    add = _narrow_sum if bits <= FLOAT64_BITS and FP64 not in (product.a, product.b, fmt) else wide_sum

    def step(a: Factors, b: Factors, c: np.ndarray) -> np.ndarray:
        d, is_zero = add(a, b, c, fmt)
        d[is_zero] = 0.0
        if (is_zero := is_zero & np.signbit(c)).any():  # Terms of one sign that sum to zero are all zeros.
            d[is_zero & (np.copysign(1, a.values).mT @ np.copysign(1, b.values) == -group)] = -0.0
        return d

    return chain(a, b, c, group, step)


def _narrow_sum(a: Factors, b: Factors, c: np.ndarray, fmt: Format) -> tuple[np.ndarray, np.ndarray]:
    """For products whose sum float64 holds. Also where the exact result is zero."""
    products = a.values.mT @ b.values
    nearest = c + products
    # Knuth's two-sum gives what float64 dropped, so that it cannot round a second time.
    from_products = nearest - c
    error = (c - (nearest - from_products)) + (products - from_products)
    return widen(round_to_odd(nearest, error).astype(fmt.dtype)), nearest == 0
