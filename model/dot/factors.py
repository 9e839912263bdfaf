"""Operands as numbers, and the chain of groups that every rule shares."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bwgmma.model.formats import E4M3, FP64, Format
from bwgmma.model.matrices import Matrices, pad
from bwgmma.model.profiles import Product
from bwgmma.model.rounding import decode, widen

ABSENT = -10_000  # The exponent of a zero, which takes no part in alignment.


@dataclass(frozen=True)
class Factors:
    """One operand, [batch, K, rows or columns], with its scales applied."""

    values: np.ndarray  # float64, with 0 in place of what is not finite.
    exponents: np.ndarray  # Nominal: a subnormal has the smallest normal number's.
    frac_bits: int  # Each value is a multiple of 2^(exponent - frac_bits).
    signs: np.ndarray | None = None  # If any value is not finite: those, and -1, 0 or 1 for the others.
    scale_exponents: np.ndarray | None = None

    def __getitem__(self, ks: slice | np.ndarray) -> "Factors":
        signs, scales = (None if x is None else x[:, ks] for x in (self.signs, self.scale_exponents))
        return Factors(self.values[:, ks], self.exponents[:, ks], self.frac_bits, signs, scales)

    @cached_property
    def exponent_range(self) -> tuple[int, int]:
        present = self.exponents[self.exponents > ABSENT // 2]
        return (int(present.min()), int(present.max())) if present.size else (0, 0)


def exponents_of(values: np.ndarray) -> np.ndarray:
    """floor(log2 |x|) of normal float64 values; below that for the rest. Far faster than `frexp`."""
    return ((values.view(np.int64) >> FP64.frac_bits).astype(np.int32) & 2**FP64.exp_bits - 1) - FP64.bias


def power_of_two(exponents: np.ndarray) -> np.ndarray:
    """For the exponents of normal float64 values. Far faster than `ldexp`."""
    return ((exponents + FP64.bias).astype(np.int64) << FP64.frac_bits).view(np.float64)


def nominal_exponents(values: np.ndarray, fmt: Format) -> np.ndarray:
    return np.where(values == 0, ABSENT, np.maximum(exponents_of(values), fmt.min_exponent))


def factors_of(operands: Matrices, product: Product) -> tuple[Factors, Factors]:
    """A and B, filled up to whole groups with +0."""
    a_scales, b_scales = operands.scales or (None, None)
    sides = ((operands.a, a_scales, product.a), (operands.b.mT, None if b_scales is None else b_scales.mT, product.b))
    a, b = (_factors(codes, scales, fmt, operands.scale_block, product.rule.group) for codes, scales, fmt in sides)
    return a, b


def _factors(codes: np.ndarray, scales: np.ndarray | None, fmt: Format, block: int, group: int) -> Factors:
    values = decode(pad(codes, group).mT, fmt)
    exponents, frac_bits, scale_exponents = nominal_exponents(values, fmt), fmt.frac_bits, None
    if scales is not None:
        each = pad(np.repeat(np.abs(widen(scales)), block, axis=-1)[..., : codes.shape[-1]], group, fill=1).mT
        has_fraction = scales.dtype == E4M3.dtype
        scale_exponents = nominal_exponents(each, E4M3) if has_fraction else exponents_of(each)
        values, exponents = values * each, exponents + scale_exponents
        frac_bits += has_fraction * E4M3.frac_bits
    finite = np.isfinite(values)
    if finite.all():
        return Factors(values, exponents, frac_bits, None, scale_exponents)
    signs = np.where(finite, np.sign(values), values)
    return Factors(np.where(finite, values, 0), np.where(finite, exponents, ABSENT), frac_bits, signs, scale_exponents)


Step = Callable[[Factors, Factors, np.ndarray], np.ndarray]


def chain(a: Factors, b: Factors, c: np.ndarray, group: int, step: Step) -> np.ndarray:
    """Feeds each group's result to the next. `step` sees finite numbers only; Inf and NaN follow IEEE 754."""
    for k in range(0, a.values.shape[1], group):
        left, right = a[k : k + group], b[k : k + group]
        finite = np.isfinite(c)
        if left.signs is None and right.signs is None and finite.all():
            c = step(left, right, c)
            continue
        signs = (np.sign(side.values) if side.signs is None else side.signs for side in (left, right))
        special = np.where(finite, 0, c) + np.einsum("bkm,bkn->bmn", *signs)  # A BLAS may skip zeros.
        d = step(left, right, np.where(finite, c, 0))
        c = np.where(np.isfinite(special), d, special)
    return c
