"""A scale never costs a result that its format can hold."""

from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bwgmma
from bwgmma.model.formats import BF16, E4M3, SCALE_DTYPE
from tests.support.oracles import exact_dot, nearest_even


def fp8(*values):
    return np.array([values], np.float32).astype(E4M3.dtype)


@pytest.mark.parametrize(
    ("x", "c", "scale", "wanted"),
    [
        (256, np.float16(0), 2.0**-16, 1),
        (0, np.float16(0.01), 2.0**20, np.float16(0.01)),
        (1, np.float16(1000), 2.0**-10, 1000),
        (2**-9, np.float16(0), 2.0**18, 1),
        (1, np.float32(1), 2.0**-130, 1),
        (0, np.float32(1e-30), 2.0**100, np.float32(1e-30)),
        (0, np.array(3e38, BF16.dtype), 2.0**-4, np.array(3e38, BF16.dtype)),
        (448, np.float32(2), Fraction(1, 2**2000), 2),
        (256, np.float16(0), 2.0**-1, 32768),
        (256, np.float16(0), 1, np.inf),
    ],
)
def test_gemm_rescues_what_the_accumulator_cannot_hold(x, c, scale, wanted):
    d = bwgmma.gemm(fp8(x), fp8(x), c, scale=scale)
    assert d.dtype == c.dtype and d == wanted


@given(st.integers(0, 2**32), st.integers(-160, 160), st.sampled_from([np.float16, np.float32]))
def test_a_scaled_result_is_near_the_exact_one(seed, exponent, dtype):
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    a, b = rng.integers(1, 0x7F, (2, 1, 8), np.uint8).view(E4M3.dtype)
    c = dtype(np.ldexp(rng.random(), rng.integers(info.minexp, info.maxexp - 1)))
    products = sum(Fraction(float(x)) * Fraction(float(y)) for x, y in zip(a[0], b[0], strict=True))
    wanted = nearest_even(products * Fraction(2) ** exponent + Fraction(float(c)), dtype)
    got = bwgmma.gemm(a, b.T, c, scale=2.0**exponent)[0, 0]
    assert got == pytest.approx(wanted, rel=float(info.eps), abs=float(info.smallest_subnormal))


def test_an_element_in_range_keeps_the_bits_of_the_usual_way(rng):
    a, b = rng.normal(size=(2, 6, 96)).astype(E4M3.dtype)
    a[0] = b[0] = 448
    c = rng.normal(size=(6, 6)).astype(np.float16)
    d = bwgmma.gemm(a, b.T, c, scale=2**-10)
    assert np.isfinite(d).all()
    for m, n in np.ndindex(5, 5):
        assert d[m + 1, n + 1] == exact_dot(a[m + 1], b[n + 1], c[m + 1, n + 1] * np.float16(1024)) / np.float16(1024)


@pytest.mark.parametrize("exponent", [100, -100])
def test_wide_operands_and_block_scales_may_pass_the_range_of_fp32(exponent):
    wide, scales = np.full((1, 1), 2.0**exponent, BF16.dtype), np.full((1, 1), 2.0**exponent, SCALE_DTYPE)
    assert bwgmma.gemm(wide, wide, scale=2.0 ** (-2 * exponent)) == 1
    assert bwgmma.gemm(fp8(1), fp8(3), a_scales=scales, b_scales=scales, scale=2.0 ** (-2 * exponent)) == 3


def test_who_asks_for_an_fp16_sum_of_their_own_codes_gets_the_overflow(command):
    assert bwgmma.gemm(fp8(256), fp8(256), scale=2**-16, accumulate="fp16") == np.inf
    np.save("a.npy", fp8(256).view(np.uint8))
    inputs = "a.npy", "a.npy", "--a-format", "e4m3", "--b-format", "e4m3"
    report = command.json("gemm", *inputs, "--accumulate", "fp16", "--scale", 2**-16, "-o", "d.npy")
    assert report["not_finite"] == 1 and "warning" in command.err and "--accumulate fp32" in command.err


@pytest.mark.parametrize(("value", "length"), [(1, 1), (1, 4096), (2**-8, 64), (32, 32)])
def test_the_command_picks_scales_that_an_fp16_sum_can_hold(command, value, length):
    np.save("a.npy", np.full(length, value, np.float32))
    report = command.json("gemm", "a.npy", "a.npy", "--accumulate", "fp16", "-o", "d.npy")
    assert np.load("d.npy") == value**2 * length and report["relative_error"] == 0 and "warning" not in command.err


@pytest.mark.parametrize("size", [1e-35, 1e-200, 1e-320])
def test_the_commands_take_tiny_inputs(command, size):
    np.save("x.npy", np.full((2, 2), size))
    Path("c.csv").write_text("0.5,1.5\n2.5,3.5\n")
    command("gemm", "x.npy", "x.npy", "-c", "c.csv", "-o", "d.npy")
    assert np.load("d.npy").tolist() == [[0.5, 1.5], [2.5, 3.5]]
    command("attention", "x.npy", "x.npy", "c.csv", "-o", "o.npy")
    assert np.load("o.npy").tolist() == [[1.5, 2.5]] * 2


def test_the_attention_command_takes_huge_scores(command):
    np.savez("h.npz", q=[[1e200]], k=[[1e200], [-1e200]], v=[[3.0], [5.0]])
    command("attention", "h.npz:q", "h.npz:k", "h.npz:v", "-o", "o.npy")
    assert np.load("o.npy") == 3


@pytest.mark.parametrize("exponent", [-1000, -140, 140, 1000])
def test_conversion_takes_scales_and_float64_beyond_the_range_of_fp32(exponent):
    x = np.ldexp([1.0, -3.0], exponent)
    codes, scale = bwgmma.quantize(x)
    assert (codes.astype(float) * scale == x).all()
    assert bwgmma.convert(x, scale=2.0**exponent).astype(float).tolist() == [1, -3]
