"""The converter's model against ml_dtypes, gfloat and the rule's own properties."""

import gfloat
import numpy as np
import pytest
from gfloat import RoundMode, formats
from hypothesis import given
from hypothesis import strategies as st

import bwgmma
from bwgmma.model.convert import merge_byte, modify
from bwgmma.model.formats import BF16, E4M3, FP16, FP32, NARROW_FORMATS, SCALE_DTYPE, UE5M3
from bwgmma.model.rounding import decode, encode, widen
from bwgmma.tb.benches.convert import hard_inputs, hard_words
from bwgmma.tb.benches.worked_conversions import worked_conversions
from tests.support.oracles import bits, same_bits

GFLOAT = {
    "e4m3": formats.format_info_ocp_e4m3,
    "e5m2": formats.format_info_ocp_e5m2,
    "e2m3": formats.format_info_ocp_e2m3,
    "e3m2": formats.format_info_ocp_e3m2,
    "e2m1": formats.format_info_ocp_e2m1,
}
for fmt in NARROW_FORMATS:
    if fmt.name not in GFLOAT:
        GFLOAT[fmt.name] = gfloat.FormatInfo(
            fmt.name,
            k=8,
            precision=int(fmt.name[fmt.name.index("m") + 1]) + 1,
            bias={"e4m3fnuz": 8, "e5m2fnuz": 16, "ue5m3": 15}[fmt.name],
            has_nz=False,
            domain=gfloat.Domain.Finite,
            num_high_nans=int(fmt == UE5M3),
            has_subnormals=True,
            is_signed=fmt != UE5M3,
            is_twos_complement=False,
        )
each_format = pytest.mark.parametrize("fmt", NARROW_FORMATS, ids=lambda fmt: fmt.name)


def sample(rng, fmt, keep=np.isfinite):
    x = hard_inputs(rng, fmt, 200_000)
    x = x[keep(x)]
    return x if fmt.signed else np.abs(x)


@pytest.mark.parametrize("fmt", [*NARROW_FORMATS, FP16, BF16], ids=lambda fmt: fmt.name)
def test_every_code_decodes_as_in_ml_dtypes_and_encodes_back(fmt):
    codes = np.arange(2**fmt.bits, dtype=fmt.code_dtype)
    values = decode(codes, fmt)
    np.testing.assert_array_equal(values, widen(codes.view(fmt.dtype)))
    number = ~np.isnan(values)
    same_bits(encode(values[number], fmt), codes[number])
    assert values[np.isfinite(values)].max() == fmt.largest


@each_format
def test_nearest_even_equals_ml_dtypes(rng, fmt):
    x = sample(rng, fmt, lambda x: ~np.isnan(x))
    with np.errstate(all="ignore"):
        same_bits(bwgmma.convert(x, fmt.name, saturate="none"), x.astype(fmt.dtype))


@each_format
@pytest.mark.parametrize(
    ("rounding", "mode"),
    [
        ("nearest_even", RoundMode.TiesToEven),
        ("toward_zero", RoundMode.TowardZero),
        ("stochastic", RoundMode.StochasticFastest),
    ],
)
def test_saturating_modes_equal_gfloat(rng, fmt, rounding, mode):
    x = sample(rng, fmt)
    random, dropped = hard_words(rng, x), 23 - fmt.frac_bits
    with np.errstate(all="ignore"):
        wanted = gfloat.round_ndarray(
            GFLOAT[fmt.name], widen(x), mode, True, (random >> 32 - dropped).astype(np.int64), dropped
        )
    got = bwgmma.convert(x, fmt.name, rounding=rounding, random=random if rounding == "stochastic" else None)
    np.testing.assert_array_equal(widen(got), wanted)


def test_worked_conversions():
    for case in worked_conversions():
        code = bwgmma.convert(
            np.uint32(case.bits).view(np.float32),
            case.fmt.name,
            rounding=case.rounding.name.lower(),
            random=case.random if case.rounding.is_random else None,
            saturate=case.saturate.name.lower(),
        )
        assert bits(code) == case.code, case


