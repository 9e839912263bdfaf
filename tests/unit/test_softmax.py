"""Softmax against float64: each output is the rounding of a value within 2^-13 of the true one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import bwgmma
from bwgmma.model import softmax_constants as const
from bwgmma.model.formats import E4M3, FP16
from bwgmma.model.softmax import interpolate
from bwgmma.tb.benches.softmax import directed_rows, random_rows
from tests.support.oracles import bits, same_bits
from tests.support.softmax import assert_within_bound


def test_directed_and_random_rows(rng):
    for rows in [*directed_rows(), *random_rows(rng, 3000, 70)]:
        assert_within_bound(rows.scores, rows.fmt, rows.scale, 2.0**rows.out_exponent)


@given(
    arrays(np.float32, st.integers(1, 40), elements=st.floats(width=32)),
    st.floats(2.0**-126, 2.0**127, width=32),
    st.sampled_from([E4M3, FP16]),
    st.integers(-9, 8),
)
def test_any_scores_at_any_scale(scores, scale, fmt, out_exponent):
    assert_within_bound(scores[None], fmt, scale, 2.0**out_exponent)


def test_every_input_of_both_curves():
    x = np.arange(2**const.CURVE_IN_BITS) / 2**const.CURVE_IN_BITS
    assert np.abs(interpolate(const.HALVING, x) / 2**-x - 1).max() < 2**-15
    assert np.abs(interpolate(const.RECIPROCAL, x) * (1 + x) - 1).max() < 2**-15


def test_known_pitfalls():
    def p(scores, **settings):
        return bwgmma.softmax(np.float32(scores), to="fp16", **settings)

    np.testing.assert_allclose(p([1e6, 1e6 - 1]), [0.731, 0.269], atol=5e-4)
    assert p([3e38, -3e38], scale=2.0**-126)[1] == pytest.approx(8.6e-4, rel=0.01)
    assert not bits(p([-np.inf] * 3)).any()


@pytest.mark.parametrize("length", [1, 32, 64, 65, 1000, 1024, 50_257, 65_536])
def test_a_uniform_row_sums_to_one_by_default(length):
    p = bwgmma.softmax(np.zeros(length, np.float32))
    assert p.dtype == (E4M3.dtype if length <= 64 else np.float16)
    assert p.astype(float).sum() == pytest.approx(1, abs=2**-9)


def test_a_named_format_or_out_scale_overrides_the_default():
    zeros = np.zeros(1024, np.float32)
    assert bwgmma.softmax(zeros, to="e4m3").dtype == bwgmma.softmax(zeros, out_scale=1).dtype == E4M3.dtype
    same_bits(bwgmma.softmax(zeros, out_scale=256), np.full(1024, 0.25, E4M3.dtype))
