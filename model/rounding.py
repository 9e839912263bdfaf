"""Codes to values and back. `encode` is the model's one rounder into narrow formats."""

from functools import cache

import numpy as np

from bwgmma.model.formats import FP32, FP64, Format, Specials
from bwgmma.model.modes import Rounding, Saturate


def widen(values: np.ndarray) -> np.ndarray:
    """Any float array as float64, which is exact."""
    with np.errstate(invalid="ignore"):  # Signalling NaNs are data here.
        return values.astype(np.float64)


def binade_of(values: np.ndarray) -> np.ndarray:
    """The largest power of two up to the magnitude of normal float64 values; 0 for zeros."""
    return (values.view(np.int64) & FP64.overflow_code).view(np.float64)


def decode(codes: np.ndarray, fmt: Format) -> np.ndarray:
    """The float64 values of codes."""
    if fmt.bits > 16 or fmt.is_integer:
        return widen((codes >> fmt.ignored_bits << fmt.ignored_bits).view(fmt.dtype))
    return _value_table(fmt).take(codes)


@cache
def _value_table(fmt: Format) -> np.ndarray:
    codes = np.arange(1 << fmt.bits)
    magnitude = codes & fmt.magnitude_mask
    field, fraction = np.divmod(magnitude, 1 << fmt.frac_bits)
    steps = fraction + np.where(field > 0, 2.0**fmt.frac_bits, 0.0)
    values = np.ldexp(steps, np.maximum(field - 1, 0) + fmt.tiny_exponent)
    values[magnitude > fmt.largest_code] = np.nan
    if fmt.specials is Specials.IEEE:
        values[magnitude == fmt.overflow_code] = np.inf
    if fmt.specials is Specials.NEGATIVE_ZERO_NAN:
        values[fmt.sign_mask] = np.nan
    return np.where(codes & fmt.sign_mask, -values, values)


def encode(
    values: np.ndarray,
    fmt: Format,
    rounding: Rounding = Rounding.NEAREST_EVEN,
    saturate: Saturate = Saturate.NONE,
    random: np.ndarray | None = None,
) -> np.ndarray:
    """The codes of float values. Stochastic rounding takes values that FP32 holds, and uint32 `random`."""
    if values.dtype == np.float32 and fmt.bits <= 8 and not rounding.is_random:
        # The upper half, rounded to odd, keeps all that decides so narrow a code.
        bits = values.view(np.uint32)
        return _code_table(fmt, rounding, saturate).take((bits | (bits & 0xFFFF) + 0xFFFF) >> 16)
    infinite, nan, negative = np.isinf(values), np.isnan(values), np.signbit(values)
    if rounding is Rounding.STOCHASTIC:
        assert random is not None
        magnitude = _stochastic_magnitude(values, fmt, random)
    else:
        size = np.where(infinite | nan, 0.0, np.abs(widen(values)))
        exponent = np.frexp(np.maximum(size, 2.0**fmt.min_exponent))[1] - 1
        steps = np.ldexp(size, fmt.frac_bits - exponent)
        steps = np.rint(steps) if rounding is Rounding.NEAREST_EVEN else steps
        # A carry out of the fraction runs into the exponent field by itself.
        magnitude = ((exponent - fmt.min_exponent).astype(np.int64) << fmt.frac_bits) + steps.astype(np.int64)

    clamps = saturate is not Saturate.NONE or rounding is Rounding.TOWARD_ZERO
    magnitude = magnitude.clip(0, fmt.largest_code if clamps else fmt.overflow_code).astype(fmt.code_dtype)
    magnitude[infinite] = fmt.largest_code if saturate is Saturate.ALL else fmt.overflow_code
    if not fmt.signed:
        magnitude *= ~negative
    if not fmt.has_negative_zero:
        negative &= magnitude != 0
    codes = magnitude | negative * fmt.code_dtype.type(fmt.sign_mask)
    codes[nan] = fmt.largest_code if fmt.nan_code is None else fmt.nan_code
    return codes


@cache
def _code_table(fmt: Format, rounding: Rounding, saturate: Saturate) -> np.ndarray:
    """For each upper half of an FP32 code."""
    return encode(widen((np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)), fmt, rounding, saturate)


def _stochastic_magnitude(values: np.ndarray, fmt: Format, random: np.ndarray) -> np.ndarray:
    """On FP32's bits, where the noise is an integer. The code of a value is continuous in those bits."""
    with np.errstate(invalid="ignore"):
        bits = values.astype(np.float32, copy=False).view(np.uint32) & FP32.magnitude_mask
    first_normal = fmt.min_exponent + FP32.bias << FP32.frac_bits
    subnormal_part = bits.clip(0, first_normal)
    bits -= subnormal_part
    if fmt.min_exponent > FP32.min_exponent:
        scale = np.float32(2.0 ** (FP32.frac_bits - fmt.min_exponent))
        subnormal_part = (subnormal_part.view(np.float32) * scale).astype(np.int32).view(np.uint32)
    dropped = FP32.frac_bits - fmt.frac_bits
    bits += subnormal_part
    bits += random >> 32 - dropped
    bits >>= dropped
    return bits


def round_to_odd(nearest: np.ndarray, error: np.ndarray) -> np.ndarray:
    """`nearest + error` truncated, with the last bit set if inexact: a later rounding is the only one."""
    bits = nearest.view(f"u{nearest.itemsize}")
    inexact = np.abs(error) > 0  # False for the NaN that non-finite values leave.
    overshot = inexact & (np.signbit(error) != np.signbit(nearest))
    return (bits - overshot | inexact).view(nearest.dtype)


def narrow_to_odd(values: np.ndarray) -> np.ndarray:
    """float64 as float32, rounded to odd. Finite values stay finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = values.astype(np.float32)
        return round_to_odd(nearest, values - nearest)
