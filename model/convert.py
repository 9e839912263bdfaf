"""The converter: FP32 to a narrow format, and the instruction form that merges the result into a word."""

import numpy as np

from bwgmma.model.formats import FP16, FP32, UE5M3, Format
from bwgmma.model.modes import Rounding, Saturate
from bwgmma.model.rounding import encode, widen


def convert(
    x: np.ndarray, fmt: Format, rounding: Rounding, saturate: Saturate, random: np.ndarray | None = None
) -> np.ndarray:
    """The codes of a float32 array. The random modes take one uint32 an element."""
    if rounding is Rounding.HOTSWAP:
        assert fmt == UE5M3 and random is not None
        return _hotswap(x, random)
    return encode(widen(x), fmt, rounding, saturate, random)


def _hotswap(x: np.ndarray, random: np.ndarray) -> np.ndarray:
    """The steps that AMD's comgr puts in place of `v_cvt_sr_fp8_f32 ... clamp`, with their quirks."""
    noisy_bits = np.where(np.signbit(x), 0, x.view(np.uint32)) + (random >> 12)
    noisy = widen(noisy_bits.view(np.float32))
    quiet_nan = 0x7E00  # Noise added to Inf makes a NaN, and it goes through FP16 like a number.
    half = np.where(np.isnan(noisy), quiet_nan, encode(noisy, FP16))
    codes = np.where(noisy >= 65536, 0xF0 + np.floor(noisy / 8192), half >> 7)
    return np.where(np.isnan(x), 0xFF, np.minimum(codes, UE5M3.largest_code)).astype(np.uint8)


def modify(x: np.ndarray, *, neg: np.ndarray | bool, absolute: np.ndarray | bool) -> np.ndarray:
    """The source modifiers, `abs` first. They act on the sign bit alone."""
    sign = np.uint32(FP32.sign_mask)
    return (x.view(np.uint32) & ~(sign * absolute) ^ sign * neg).view(np.float32)


def merge_byte(destination: np.ndarray, codes: np.ndarray, byte_sel: np.ndarray | int) -> np.ndarray:
    """uint32 words with byte `byte_sel` replaced."""
    shift = np.asarray(byte_sel, np.uint32) * 8
    return destination & ~(np.uint32(0xFF) << shift) | codes.astype(np.uint32) << shift