def test_hotswap_equals_its_steps_in_numpy_float16(rng):
    x = hard_inputs(rng, UE5M3, 500_000)
    random = hard_words(rng, x)
    with np.errstate(all="ignore"):
        noisy = (bits(np.where(x > 0, x, np.float32(0))) + (random >> 12)).view(np.float32)
        through_half = np.where(np.isnan(noisy), 0xFC, bits(noisy.astype(np.float16)) >> 7)
        wanted = np.minimum(np.where(noisy >= 65536, 0xF0 + noisy // 8192, through_half), 0xFE)
    wanted = np.where(np.isnan(x), 0xFF, np.nan_to_num(wanted, nan=0xFE)).astype(np.uint8)
    for saturate in ("none", "all"):
        same_bits(bwgmma.convert(x, "ue5m3", rounding="hotswap", random=random, saturate=saturate), wanted)


@given(st.floats(2.0**-6, 448, width=32))
def test_stochastic_rounding_is_exactly_unbiased(x):
    """It is monotonic in the random word, so one threshold gives the mean over all of them."""
    low, high = widen(bwgmma.convert(np.float32([x, x]), rounding="stochastic", random=[0, 2**32 - 1]))
    if low == high:
        assert low == x
        return
    threshold = int((high - x) / (high - low) * 2**32)
    sides = bwgmma.convert(np.float32([x, x]), rounding="stochastic", random=[threshold - 1, threshold])
    assert list(widen(sides)) == [low, high]


def test_float64_is_rounded_once():
    just_above_a_tie = np.array([1.0625 + 2.0**-40, 1.1875 - 2.0**-40, 1e300, -1e-300])
    assert list(bits(bwgmma.convert(just_above_a_tie))) == [0x39, 0x39, 0x7E, 0x80]
    assert bits(bwgmma.convert(np.float64(1 - 2.0**-40), rounding="toward_zero")) == 0x37


def test_modifiers_take_abs_before_neg():
    x = bits(np.float32([1, -2]))
    assert list(modify(x, FP32, neg=True, absolute=True)) == [-1, -2]
    assert list(modify(x, FP32, neg=True, absolute=False)) == [-1, 2]
    assert list(modify(x, FP32, neg=False, absolute=True)) == [1, 2]


def test_merge_replaces_one_byte():
    merged = merge_byte(np.full(4, 0x11223344, np.uint32), np.full(4, 0xAA, np.uint8), np.arange(4))
    assert list(merged) == [0x112233AA, 0x1122AA44, 0x11AA3344, 0xAA223344]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1).filter(any))
def test_quantize_picks_the_smallest_scale_that_fits(values):
    x = np.float32([*values, np.inf, np.nan])
    codes, scale = bwgmma.quantize(x)
    largest = max(map(abs, values))
    assert largest / scale <= E4M3.largest < 2 * largest / scale
    np.testing.assert_allclose(widen(codes[:-2]) * scale, values, rtol=2**-4, atol=2**-10 * scale)
    assert np.isnan(widen(codes[-2:])).all()


def test_quantize_gives_zeros_a_scale_of_one():
    assert bwgmma.quantize(np.float32([0, -0.0, np.inf]))[1] == 1


@pytest.mark.parametrize("fmt", [FP16, BF16], ids=lambda fmt: fmt.name)
def test_halves_are_rounded_as_numpy_does_and_read_exactly(rng, fmt):
    x = sample(rng, fmt, lambda x: ~np.isnan(x))
    with np.errstate(all="ignore"):
        half = x.astype(fmt.dtype)
        same_bits(bwgmma.convert(x, fmt.name, saturate="none"), half)
        same_bits(bwgmma.convert(half, "fp32"), half.astype(np.float32))
        same_bits(bwgmma.convert(half, "e5m2", saturate="none"), half.astype(np.float32).astype("float8_e5m2"))


@each_format
def test_a_scale_divides_on_the_way_down_and_multiplies_on_the_way_up(rng, fmt):
    x = sample(rng, fmt)[:20_000]
    scales = rng.choice([0, 100, 120, 127, 130, 254], len(x)).astype(np.uint8).view(SCALE_DTYPE)
    with np.errstate(all="ignore"):
        wanted = gfloat.round_ndarray(GFLOAT[fmt.name], widen(x) / widen(scales), RoundMode.TiesToEven, True)
        codes = bwgmma.convert(x, fmt.name, scale=scales)
        np.testing.assert_array_equal(widen(codes), wanted)
        back = bwgmma.convert(codes, "fp32", scale=scales, saturate="none")
        same_bits(back, (widen(codes) * widen(scales)).astype(np.float32))


@pytest.mark.parametrize(
    "info",
    [
        getattr(formats, f"format_info_{name}")
        for name in ("mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4_e2m1")
    ],
)
def test_mx_blocks_equal_gfloat(rng, info):
    x = (rng.normal(size=(64, 20)) * 2.0 ** rng.integers(-100, 100, 20)).astype(np.float32)
    codes, scales = bwgmma.quantize_mx(x, info.name[-4:], axis=0)
    assert scales.shape == (2, 20)
    wanted = [gfloat.quantize_block(info, block, gfloat.compute_scale_amax) for block in widen(x).T.reshape(-1, 32)]
    np.testing.assert_array_equal(bwgmma.dequantize_mx(codes, scales, axis=0), np.reshape(wanted, (20, 64)).T)


def test_mx_scales_round_up_on_request_and_keep_nan():
    x = np.float32([[500, 1], [448, 1], [np.nan, 1], [0, 0]])
    assert bits(bwgmma.quantize_mx(x)[1]).ravel().tolist() == [127, 127, 255, 0]
    codes, scales = bwgmma.quantize_mx(x, scale_rounding="up")
    assert bits(scales).ravel().tolist() == [128, 127, 255, 0]
    assert bwgmma.dequantize_mx(codes, scales)[0].tolist() == [512, 1]


def test_fp4_is_packed_low_nibble_first():
    codes = bwgmma.convert([0.5, 6.0, -1.0, 2.0], "e2m1")
    assert bwgmma.pack(codes).tolist() == [0x71, 0x4A]
    same_bits(bwgmma.unpack(bwgmma.pack(codes), "e2m1"), codes)
