"""The converter: FP32 to a narrow format, and the instruction form that merges the result into a word."""

from dataclasses import dataclass

import numpy as np

from bwgmma.model.formats import FP16, FP32, SCALE_BIAS, SCALE_BLOCK, SCALE_NAN, UE5M3, Format, Specials
from bwgmma.model.modes import BlockScaling, Rounding, Saturate
from bwgmma.model.rounding import decode, encode, narrow_to_odd, widen
from bwgmma.model.threefry import random_words


@dataclass(frozen=True)
class Conversion:
    fmt: Format
    rounding: Rounding = Rounding.NEAREST_EVEN
    saturate: Saturate = Saturate.FINITE
    seed: int | None = None
    offset: int = 0
    source: Format = FP32
    blocks: BlockScaling = BlockScaling.OFF

    def __post_init__(self) -> None:
        if self.rounding is Rounding.HOTSWAP and self.fmt != UE5M3:
            raise ValueError(f"rounding hotswap gives ue5m3 only, not {self.fmt.name}")
        if self.fmt == FP32 and self.rounding is not Rounding.NEAREST_EVEN:
            raise ValueError(f"a conversion to fp32 rounds to nearest_even only, not {self.rounding.name.lower()}")


def convert_codes(
    codes: np.ndarray, how: Conversion, random: np.ndarray | None = None, scales: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """A flat array of the source's codes in the new format, and the scales of its MX blocks if `how` has any.

    `random` and `scales` have an entry for each element.
    """
    values, found = codes.view(np.float32) if how.source == FP32 else decode(codes, how.source), None
    if how.seed is not None:
        random = random_words(how.seed, how.offset, len(codes))
    if how.blocks:
        found = block_scales(values.reshape(-1, SCALE_BLOCK), how.fmt, how.blocks)
        scales = np.repeat(found, SCALE_BLOCK)
    if scales is not None:
        values = scaled(values, scales, how.source, how.fmt)
    return convert(values, how.fmt, how.rounding, how.saturate, random), found


def scaled(values: np.ndarray, scales: np.ndarray, source: Format, fmt: Format) -> np.ndarray:
    """E8M0 codes multiply on the way to a wider format, and otherwise divide."""
    exponent = scales.astype(np.int32) - SCALE_BIAS
    with np.errstate(invalid="ignore"):
        exact = np.where(
            scales == SCALE_NAN, np.nan, np.ldexp(widen(values), exponent if fmt.bits > source.bits else -exponent)
        )
    return exact if fmt == FP32 else narrow_to_odd(exact)


def convert(
    x: np.ndarray, fmt: Format, rounding: Rounding, saturate: Saturate, random: np.ndarray | None = None
) -> np.ndarray:
    """The codes of values that FP32 holds. The random modes take one uint32 an element."""
    if rounding is Rounding.HOTSWAP:
        assert fmt == UE5M3 and random is not None
        with np.errstate(invalid="ignore"):
            return _hotswap(x.astype(np.float32), random)
    return encode(x, fmt, rounding, saturate, random)


def block_scales(blocks: np.ndarray, fmt: Format, scaling: BlockScaling) -> np.ndarray:
    """The E8M0 code for each block along the last axis."""
    largest = np.abs(widen(blocks)).max(axis=-1)
    field, fraction = np.divmod(largest.astype(np.float32).view(np.int32), 1 << FP32.frac_bits)
    overflows = 1 + fraction / 2**FP32.frac_bits > fmt.largest / 2.0**fmt.max_exponent
    codes = np.maximum(field - fmt.max_exponent + (overflows & (scaling is BlockScaling.UP)), 0)
    # Where no code can say that a value is infinite, the scale does.
    invalid = ~np.isfinite(largest) if fmt.specials is Specials.NONE else np.isnan(largest)
    return np.where(invalid, SCALE_NAN, codes).astype(np.uint8)


def _hotswap(x: np.ndarray, random: np.ndarray) -> np.ndarray:
    """The steps that AMD's comgr puts in place of `v_cvt_sr_fp8_f32 ... clamp`, with their quirks."""
    noisy_bits = np.where(np.signbit(x), 0, x.view(np.uint32)) + (random >> 12)
    noisy = widen(noisy_bits.view(np.float32))
    quiet_nan = 0x7E00  # Noise added to Inf makes a NaN, and it goes through FP16 like a number.
    half = np.where(np.isnan(noisy), quiet_nan, encode(noisy, FP16))
    codes = np.where(noisy >= 65536, 0xF0 + np.floor(noisy / 8192), half >> 7)
    return np.where(np.isnan(x), 0xFF, np.minimum(codes, UE5M3.largest_code)).astype(np.uint8)


def modify(codes: np.ndarray, fmt: Format, *, neg: np.ndarray | bool, absolute: np.ndarray | bool) -> np.ndarray:
    """The values of a source's codes after its modifiers, `abs` first."""
    values = decode(codes, fmt)
    values = np.where(absolute, np.abs(values), values)
    return np.where(neg, -values, values)


def merge_byte(destination: np.ndarray, codes: np.ndarray, byte_sel: np.ndarray | int) -> np.ndarray:
    """uint32 words with byte `byte_sel` replaced; a wider code replaces the half or the word that holds it."""
    shift = np.asarray(byte_sel, np.uint32) // codes.itemsize * (8 * codes.itemsize)
    return destination & ~(np.uint32(np.iinfo(codes.dtype).max) << shift) | codes.astype(np.uint32) << shift
