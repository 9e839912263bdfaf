"""Operands that reach the corners of a dot product."""

from collections.abc import Callable

import numpy as np

from bwgmma.model.config import TILE_K
from bwgmma.model.formats import E4M3, FP32
from bwgmma.model.rounding import decode, encode

Cases = tuple[np.ndarray, np.ndarray, np.ndarray]  # Codes a, b [n, 32] and float32 c [n].
SPECIAL_C = [
    0,
    1 << 31,
    1,
    0x807F_FFFF,
    0x0080_0000,
    0x7F7F_FFFF,
    0xFF7F_FFFF,
    0x7F80_0000,
    0xFF80_0000,
    0xFF80_0001,
]

# Products as pairs of values, C, and the bits of the result, worked out by hand.
WORKED: dict[str, tuple[list[tuple[float, float]], float, int]] = {
    "small products beside a large one": ([(256, 256)] + [(1, 1)] * 31, 0, 0x4780_0F80),
    "a tie that float64 would round twice": ([(256, 256), (2**-4, 2**-4)], 2**-60, 0x4780_0001),
    "the same tie, without C": ([(256, 256), (2**-4, 2**-4)], 0, 0x4780_0000),
    "the same tie, from below": ([(256, 256), (2**-4, 2**-4)], -(2**-149), 0x4780_0000),
    "a tie that rounds up to even": ([(256, 256), (2**-4, 3 * 2**-4)], 0, 0x4780_0002),
    "the smallest product": ([(2**-9, 2**-9)], 0, 0x3680_0000),
    "the largest sum": ([(448, 448)] * 32, 0, 0x4AC4_0000),
    "cancellation down to the smallest product": (
        [(448, 448), (-448, 448), (2**-9, -(2**-9))],
        0,
        0xB680_0000,
    ),
    "cancellation that leaves a subnormal C": ([(448, 448), (-448, 448)], 2**-149, 0x0000_0001),
    "cancellation against C": ([(3, 5)], -15, 0),
    "a borrow from a power of two": ([(-1, 1)], 2**24, 0x4B7F_FFFF),
    "a carry into the next power of two": ([(1, 0.5)], 2**24 - 1, 0x4B80_0000),
    "C far above": ([(-448, 448)] * 32, 2**48, 0x5780_0000),
    "the largest C that the products move": ([(-448, 448)] * 32, 2**47, 0x56FF_FFFF),
    "all terms minus zero": ([(-0.0, 1)] * 32, -0.0, 0x8000_0000),
    "one term plus zero": ([(-0.0, 1)] * 31, -0.0, 0),
    "NaN times zero": ([(np.nan, 0)], 1, 0x7FFF_FFFF),
    "an infinite C": ([(448, 448)], -np.inf, 0xFF80_0000),
}


def worked() -> tuple[Cases, np.ndarray]:
    """The cases of `WORKED`, and their results."""
    operands = np.zeros((len(WORKED), TILE_K, 2))
    for row, (pairs, _, _) in zip(operands, WORKED.values(), strict=True):
        row[: len(pairs)] = pairs
    codes = encode(operands, E4M3)
    c = np.array([c for _, c, _ in WORKED.values()], np.float32)
    return (codes[..., 0], codes[..., 1], c), np.array([d for _, _, d in WORKED.values()], np.uint32)


def finite_codes(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return (
        rng.integers(0, E4M3.largest_code + 1, shape) | rng.integers(0, 2, shape) * E4M3.sign_mask
    ).astype(np.uint8)


def random_cases(rng: np.random.Generator, count: int) -> Cases:
    """Every kind of operands with every kind of C, in random order."""
    a, b = finite_codes(rng, 2, count, TILE_K)
    kinds = rng.integers(0, 8, count)
    sign = np.uint8(E4M3.sign_mask)
    a[kinds == 1] &= sign | 0x0F  # Subnormal, or just above.
    b[kinds == 1] &= sign | 0x0F
    few = rng.random((count, TILE_K)) < rng.choice([0.03, 0.1], (count, 1))
    a[np.isin(kinds, (2, 3))[:, None] & ~few] &= sign
    a[kinds == 3] &= 0xF8  # Powers of two, which make ties.
    b[kinds == 3] &= 0xF8
    for row in np.flatnonzero(kinds == 4):  # Pairs that cancel, but for none or one.
        a[row, 16:], b[row, 16:] = a[row, :16] ^ sign, b[row, :16]
        a[row, rng.integers(TILE_K)] ^= np.uint8(rng.choice([0, 1]))
    same_sign = np.isin(kinds, (5, 6))
    b[same_sign] = b[same_sign] & ~sign | (a[same_sign] ^ rng.choice([0, sign], (same_sign.sum(), 1))) & sign
    a[kinds == 5] &= sign  # Zeros of one sign.
    b[kinds == 6] |= 0x60
    b[(b & ~sign) > E4M3.largest_code] ^= 1
    nan = np.flatnonzero((kinds == 7) & (rng.random(count) < 0.2))
    for operand, rows in ((a, nan[::2]), (b, nan[1::2])):
        operand[rows, rng.integers(0, TILE_K, len(rows))] |= E4M3.magnitude_mask
    return a, b, addends(rng, (decode(a, E4M3) * decode(b, E4M3)).sum(axis=-1))


def addends(rng: np.random.Generator, sums: np.ndarray) -> np.ndarray:
    """A C for each sum of products: equal and opposite, near it, far from it, at a tie, or special."""
    shape = sums.shape
    sums = np.nan_to_num(sums)
    exponent, lowest_one = np.frexp(sums)[1], _lowest_one(sums)

    def signed(values: np.ndarray) -> np.ndarray:
        return values * rng.choice([-1, 1], shape)

    def significand() -> np.ndarray:
        return np.choose(rng.integers(0, 3, shape), [1 + rng.random(shape), 1.0, 2 - 2.0**-FP32.frac_bits])

    kinds: list[Callable[[], np.ndarray]] = [
        lambda: rng.integers(0, 2**32, shape, np.uint32).view(np.float32),
        lambda: rng.choice(np.array(SPECIAL_C, np.uint32), shape).view(np.float32),
        lambda: signed(np.zeros(shape)),
        lambda: -sums * (1 + rng.integers(-2, 3, shape) * 2.0**-FP32.frac_bits),
        lambda: signed(np.ldexp(significand(), exponent + rng.integers(-28, 28, shape))),
        lambda: signed(np.ldexp(significand(), rng.integers(-50, 52, shape))),
        lambda: signed(
            significand() * lowest_one * 2.0 ** rng.integers(FP32.frac_bits, FP32.frac_bits + 3, shape)
        ),
        lambda: signed(np.ldexp(1.0, exponent - FP32.frac_bits - rng.integers(1, 4, shape))),
    ]
    return np.choose(rng.integers(0, len(kinds), shape), [kind().astype(np.float32) for kind in kinds])


def _lowest_one(values: np.ndarray) -> np.ndarray:
    """The weight of the lowest bit that is set."""
    half, exponent = np.frexp(np.abs(values))
    bits = np.ldexp(half, 53).astype(np.int64)
    return np.ldexp((bits & -bits).astype(np.float64), exponent - 53)
