"""AMD's rule for the MI300's matrix instructions."""

import numpy as np

from bwgmma.model.dot.aligned import largest_exponent, truncated_sum
from bwgmma.model.dot.factors import ABSENT, Factors, chain, nominal_exponents
from bwgmma.model.formats import FP32
from bwgmma.model.profiles import Cdna3, Product
from bwgmma.model.rounding import widen

ALIGN_BITS, SUM_BITS, NORMAL_BITS = 24, 32, 31
FP8_REACH = 25  # A C this many binades below FP8 products still counts.
TOO_LARGE = 2.0**128


def accumulate(a: Factors, b: Factors, c: np.ndarray, product: Product) -> np.ndarray:
    rule = product.rule
    assert isinstance(rule, Cdna3)

    def step(a: Factors, b: Factors, c: np.ndarray) -> np.ndarray:
        lanes = [(a[n :: rule.lanes], b[n :: rule.lanes]) for n in range(rule.lanes)]
        exponents = [np.maximum(largest_exponent(*lane), 4 * FP32.min_exponent) for lane in lanes]
        shared = np.max(exponents, axis=0)
        products = np.zeros(c.shape)
        for lane, exponent in zip(lanes, exponents, strict=True):
            products += np.floor(np.ldexp(truncated_sum(*lane, ALIGN_BITS - exponent), exponent - shared))
        c_exponent = np.maximum(nominal_exponents(c, FP32), FP32.min_exponent)
        top = np.maximum(shared, c_exponent)
        if rule.lanes > 1:
            c = np.where(c_exponent < top - FP8_REACH, 0, c)
        total = _floor(np.ldexp(products, shared - ALIGN_BITS), top - SUM_BITS) + _floor(c, top - ALIGN_BITS) + 0.0
        place = np.maximum(nominal_exponents(total, FP32), FP32.min_exponent) - NORMAL_BITS
        return widen(_floor(total, place).astype(np.float32))

    for k in range(0, a.values.shape[1], rule.group):
        left, right = a[k : k + rule.group], b[k : k + rule.group]
        if left.exponents.max(initial=ABSENT) + right.exponents.max(initial=ABSENT) >= FP32.max_exponent:
            terms = left.values[..., None] * right.values[:, :, None]
            infinite = np.where(np.abs(terms) >= TOO_LARGE, terms * np.inf, -0.0).sum(axis=1)
            c = np.where(infinite == 0, c, c + infinite)
        c = chain(left, right, c, rule.group, step)
    return c


def _floor(values: np.ndarray, place: np.ndarray) -> np.ndarray:
    return np.ldexp(np.floor(np.ldexp(values, -place)), place)
