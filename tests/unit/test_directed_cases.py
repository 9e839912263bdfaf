"""The directed cases hold what they are meant to: a design that overlooks any one bit or lane must get one wrong."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

from bwgmma.model import convert, dot, softmax
from bwgmma.model.formats import BF16, CONVERTER_FORMATS, E2M1, E4M3, E5M2, FP16, FP32, INT8, INT32, UE5M3
from bwgmma.model.modes import Rounding, Saturate
from bwgmma.model.profiles import Product
from bwgmma.model.rounding import decode
from bwgmma.tb.benches.convert_edges import directed_conversions
from bwgmma.tb.benches.dot_edges import directed_dots
from bwgmma.tb.benches.products import directed_tiles
from bwgmma.tb.benches.softmax import lane_rows
from bwgmma.tb.benches.softmax_edges import tie_rows

TARGETS = [fmt for fmt in CONVERTER_FORMATS if fmt != FP32]


def converted(x, fmt, rounding, random=None):
    return convert.convert(x.view(np.float32), fmt, rounding, Saturate.NONE, random)


def test_the_tie_that_only_bit_9_breaks():
    x, _ = directed_conversions(E4M3, Rounding.NEAREST_EVEN)
    assert converted(x[x == 0x3F88_0200], E4M3, Rounding.NEAREST_EVEN).tolist() == [0x39]


@pytest.mark.parametrize("fmt", TARGETS, ids=lambda fmt: fmt.name)
def test_each_bit_below_a_tie_decides_a_conversion_in_each_binade_of_the_subnormals(fmt):
    x, _ = directed_conversions(fmt, Rounding.NEAREST_EVEN)
    exponents = np.frexp(np.nan_to_num(decode(x, FP32)))[1] - 1
    # From the smallest subnormal on, for one binade, a tie rounds up with or without a lower bit.
    for exponent in {*range(fmt.tiny_exponent - 1, fmt.min_exponent + 1), fmt.max_exponent} - {fmt.tiny_exponent}:
        own, half = x[exponents == exponent], max(exponent, fmt.min_exponent) - fmt.frac_bits - 1
        for bit in range(half - max(exponent, FP32.min_exponent) + FP32.frac_bits):
            results = [converted(each, fmt, Rounding.NEAREST_EVEN) for each in (own, own & ~np.uint32(1 << bit))]
            assert (results[0] != results[1]).any(), (exponent, bit)


@pytest.mark.parametrize(
    ("fmt", "rounding"), [*((fmt, Rounding.STOCHASTIC) for fmt in TARGETS), (UE5M3, Rounding.HOTSWAP)], ids=str
)
def test_each_bit_of_the_noise_decides_a_conversion_either_way(fmt, rounding):
    x, random = directed_conversions(fmt, rounding)
    right, lost_bits = converted(x, fmt, rounding, random), FP32.frac_bits - fmt.frac_bits
    for bit in np.uint32(1) << np.arange(32 - lost_bits, 32, dtype=np.uint32):
        for stuck in (random & ~bit, random | bit):
            assert (converted(x, fmt, rounding, stuck) != right).any()
    for bit in np.uint32(1) << np.arange(lost_bits, dtype=np.uint32):
        assert (converted(x & ~bit, fmt, rounding, random) != right).any()


def sticky_depths(product, length):
    """Of the cases that lie a single bit above a tie: how many places below the half it is."""
    a, b, c = directed_dots(product, length)
    with np.errstate(invalid="ignore"):
        terms = np.column_stack([decode(a, product.a) * decode(b, product.b), c])
    depths = set()
    for row in terms[np.isfinite(terms).all(axis=1)]:
        if total := abs(sum(map(Fraction, row[row != 0]))):
            exponent = max(total.numerator.bit_length() - total.denominator.bit_length(), product.c.min_exponent)
            past_tie = total / Fraction(2) ** (exponent - product.c.frac_bits - 1) % 4 - 1
            if past_tie.numerator == 1:
                depths.add(past_tie.denominator.bit_length() - 1)
    return depths


@pytest.mark.parametrize(
    ("fmt", "c", "length", "deepest"),
    [
        (E4M3, FP32, 32, 141),  # Half a step of the largest product is 2^-8, and the smallest C is 2^-149.
        (E4M3, FP32, 1, 23),  # One product, and a C that holds the half and the bit.
        (E5M2, FP16, 5, 36),  # From 2^4 down to the smallest product.
        (E2M1, FP32, 32, 23),
        (FP16, FP32, 32, 155),
    ],
)
def test_a_lone_bit_breaks_a_tie_at_every_depth_of_a_dot_product(fmt, c, length, deepest):
    assert sticky_depths(Product.of("exact", fmt, fmt, c), length) >= set(range(1, deepest + 1))


@pytest.mark.parametrize(("fmt", "length"), [(E4M3, 32), (E5M2, 7), (BF16, 2)])
def test_each_lane_alone_decides_nan_inf_and_the_sign_of_zero(fmt, length):
    product = Product.of("exact", fmt, fmt, FP32)
    a, b, c = directed_dots(product, length)
    d, x, y = dot.dot(a, b, c, product), decode(a, fmt), decode(b, fmt)

    def deciding_lanes(is_special, result):
        return set(is_special[result & (is_special.sum(axis=1) == 1) & np.isfinite(c)].argmax(axis=1))

    every_lane = set(range(length))
    assert deciding_lanes(np.signbit(x) == np.signbit(y), (d == 0) & ~np.signbit(d) & np.signbit(c)) == every_lane
    for own, other in ((x, y), (y, x)):
        assert deciding_lanes(np.isnan(own), np.isnan(d)) == every_lane
        if fmt != E4M3:
            assert deciding_lanes(np.isinf(own), d == np.inf) == every_lane
            assert deciding_lanes(np.isinf(own), d == -np.inf) == every_lane
            assert deciding_lanes(np.isinf(own) & (other == 0), np.isnan(d)) == every_lane


@pytest.mark.parametrize(("profile", "depth"), [("hopper_fp8", 13), ("blackwell_fp8", 25)])
def test_in_each_lane_a_term_lies_on_each_side_of_an_aligned_rules_last_place(profile, depth):
    a, b, c = directed_dots(Product.of(profile, E4M3, E4M3, FP32))
    terms = decode(a, E4M3) * decode(b, E4M3)
    for places in (depth, depth + 1):
        with np.errstate(invalid="ignore"):
            is_there = (terms == -c[:, None] * 2.0**-places) & (terms != 0)
        assert is_there[np.count_nonzero(terms, axis=1) == 1].any(axis=0).all()


def test_integer_sums_just_do_and_just_do_not_overflow():
    a, b, c = directed_dots(Product.of("exact", INT8, INT8, INT32))
    sums = (decode(a, INT8) * decode(b, INT8)).sum(axis=1) + c
    assert {2**31 - 1, 2**31, -(2**31), -(2**31) - 1} <= set(sums)


def test_each_column_of_the_array_alone_has_a_nan_and_a_minus_zero():
    d = dot.gemm(*directed_tiles())[:, 0]
    for is_special in (np.isnan(d), (d == 0) & np.signbit(d)):
        assert is_special[is_special.sum(axis=1) == 1].any(axis=0).all()


def test_each_bit_below_a_tie_decides_a_probability_in_each_lane(monkeypatch):
    """A softmax is made to overlook one bit of each product's 20."""
    groups, truncate = tie_rows(4), softmax._truncate
    right = [softmax.softmax(each.scores, each.fmt, each.scale, each.out_exponent) for each in groups]
    for bit in range(19):

        def overlooking(x, fraction_bits, bit=bit):
            cut = truncate(x, fraction_bits)
            return cut - (cut * 2**20 // 2**bit % 2) * 2.0 ** (bit - 20) if fraction_bits == 20 else cut

        monkeypatch.setattr(softmax, "_truncate", overlooking)
        for each, codes in zip(groups, right, strict=True):
            depth = each.fmt.min_exponent + 3 - each.out_exponent
            if bit < 18 - each.fmt.frac_bits + depth and depth != each.fmt.frac_bits:
                wrong = softmax.softmax(each.scores, each.fmt, each.scale, each.out_exponent) != codes
                assert wrong.any(axis=0).all(), (each.fmt.name, depth, bit)


def test_each_place_of_a_softmax_row_alone_is_special():
    scores = np.concatenate([each.scores for each in lane_rows(3)])
    kinds = (np.isnan(scores), scores == np.inf, scores == -np.inf, (scores == 0) & np.signbit(scores))
    for is_special, place in itertools.product(kinds, range(6)):
        assert is_special[is_special.sum(axis=1) == 1, place].any()
