"""Directed dot products, in which one bit or one lane decides the result. They suit any formats, rule and length.

Most are written as a C and a few products, by value. Those that the formats cannot hold are left out.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from bwgmma.model.config import TILE_K
from bwgmma.model.dot import DEFAULT
from bwgmma.model.formats import FP32, FP64, Format
from bwgmma.model.profiles import Aligned, Product
from bwgmma.model.rounding import decode
from bwgmma.tb.benches import bit_patterns
from bwgmma.tb.benches.bit_patterns import exact_codes, grid, walking_one, walking_zero
from bwgmma.tb.benches.dot_cases import Cases

Sums = tuple[np.ndarray, ...]  # The values of C, and then of each product.
FEW_SIZES, EVERY_SIZE = 3, 2**FP64.exp_bits


def directed_dots(product: Product = DEFAULT, length: int = TILE_K, sizes: int = FEW_SIZES) -> Cases:
    """A bit walks through every place below a result of so many `sizes`, from the smallest to the largest."""
    if product.c.is_integer:
        parts = [*_in_all_lanes(product, length), *_integer_limits(product, length)]
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            sums = [*_Walks(product, min(length, product.rule.group), sizes).sums()]
            parts = [
                *(_as_operands(each, product, length) for each in sums),
                *_in_all_lanes(product, length),
                *_special_in_each_lane(product, length),
                *_zeros_in_each_lane(product, length),
                *_last_place_in_each_lane(product, length),
                *_special_addends(product, length),
            ]
    a, b, c = (np.concatenate(each) for each in zip(*parts, strict=True))
    return a, b, c


class _Walks:
    """Sums of a large term, whose exponent is `top`, and of small ones."""

    def __init__(self, product: Product, most_products: int, sizes: int) -> None:
        self._product, self._most_products, self._sizes = product, most_products, sizes
        self._precision = _precision(product)
        self._of_products = np.arange(*_product_exponents(product))
        self._of_c = np.arange(product.c.tiny_exponent, product.c.max_exponent + 1)

    def sums(self) -> Iterator[Sums]:
        kinds = (self._ties(above=True), self._ties(above=False), self._remainders(), self._large_sums())
        for c, *products in itertools.chain(*kinds):
            if len(products) <= self._most_products:
                yield tuple(np.concatenate([term, -term]) for term in (c, *products))

    def _ties(self, *, above: bool) -> Iterator[Sums]:
        """A power of two, half a step, and one lower bit that keeps the tie from rounding back to the power.

        C takes the part of each of the three in turn.
        """
        products, c, sign = self._of_products, self._of_c, 1.0 if above else -1.0

        def half_of(top: np.ndarray) -> np.ndarray:
            return np.maximum(top - (not above), self._product.c.min_exponent) - self._precision

        def terms(tops: np.ndarray, halves: np.ndarray, bits: np.ndarray, reach: float = np.inf) -> Sums:
            top, bit = grid(tops[np.isin(half_of(tops), halves) & (tops <= c[-1] + 1)], bits)
            top, bit = self._thinned(top, bit, half_of(top) - bit, reach)
            return np.ldexp(1.0, top), np.ldexp(sign, half_of(top)), np.ldexp(sign, bit)

        large, half, bit = terms(c, products, products)
        yield large, half, bit
        large, half, bit = terms(c, products, products, reach=self._product.a.frac_bits)
        yield large, half + bit
        large, half, bit = terms(products, c, c, reach=self._product.c.frac_bits)
        yield half + bit, large
        large, half, bit = terms(products, c, products)
        yield half, large, bit
        large, half, bit = terms(products, products, c)
        yield bit, large, half
        large, half, bit = terms(products, products, products)
        yield np.zeros_like(large), large, half, bit

    def _remainders(self) -> Iterator[Sums]:
        """What is left of a small term beside a large one, and after the large one has cancelled."""
        products, c, fmt = self._of_products, self._of_c, self._product.c
        reach = max(self._precision, getattr(self._product.rule, "align_bits", 0)) + 3

        def terms(tops: np.ndarray, bits: np.ndarray, reach: float) -> Sums:
            top, bit = grid(tops, bits)
            top, bit = self._thinned(top, bit, top - bit, reach)
            return np.ldexp(1.0, top), np.ldexp(1.0, bit)

        large, bit = terms(c, products, reach)
        yield from ((large, bit), (large, -bit), (large + np.ldexp(large, 1 - self._precision), bit))
        large, bit = terms(products, c, reach)
        yield from ((bit, large), (-bit, large), (bit - large, large), (-bit - large, large))
        yield bit * (2 - 2.0**-fmt.frac_bits), large, -large
        large, bit = terms(np.intersect1d(products, c), products, np.inf)
        yield large, -large, bit
        yield np.full(len(products), fmt.largest), np.ldexp(1.0, products)

    def _large_sums(self) -> Iterator[Sums]:
        """Several products sum to more than any one. That meets a tie, and a C whose ones or zeros pass a carry on."""
        product, c, counts = self._product, self._of_c, {2, self._most_products - 1}
        largest = product.a.largest * 2.0**product.b.max_exponent
        for count in sorted(each for each in counts if each > 1 and each * largest < product.c.largest):
            top = np.frexp(count * largest)[1] - 1
            bit = np.ldexp(1.0, c[c < top - self._precision])
            half, large = np.full(len(bit), 2.0 ** (top - self._precision)), np.full(len(bit), largest)
            yield bit, half, *[large] * count
        if self._most_products * largest < product.c.largest:
            last_place = np.frexp(self._most_products * largest)[1] - 1
            top, bit = grid(last_place + np.arange(self._precision), c)
            top, bit = self._thinned(top, bit, top - bit, product.c.frac_bits)
            large, one = np.full(len(top), largest), np.ldexp(1.0, bit)
            yield np.ldexp(2 - 2.0**-product.c.frac_bits, top) - one, *[large] * self._most_products
            yield np.ldexp(1.0, top) + one, *[-large] * self._most_products

    def _thinned(self, top: np.ndarray, bit: np.ndarray, depth: np.ndarray, reach: float) -> Sums:
        """Every depth for some tops, and the first depth for all."""
        is_possible = (depth >= 1) & (depth <= reach)
        tops = np.unique(top[is_possible])
        chosen = tops[np.linspace(0, len(tops) - 1, min(self._sizes, len(tops)), dtype=int)]
        kept = is_possible & (np.isin(top, chosen) | (depth == 1))
        return top[kept], bit[kept]


def _precision(product: Product) -> int:
    rule = product.rule
    return 1 + (rule.kept_bits if isinstance(rule, Aligned) and product.c == FP32 else product.c.frac_bits)


def _product_exponents(product: Product) -> tuple[int, int]:
    """The range of the powers of two that a product can be, as far as float64 holds them."""
    a, b = product.a, product.b
    return (
        max(a.tiny_exponent + b.tiny_exponent, FP64.tiny_exponent),
        min(a.max_exponent + b.max_exponent, FP64.max_exponent) + 1,
    )


def _factors(values: np.ndarray, product: Product) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Codes of A and B that have these products, and where there are any. B is a power of two."""
    a, b, exponent = product.a, product.b, np.frexp(values)[1] - 1
    b_exponent = np.clip(exponent - np.clip(exponent // 2, a.min_exponent, a.max_exponent), None, b.max_exponent)
    b_exponent = np.maximum(np.maximum(b_exponent, exponent - a.max_exponent), b.tiny_exponent)
    a_codes, a_is_held = exact_codes(np.ldexp(values, -b_exponent), a)
    b_codes, b_is_held = exact_codes(np.ldexp(1.0, b_exponent), b)
    return a_codes, b_codes, a_is_held & b_is_held


def _as_operands(sums: Sums, product: Product, length: int) -> Cases:
    """The products move on by one lane from each case to the next, and stay within one group."""
    c, c_is_held = exact_codes(sums[0], product.c)
    a_codes, b_codes, is_held = _factors(np.stack(sums[1:], axis=1), product)
    kept, group = c_is_held & is_held.all(axis=1), min(length, product.rule.group)
    rows = np.arange(kept.sum())[:, None]
    lanes = rows // group % (length // group) * group + (rows + np.arange(len(sums) - 1)) % group
    a, b = (np.zeros((len(rows), length), fmt.code_dtype) for fmt in (product.a, product.b))
    a[rows, lanes], b[rows, lanes] = a_codes[kept], b_codes[kept]
    return a, b, c[kept].view(product.c.dtype)


def _code(value: float, fmt: Format) -> np.ndarray:
    return (
        np.array([value], fmt.dtype).view(fmt.code_dtype) if fmt.is_integer else exact_codes(np.array([value]), fmt)[0]
    )


def _cases(product: Product, a: np.ndarray, b: np.ndarray, c: np.ndarray | float = 0) -> Cases:
    a, b = np.broadcast_arrays(a.astype(product.a.code_dtype), b.astype(product.b.code_dtype))
    return a, b, np.broadcast_to(c, len(a)).astype(product.c.dtype)


def _each_way(product: Product) -> Iterator[tuple[Format, Format, slice]]:
    """A's format and B's, and then B's and A's; with the slice that puts such a pair back in order."""
    yield product.a, product.b, slice(None)
    yield product.b, product.a, slice(None, None, -1)


def _one_lane(codes: np.ndarray, length: int, others: np.ndarray | int = 0) -> np.ndarray:
    """Each code alone in each lane."""
    return np.where(np.tile(np.eye(length, dtype=bool), (len(codes), 1)), np.repeat(codes, length)[:, None], others)


def _in_all_lanes(product: Product, length: int) -> Iterator[Cases]:
    """A code in all lanes at once. Equal products sum to few bits, so that an error in any lane shows."""
    for fmt, other, order in _each_way(product):
        if fmt.is_integer:
            codes = np.concatenate([walking_one(fmt.bits), walking_zero(fmt.bits)])
            partners = np.resize(_code(1, other), len(codes))
        else:
            codes = bit_patterns.finite_patterns(fmt)
            # The products are as near to 1 as can be, where every accumulator holds them.
            exponents = np.clip(-np.frexp(decode(codes, fmt))[1], other.min_exponent, other.max_exponent)
            partners = exact_codes(np.ldexp(1.0, exponents), other)[0]
        pair = [np.repeat(each[:, None], length, axis=1) for each in (codes, partners)]
        yield _cases(product, *pair[order])
        for infinity in bit_patterns.infinite_codes(other)[:1]:  # One lane that sees a zero would give NaN.
            yield _cases(product, *(pair[0], np.array(infinity))[order])


def _special_in_each_lane(product: Product, length: int) -> Iterator[Cases]:
    """NaN, Inf, Inf times zero, and Inf against the opposite Inf in the next lane or in C."""
    for fmt, other, order in _each_way(product):
        nans, infinities, one = bit_patterns.nan_codes(fmt), bit_patterns.infinite_codes(fmt), _code(1, other)
        positive = nans[: -(-len(nans) // 2)]
        yield _cases(product, *(_one_lane(np.append(positive, infinities), length), one)[order])
        yield _cases(product, *(_one_lane(np.append(nans[-1:], infinities[:1]), length), 0 * one)[order])
        if len(infinities):
            plus, minus = _one_lane(infinities[:1], length), _one_lane(infinities[1:], length)
            yield _cases(product, *(plus | np.roll(minus, 1, axis=1), one)[order])
            yield _cases(product, *(plus, one)[order], c=-np.inf)
            yield _cases(product, *(minus, one)[order], c=-np.inf)


def _zeros_in_each_lane(product: Product, length: int) -> Iterator[Cases]:
    """A zero is -0 only if every term is. So each lane in turn holds the only +0, and then each number of lanes."""
    for fmt, other, order in _each_way(product):
        zero, minus_zero, one, minus_one = _code(0.0, fmt), _code(-0.0, fmt), _code(1, other), _code(-1, other)
        for c in (0.0, -0.0):
            yield _cases(product, *(np.tile(zero, (1, length)), minus_one)[order], c=c)
            yield _cases(product, *(np.tile(minus_zero, (1, length)), one)[order], c=c)
        yield _cases(product, *(zero, _one_lane(one, length, minus_one))[order], c=-0.0)
        yield _cases(product, *(_one_lane(minus_zero, length), minus_one)[order], c=-0.0)
        yield _cases(product, *(zero, np.where(np.tri(length), one, minus_one))[order], c=-0.0)


def _last_place_in_each_lane(product: Product, length: int) -> Iterator[Cases]:
    """In each lane, the largest product, the smallest, and those on both sides of the last place that counts."""
    lowest, past_highest = _product_exponents(product)
    depth = getattr(product.rule, "align_bits", _precision(product))
    top = min(max(lowest + depth + 1, 0), product.c.max_exponent)
    for c, value in [
        (0, 2.0**lowest),
        (0, 2.0 ** (past_highest - 1)),
        *((2.0**top, -(2.0 ** (top - depth - n))) for n in (0, 1)),
    ]:
        a, b, is_held = _factors(np.array([value]), product)
        yield _cases(product, _one_lane(a[is_held], length), _one_lane(b[is_held], length), c)


def _special_addends(product: Product, length: int) -> Iterator[Cases]:
    """A special C beside a product. That and every power of two beside two products that cancel, and beside none."""
    fmt, one = product.c, _code(1, product.b)
    specials = bit_patterns.special_codes(fmt).view(fmt.dtype)
    powers = np.ldexp(1.0, np.arange(fmt.min_exponent, fmt.max_exponent + 1)).astype(fmt.dtype)
    for values, c in (([1], specials), ([1, -1], np.append(specials, powers)), ([], np.append(specials, -powers))):
        a = exact_codes(np.resize(np.append(values, np.zeros(length)), length), product.a)[0]
        yield _cases(product, np.tile(a, (len(c), 1)), one, c)


def _integer_limits(product: Product, length: int) -> Iterator[Cases]:
    """Small and extreme sums, with a C that carries up to each bit, or just does or does not overflow."""
    limits = np.iinfo(product.c.dtype)
    a_ends, b_ends = (np.array([np.iinfo(fmt.dtype).min, np.iinfo(fmt.dtype).max, 1]) for fmt in (product.a, product.b))
    a, b, past, limit = grid(a_ends, b_ends, [-1, 0, 1], [limits.min, limits.max])
    yield _cases(product, np.repeat(a[:, None], length, axis=1), b[:, None], limit + past - length * a * b)
    yield _cases(product, _one_lane(a_ends, length), b_ends[1:2], limits.max)
    yield _cases(product, _one_lane(a_ends, length), b_ends[1:2], limits.min)
    bit, a, sign = grid(walking_one(product.c.bits), [1, -1], [1, -1])
    only_first = np.arange(length) == 0
    for c in (sign * bit - (a > 0), np.where(sign > 0, limits.max, limits.min) ^ bit):
        yield _cases(product, a[:, None] * only_first, np.array(1), c)
