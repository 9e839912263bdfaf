"""NVIDIA's rules, in which terms are truncated to a common last place before they are added."""

import dataclasses

import numpy as np

from bwgmma.model.dot import aligned_quick
from bwgmma.model.dot.factors import ABSENT, Factors, chain, exponents_of, nominal_exponents, power_of_two
from bwgmma.model.formats import FP16, Format
from bwgmma.model.modes import Rounding
from bwgmma.model.profiles import HOPPER, Aligned, Product, Runs
from bwgmma.model.rounding import widen


def accumulate(a: Factors, b: Factors, c: np.ndarray, product: Product) -> np.ndarray:
    rule, fmt = product.rule, product.c
    assert isinstance(rule, Aligned)
    if aligned_quick.applies(a, b, c, rule, fmt):
        return chain(a, b, c, rule.group, aligned_quick.Step(rule, c.shape))

    def step(a: Factors, b: Factors, c: np.ndarray) -> np.ndarray:
        shift = _shift(largest_exponent(a, b), c, rule, fmt)
        return _add_and_round(truncated_sum(a, b, shift), c, shift, rule, fmt)

    return chain(a, b, c, rule.group, step)


def accumulate_interleaved(a: Factors, b: Factors, c: np.ndarray, product: Product) -> np.ndarray:
    group = product.rule.group
    order = np.argsort(np.arange(group) % 4 >= 2, stable=True)
    a, b = (dataclasses.replace(side, exponents=nominal_exponents(side.values, FP16)) for side in (a, b))
    in_fp16 = dataclasses.replace(product, rule=HOPPER)
    for k in range(0, a.values.shape[1], group):
        products = accumulate(a[k + order], b[k + order], np.zeros_like(c), in_fp16)
        c = widen((c + products).astype(product.c.dtype))  # float64 is wide enough to round a sum twice.
    return c


def accumulate_runs(a: Factors, b: Factors, c: np.ndarray, product: Product) -> np.ndarray:
    rule, fmt = product.rule, product.c
    assert isinstance(rule, Runs)

    def step(a: Factors, b: Factors, c: np.ndarray) -> np.ndarray:
        sums, exponents = [], []
        for k in range(0, rule.group, rule.run):
            left, right = a[k : k + rule.run], b[k : k + rule.run]
            sums.append(left.values.mT @ right.values)
            scales = 0
            if left.scale_exponents is not None and right.scale_exponents is not None:
                scales = left.scale_exponents[:, 0, :, None] + right.scale_exponents[:, 0, None]
            exponents.append(np.where(np.abs(left.values).mT @ np.abs(right.values) > 0, scales, ABSENT))
        shift = _shift(np.max(exponents, axis=0), c, rule, fmt)
        return _add_and_round(np.trunc(np.ldexp(sums, shift)).sum(axis=0), c, shift, rule, fmt)

    return chain(a, b, c, rule.group, step)


def largest_exponent(a: Factors, b: Factors) -> np.ndarray:
    """The largest nominal exponent of a non-zero product, or one far below all others."""
    largest = np.full((), ABSENT, np.int32)
    for k in range(a.values.shape[1]):
        largest = np.maximum(largest, a.exponents[:, k, :, None] + b.exponents[:, k, None])
    return largest


def _shift(largest: np.ndarray, c: np.ndarray, rule: Aligned, fmt: Format) -> np.ndarray:
    """The power of two that makes the group's last place 1."""
    return rule.align_bits - np.maximum(np.maximum(largest, nominal_exponents(c, fmt)), rule.floor(fmt))


def truncated_sum(a: Factors, b: Factors, shift: np.ndarray) -> np.ndarray:
    """The sum of the products, each times 2^shift and cut toward zero."""
    scale, total = power_of_two(shift), np.zeros(shift.shape)
    for k in range(a.values.shape[1]):
        total += np.trunc(a.values[:, k, :, None] * b.values[:, k, None] * scale)
    return total


def _add_and_round(products: np.ndarray, c: np.ndarray, shift: np.ndarray, rule: Aligned, fmt: Format) -> np.ndarray:
    scale = power_of_two(shift)
    total = (products + np.trunc(c * scale)) / scale
    if fmt == FP16:
        return widen(total.astype(np.float16)) + 0.0  # Adding +0 makes every zero +0.
    step = power_of_two(np.maximum(exponents_of(total), fmt.min_exponent) - rule.kept_bits)
    to_integer = np.rint if rule.rounding is Rounding.NEAREST_EVEN else np.trunc
    return widen((to_integer(total / step) * step).astype(np.float32)) + 0.0
