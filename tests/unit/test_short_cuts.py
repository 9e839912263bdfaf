"""The tables and short cuts of rounding, the vector unit and attention, against the same steps in exact fractions."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import bwgmma
from bwgmma.model import attention, dot, linear, vector
from bwgmma.model import softmax_constants as soft
from bwgmma.model import vector_constants as const
from bwgmma.model.convert import Conversion
from bwgmma.model.formats import BF16, E4M3, NARROW_FORMATS
from bwgmma.model.linear import Linear, Pairing
from bwgmma.model.matrices import Matrices
from bwgmma.model.modes import Rounding, Saturate
from bwgmma.model.quantization import Quantization, quantize
from bwgmma.model.rounding import encode, widen
from bwgmma.model.softmax import halvings
from bwgmma.model.vector_constants import Function, Reduction
from tests.support.oracles import bits, exact_dot, nearest_even, same_bits

TWO, SMALLEST = Fraction(2), 2.0**-126


def exponent(x):
    return math.frexp(max(abs(x), SMALLEST))[1] - 1


def floored(x, fraction_bits):
    return math.floor(x * TWO**fraction_bits) / TWO**fraction_bits


def at_24_bits(x):
    """As the vector unit rounds: first to 24 bits, and then to zero or Inf."""
    size = round(abs(x) / (step := TWO ** (math.frexp(x)[1] - 24))) * step
    return np.float32(0 if size < SMALLEST else math.copysign(math.inf if size >= 2**128 else size, x))


def scalar_halvings(score, top, scale):
    """None where the weight is zero."""
    if score == -math.inf:
        return None
    step = TWO ** (max(exponent(score), exponent(top)) - 23 - soft.GUARD_BITS)
    difference = (math.trunc(Fraction(top) / step) - math.trunc(Fraction(score) / step)) * step
    gap = floored(difference * TWO ** exponent(scale), soft.GAP_BITS)
    rate = floored(Fraction(scale) / TWO ** exponent(scale) * soft.LOG2E / 2**soft.LOG2E_BITS, soft.RATE_BITS)
    power = floored(gap * rate, soft.CURVE_IN_BITS)
    return None if gap >= 2**soft.GAP_INT_BITS or power >= 2**soft.RIGHT_SHIFT_BITS else power


def scalar_weight(score, top, scale):
    if (power := scalar_halvings(score, top, scale)) is None:
        return Fraction(0)
    index, past = divmod(power % 1 * 64, 1)
    knot, following = soft.HALVING.knots[index : index + 2]
    return (knot - math.floor(past * (knot - following))) / TWO ** (soft.CURVE_OUT_BITS + math.floor(power))


def scalar_step(scores, maximum, total, earlier_boost, scale, most_boost=15):
    """For one row, in the order of `attention.Step`."""
    scores, maximum = [float(each) for each in scores], float(maximum)
    if not all(each < math.inf for each in (maximum, *scores)):
        return np.full(len(scores), 0x7F, np.uint8), vector.NAN, np.float32(0), 480 * len(scores) << 16, 0
    top = max(maximum, *scores, key=lambda x: (x, math.copysign(1, x)))
    powers = [power for each in scores if (power := scalar_halvings(each, top, scale)) is not None]
    boost = math.floor(min([most_boost, *powers]))
    weights = [scalar_weight(each, top, scale) for each in scores]
    for place, score in enumerate(scores):
        if most_boost and (power := scalar_halvings(score, top, scale) or 0) >= 14:
            step = TWO ** -(math.floor(power) + 4)
            weights[place] = math.floor(weights[place] / step + Fraction(2 * (place % 8) + 1, 16)) * step
    p = np.float32([float(each * 256 * 2**boost) for each in weights]).astype(E4M3.dtype)
    kept = scalar_weight(maximum, top, scale)
    total = (math.floor(total * kept) + int(math.fsum(map(float, p)) * 2 ** (16 - boost))) % 2**48
    return p.view(np.uint8), np.float32(top), np.float32(float(kept * TWO ** (boost - earlier_boost))), total, boost


def scores_of(rng, scale, *shape):
    """Each row is of one kind: near each other at some size, around zero, tiny, mostly hidden, or any bits."""
    rows = (*shape[:-1], 1)
    with np.errstate(over="ignore"):
        centred = rng.normal(size=shape) * rng.choice([0.01, 2, 12], rows) / scale
        near = np.float32(centred + rng.choice([0, 0, -4, 1000], rows) / scale)
    zeros = rng.choice(np.float32([-0.0] * 20 + [0, -1e-45, -np.inf]), shape)
    hidden = np.where(rng.random(shape) < rng.choice([0.5, 1], rows), np.float32(-np.inf), near)
    special = np.where(rng.random(shape) < 0.1, rng.choice(np.float32([np.inf, np.nan]), shape), near)
    words = rng.integers(0, 2**32, shape, np.uint32)
    kinds = [near, near, near, zeros, hidden, special, words.view(np.float32), (words & 0x80FF_FFFF).view(np.float32)]
    return np.choose(rng.integers(0, len(kinds), rows), kinds)


@pytest.mark.parametrize("rows", [60, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("scale", [1, 0.125, 0.0883883461356163, 2 - 2.0**-23, SMALLEST, 1.5 * 2.0**126])
@pytest.mark.parametrize("boosts", [True, False])
def test_a_step_of_online_softmax(rng, scale, rows, boosts):
    scores, totals = scores_of(rng, scale, rows, 13), rng.integers(0, 2**48, rows, np.uint64)
    earlier = rng.integers(0, 16, rows)
    got = attention.softmax_step(scores[:, 1:], scores[:, 0], totals, earlier, scale, boosts=boosts)
    states = zip(scores, totals.tolist(), earlier.tolist(), strict=True)
    wanted = [scalar_step(row[1:], row[0], total, boost, scale, 15 * boosts) for row, total, boost in states]
    for field, each in zip(got, zip(*wanted, strict=True), strict=True):
        same_bits(field, np.array(each, field.dtype))
    # P has so few bits that it would hide a wrong last place of the exponent.
    for row in widen(scores[np.isfinite(scores).all(axis=1)]):
        powers = [scalar_halvings(each, row.max(), scale) for each in row]
        assert halvings(row, row.max(), scale).tolist() == [2**23 if x is None else x * 2**17 for x in powers]


def test_p_on_both_sides_of_each_of_its_steps():
    scores = -np.arange(15 << 14, dtype=np.float32)[None] / 2**14
    p = attention.softmax_step(scores, np.float32([0]), np.uint64([0]), np.int32([0]), 1.0, boosts=False).p[0]
    steps = np.flatnonzero(np.diff(p))
    assert len(steps) == 0x78 and p[-1] == 0
    both = np.r_[steps, steps + 1]
    same_bits(p[both], scalar_step(scores[0, both], 0, 0, 0, 1.0, 0)[0])


@pytest.mark.parametrize(("fmt", "options"), [("e4m3", {}), ("e5m2", {"causal": True}), ("e4m3", {"window": 70})])
def test_whole_attention(rng, fmt, options):
    """Scores so far apart that some of the rescaled results lie far below the next products."""
    sizes = np.geomspace(0.1, 8, 18)[:, None]
    q, k, v = (bwgmma.convert(rng.normal(size=shape) * x, fmt) for shape, x in [((18, 5), sizes), *[((150, 5), 2)] * 2])
    got = bwgmma.attention(q, k, v, scale=0.75, block=64, **options)
    for n, query in enumerate(q):
        last = n + 132 if options else 149
        maximum, total, boost, out = -np.inf, 0, 0, np.zeros(5, np.float32)
        for start in range(0, 150, 64):
            keys = range(start, min(start + 64, 150))
            is_seen = [last - options.get("window", 150) < key <= last for key in keys]
            scores = np.where(is_seen, [exact_dot(query, k[key], np.float32(0)) for key in keys], -np.inf)
            p, maximum, kept, total, boost = scalar_step(scores, maximum, total, boost, 0.75)
            out = [at_24_bits(Fraction(float(each)) * Fraction(float(kept))) for each in out]
            out = [exact_dot(p.view(E4M3.dtype), v[keys, column], each) for column, each in enumerate(out)]
        same_bits(got[n], attention.normalize(np.float32(out), np.array(total, np.uint64), np.array(boost)))


@pytest.mark.parametrize("group", [16, 24, 64])
def test_p_meets_v_in_products_of_32_keys_whatever_the_rules_group(rng, group):
    profile = bwgmma.custom(group, align_bits=8)
    q, k, v = bwgmma.convert(rng.normal(size=(3, 96, 32)))
    scores, out = bwgmma.gemm(q, k.T, profile=profile), np.zeros((96, 32), np.float32)
    step = attention.softmax_step(scores, np.full(96, -np.inf, np.float32), *np.zeros((2, 96), np.uint64), 0.25)
    for p, values in zip(np.hsplit(step.p.view(E4M3.dtype), 3), np.vsplit(v, 3), strict=True):
        out = bwgmma.gemm(p, values, out, profile=profile)
    same_bits(bwgmma.attention(q, k, v, scale=0.25, profile=profile), attention.normalize(out, step.total, step.boost))


def test_a_nan_reaches_just_the_queries_that_see_its_key_whichever_keys_are_skipped(rng):
    q, k, v = bwgmma.convert(rng.normal(size=(3, 96, 8)))
    v[70, 0] = np.nan
    assert np.isnan(bwgmma.attention(q, k, v, causal=True)[:, 0]).tolist() == [False] * 70 + [True] * 26


@pytest.mark.parametrize("fmt", NARROW_FORMATS, ids=lambda fmt: fmt.name)
def test_float32_rounds_as_the_same_value_does_in_float64(fmt):
    x = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | np.uint32([0, 1, 0xFFFF])).view(np.float32)
    for how in itertools.product((Rounding.NEAREST_EVEN, Rounding.TOWARD_ZERO), Saturate):
        same_bits(encode(x, fmt, *how), encode(widen(x), fmt, *how))


def test_products_around_the_smallest_normal_number_one_at_a_time():
    """float32 rounds some of them up to that number, where 24 bits leave them below it."""
    near_one = [1 + n * 2.0**-24 for n in (-3, -2, -1, 0, 2, 4)]
    differ = 0
    for x, y, sign in itertools.product(near_one, near_one, (1, -1)):
        x, y = np.float32([x * 2.0**-63, 3]), np.float32([sign * y * 2.0**-63, 0])
        wanted = at_24_bits(exact := Fraction(float(x[0])) * Fraction(float(y[0])))
        same_bits(vector.multiply(x, y), np.float32([wanted, 0]))
        differ += not wanted and abs(nearest_even(exact, np.float32)) == SMALLEST
    assert differ


@pytest.mark.parametrize("function", const.KNOTS_A_UNIT_LOG, ids=lambda function: function.name)
def test_a_gate_is_its_knots_joined_by_truncated_lines(rng, function):
    knots, a_unit = (*const.gate_knots(function), 0), 2 ** const.KNOTS_A_UNIT_LOG[function]
    x = np.float32([0, -0.0, 1e-30, -1e-45, 3e38, -3e38, 128 / a_unit, *rng.uniform(-140, 140, 3000) / a_unit])
    wanted = []
    for each in x.tolist():
        index, past = divmod(floored(min(abs(Fraction(each)) * a_unit, 128), const.PAST_BITS), 1)
        tail = (knots[index] - math.floor(past * (knots[index] - knots[index + 1]))) / 2**const.VALUE_BITS
        wanted.append(tail if each < 0 else 1 - tail)
    same_bits(vector.evaluate(function, x), np.float32(wanted))


def test_a_sum_is_that_of_its_truncated_terms(rng):
    terms = rng.normal(size=(150, 20)) * 2.0 ** (rng.integers(-126, 60, (150, 1)) + rng.integers(0, 66, (150, 20)))
    terms = vector.flushed(terms)
    terms[::2, :8] = -terms[::2, 8:16]
    for row, got in zip(terms.tolist(), vector.reduced(Reduction.SUM, terms), strict=True):
        step = TWO ** ((max(map(exponent, row)) + 127) // 32 * 32 - 150 - const.GUARD_BITS)
        assert bits(got) == bits(at_24_bits(sum(math.trunc(Fraction(each) / step) for each in row) * step))


@pytest.mark.parametrize("pairing", Pairing, ids=lambda pairing: pairing.name)
def test_a_layer_in_pieces_is_the_whole_layer(rng, pairing):
    def floats(*shape):
        return rng.normal(size=shape).astype(np.float32)

    a, b = (floats(1, *shape).astype(E4M3.dtype).view(np.uint8) for shape in ((300, 40), (40, 640)))
    more = {"angles": floats(300, 64).astype(BF16.dtype), "rotated": 128}
    more = more if pairing is Pairing.ROTARY else {"c": floats(300, 640), "activation": Function.SIGMOID}
    scales = {"a_scales": floats(1, 300), "b_scales": floats(1, 640)}
    job = Linear(Matrices(a, b), bias=floats(640), pairing=pairing, **scales, **more)
    whole = linear.linear(
        job, lambda operands, _, product: dot.gemm(operands, np.zeros((1, 300, 640), np.float32), product)
    )
    same_bits(bwgmma.Model().compute(job)[0], whole)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_quantisation_in_pieces_is_the_whole_one(rng, is_shared):
    x = rng.normal(size=(3000, 200)).astype(np.float32)
    x[:1400] *= 0.01
    x[2900, 3], x[5, 5] = 50, np.inf
    job = Quantization(x, Conversion(E4M3, Rounding.STOCHASTIC, seed=3, offset=64), is_shared=is_shared)
    for got, wanted in zip(bwgmma.Model().compute(job), quantize(job), strict=True):
        same_bits(got, wanted)
