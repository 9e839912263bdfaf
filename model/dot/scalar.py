"""Every rule in exact fractions, one result at a time: the plain statement that the fast code must equal."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from bwgmma.model import profiles
from bwgmma.model.formats import E4M3, FP16, FP32, Format
from bwgmma.model.matrices import Matrices
from bwgmma.model.modes import Rounding
from bwgmma.model.profiles import Aligned, Product
from bwgmma.model.rounding import decode, widen

TWO = Fraction(2)


class Term(NamedTuple):
    value: Fraction
    exponent: int  # Nominal.


class Pair(NamedTuple):
    a: float = 0.0
    b: float = 0.0
    scale: float = 1.0
    scale_exponent: int = 0

    @property
    def value(self) -> Fraction:
        return Fraction(self.a) * Fraction(self.b) * Fraction(self.scale)

    def term(self, a: Format, b: Format) -> Term:
        return Term(self.value, _exponent(self.a, a) + _exponent(self.b, b) + self.scale_exponent)


def gemm(operands: Matrices, c: np.ndarray, product: Product) -> np.ndarray:
    a, b = decode(operands.a, product.a).tolist(), decode(operands.b, product.b).tolist()
    addends, d = widen(c), np.empty(c.shape)
    for batch, m, n in np.ndindex(c.shape):
        pairs = []
        for k, x in enumerate(a[batch][m]):
            row = k if operands.positions is None else k // 2 * 4 + int(operands.positions[batch, m, k])
            block = k // operands.scale_block
            scales = (
                [operands.scales[0][batch, m, block], operands.scales[1][batch, block, n]] if operands.scales else []
            )
            scale = math.prod(abs(float(each)) for each in scales)
            pairs.append(Pair(x, b[batch][row][n], scale, sum(map(_scale_exponent, scales))))
        d[batch, m, n] = dot(pairs, float(addends[batch, m, n]), product)
    with np.errstate(invalid="ignore"):
        result = d.astype(c.dtype)
    result.view(product.c.code_dtype)[np.isnan(d)] = product.c.nan_code or 0
    return result


def dot(pairs: list[Pair], c: float, product: Product) -> float:
    rule = product.rule
    step = {
        profiles.Exact: _exact,
        profiles.Integer: _integer,
        profiles.Aligned: _aligned,
        profiles.Interleaved: _interleaved,
        profiles.Runs: _runs,
        profiles.Cdna3: _cdna3,
    }[type(rule)]
    pairs = pairs + [Pair()] * (-len(pairs) % rule.group)
    for k in range(0, len(pairs), rule.group):
        c = step(pairs[k : k + rule.group], c, product)
    return c


def _non_finite(pairs: Sequence[Pair], c: float) -> float:
    """The IEEE sum of the terms that are not finite; 0 if there are none."""
    special = [a * b * scale for a, b, scale, _ in pairs if not all(map(math.isfinite, (a, b, scale)))]
    return sum(special, 0.0 if math.isfinite(c) else c)


def _exact(pairs: list[Pair], c: float, product: Product) -> float:
    if special := _non_finite(pairs, c):
        return special
    if total := sum((pair.value for pair in pairs), Fraction(c)):
        return _nearest_even(total, product.c)
    signs = [math.copysign(1, c), *(math.copysign(1, pair.a) * math.copysign(1, pair.b) for pair in pairs)]
    return math.copysign(0, max(signs))


def _integer(pairs: list[Pair], c: float, product: Product) -> float:
    total, half = int(c) + sum(int(pair.a * pair.b) for pair in pairs), 2 ** (product.c.bits - 1)
    return min(max(total, -half), half - 1) if product.saturate else (total + half) % (2 * half) - half


def _aligned(pairs: list[Pair], c: float, product: Product) -> float:
    if special := _non_finite(pairs, c):
        return special
    return _add_aligned([pair.term(product.a, product.b) for pair in pairs if pair.value], c, product)


def _add_aligned(terms: list[Term], c: float, product: Product) -> float:
    rule, fmt = product.rule, product.c
    assert isinstance(rule, Aligned)
    if c:
        terms = [*terms, Term(Fraction(c), _exponent(c, fmt))]
    step = TWO ** (max([rule.floor(fmt), *(term.exponent for term in terms)]) - rule.align_bits)
    total = sum(math.trunc(term.value / step) for term in terms) * step
    if fmt == FP32:
        step = TWO ** (_exponent(total, fmt) - rule.kept_bits)
        total = (round if rule.rounding is Rounding.NEAREST_EVEN else math.trunc)(total / step) * step
    return _nearest_even(total, fmt) + 0.0


def _interleaved(pairs: list[Pair], c: float, product: Product) -> float:
    in_fp16 = Product(FP16, FP16, product.c, profiles.HOPPER)
    first = _aligned([pair for k, pair in enumerate(pairs) if k % 4 < 2], 0.0, in_fp16)
    second = _aligned([pair for k, pair in enumerate(pairs) if k % 4 >= 2], first, in_fp16)
    return _exact([Pair(second, 1.0)], c, product)


def _runs(pairs: list[Pair], c: float, product: Product) -> float:
    if special := _non_finite(pairs, c):
        return special
    runs = [pairs[k : k + profiles.Runs.run] for k in range(0, len(pairs), profiles.Runs.run)]
    present = [run for run in runs if any(pair.value for pair in run)]
    terms = [Term(sum((pair.value for pair in run), Fraction()), run[0].scale_exponent) for run in present]
    return _add_aligned(terms, c, product)


def _cdna3(pairs: list[Pair], c: float, product: Product) -> float:
    rule = product.rule
    assert isinstance(rule, profiles.Cdna3)
    overflowed = [Pair(pair.a * math.inf, pair.b) if abs(pair.a * pair.b) >= 2**128 else pair for pair in pairs]
    if special := _non_finite(overflowed, c):
        return special
    sums = []
    for lane in range(rule.lanes):
        if terms := [pair.term(product.a, product.b) for pair in pairs[lane :: rule.lanes] if pair.value]:
            exponent = max(term.exponent for term in terms)
            step = TWO ** (exponent - 24)
            sums.append(Term(sum(math.trunc(term.value / step) for term in terms) * step, exponent))
    products_exponent = max((each.exponent for each in sums), default=FP32.min_exponent)
    products = sum((_floor(each.value, products_exponent - 24) for each in sums), Fraction())
    top = max(products_exponent, _exponent(c, FP32))
    if rule.lanes > 1 and _exponent(c, FP32) < top - 25:
        c = 0.0
    total = _floor(products, top - 32) + _floor(Fraction(c), top - 24)
    return _nearest_even(_floor(total, _exponent(total, FP32) - 31), FP32)


def _exponent(value: float | Fraction, fmt: Format) -> int:
    size = max(abs(Fraction(value)), TWO**fmt.min_exponent)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    return exponent - (size < TWO**exponent)


def _scale_exponent(scale: np.generic) -> int:
    exponent = math.frexp(float(scale))[1] - 1  # pyright: ignore[reportArgumentType]
    return max(exponent, E4M3.min_exponent) if scale.dtype == E4M3.dtype else exponent


def _floor(value: Fraction, place: int) -> Fraction:
    return math.floor(value / TWO**place) * TWO**place


def _nearest_even(value: Fraction, fmt: Format) -> float:
    step = TWO ** (_exponent(value, fmt) - fmt.frac_bits)
    size = round(abs(value) / step) * step
    return (math.inf if size > fmt.largest else float(size)) * (-1 if value < 0 else 1)
