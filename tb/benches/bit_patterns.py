"""What the directed cases of all units are made of: walking bits, special codes, and a turn in every lane."""

import numpy as np

from bwgmma.model.formats import FP32, Format, Specials
from bwgmma.model.rounding import decode, encode


def grid(*axes: np.ndarray | list) -> list[np.ndarray]:
    """Every combination of the axes' values, as one flat array for each axis."""
    return [each.ravel() for each in np.meshgrid(*axes, indexing="ij")]


def walking_one(bits: int) -> np.ndarray:
    return np.int64(1) << np.arange(bits)


def walking_zero(bits: int) -> np.ndarray:
    return walking_one(bits) ^ (1 << bits) - 1


def in_every_lane(count: int, lanes: int) -> np.ndarray:
    """Indices [count, lanes] of cases. Each case visits each lane, while its neighbours hold distant ones."""
    return (np.arange(count)[:, None] + np.arange(lanes) * max(count // lanes, 1)) % count


def exact_codes(values: np.ndarray, fmt: Format) -> tuple[np.ndarray, np.ndarray]:
    """The codes of finite float64 values, and which of the values the format holds exactly."""
    with np.errstate(over="ignore"):
        codes = values.astype(fmt.dtype).view(fmt.code_dtype) if fmt.bits > 16 else encode(values, fmt)
    return codes, (decode(codes, fmt) == values) & np.isfinite(values)


def with_both_signs(magnitudes: np.ndarray, fmt: Format) -> np.ndarray:
    """Codes, as they lie at a port."""
    codes = magnitudes.astype(fmt.code_dtype)
    return np.unique(np.concatenate([codes, codes | fmt.sign_mask])) << fmt.ignored_bits


def nan_codes(fmt: Format) -> np.ndarray:
    """Where there are many, each bit of the fraction alone makes one."""
    if fmt.specials is Specials.IEEE:
        return with_both_signs(np.append(fmt.overflow_code | walking_one(fmt.frac_bits), fmt.magnitude_mask), fmt)
    codes = np.arange(1 << fmt.bits, dtype=fmt.code_dtype)
    return codes[np.isnan(decode(codes, fmt))]


def infinite_codes(fmt: Format) -> np.ndarray:
    return with_both_signs(np.array([fmt.overflow_code] * (fmt.specials is Specials.IEEE), int), fmt)


def finite_patterns(fmt: Format) -> np.ndarray:
    """Zeros, the largest numbers, and the codes that are one bit away from a zero, an Inf or a NaN."""
    ends = np.array([0, fmt.largest_code, fmt.overflow_code, fmt.magnitude_mask])
    magnitudes = np.append(ends, np.bitwise_xor(*grid(ends[[0, 2, 3]], walking_one(fmt.magnitude_bits))))
    codes = with_both_signs(magnitudes & fmt.magnitude_mask, fmt)
    return codes[np.isfinite(decode(codes, fmt))]


def special_codes(fmt: Format) -> np.ndarray:
    return np.concatenate([finite_patterns(fmt), infinite_codes(fmt), nan_codes(fmt)])


def one_bit_apart() -> tuple[np.ndarray, np.ndarray]:
    """The larger and the smaller of finite float32 pairs whose codes differ in one bit, for each bit and sign."""
    code, bit = grid(np.array([1, -2], np.float32).view(np.uint32), walking_one(FP32.bits).astype(np.uint32))
    pairs = np.stack([code, code ^ bit]).view(np.float32)
    pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
    return pairs.max(axis=0), pairs.min(axis=0)
