"""Operands that reach the corners of a dot product."""

import enum
from collections.abc import Sequence

import numpy as np

from bwgmma.model.config import TILE_K
from bwgmma.model.dot import DEFAULT
from bwgmma.model.formats import E2M1, E4M3, FP32, SCALE_DTYPE, Format, Specials
from bwgmma.model.profiles import Product, Runs, ScaleFormat
from bwgmma.model.rounding import decode, encode

Cases = tuple[np.ndarray, np.ndarray, np.ndarray]  # Codes a, b [n, K], and c [n] in its own dtype.

# Products as pairs of values, C, and the bits of the result, worked out by hand.
WORKED: dict[str, tuple[Sequence[tuple[float, float]], float, int]] = {
    "small products beside a large one": ([(256, 256)] + [(1, 1)] * 31, 0, 0x4780_0F80),
    "a tie that float64 would round twice": ([(256, 256), (2**-4, 2**-4)], 2**-60, 0x4780_0001),
    "the same tie, without C": ([(256, 256), (2**-4, 2**-4)], 0, 0x4780_0000),
    "the same tie, from below": ([(256, 256), (2**-4, 2**-4)], -(2**-149), 0x4780_0000),
    "a tie that rounds up to even": ([(256, 256), (2**-4, 3 * 2**-4)], 0, 0x4780_0002),
    "the smallest product": ([(2**-9, 2**-9)], 0, 0x3680_0000),
    "the largest sum": ([(448, 448)] * 32, 0, 0x4AC4_0000),
    "cancellation down to the smallest product": ([(448, 448), (-448, 448), (2**-9, -(2**-9))], 0, 0xB680_0000),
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


def finite_codes(rng: np.random.Generator, *shape: int, fmt: Format = E4M3, binades: int = 8) -> np.ndarray:
    """Evenly spread over the codes within `binades` of 1."""
    if fmt.is_integer:
        return rng.integers(0, 2**fmt.bits, shape, fmt.code_dtype)
    low, high = max(fmt.bias - binades, 0) << fmt.frac_bits, fmt.bias + binades + 1 << fmt.frac_bits
    magnitude = rng.integers(low, min(high, fmt.largest_code + 1), shape, fmt.code_dtype)
    return _with_sign(magnitude, rng.random(shape) < 0.5, fmt, rng)


def _with_sign(magnitude: np.ndarray, negative: np.ndarray, fmt: Format, rng: np.random.Generator) -> np.ndarray:
    """Codes, with noise in the bits that the format ignores."""
    negative = negative & (fmt.has_negative_zero | (magnitude != 0))
    codes = (magnitude.astype(fmt.code_dtype) | negative * fmt.code_dtype.type(fmt.sign_mask)) << fmt.ignored_bits
    return codes | rng.integers(0, 1 << fmt.ignored_bits, codes.shape, fmt.code_dtype)


class Kind(enum.IntEnum):
    ANY = 0
    TINY = enum.auto()  # Subnormal, or just above.
    FEW = enum.auto()  # Mostly zeros, beside large partners.
    TIES = enum.auto()  # A few powers of two.
    CANCELLING = enum.auto()  # In pairs, but for none or one.
    ZEROS = enum.auto()  # All products of one sign.
    LARGE = enum.auto()  # Likewise.
    CLOSE = enum.auto()  # Within a few binades.
    UNDERFLOWING = enum.auto()  # Products near the accumulator's smallest numbers, if the formats reach them.
    SPECIAL = enum.auto()


def _operand(
    rng: np.random.Generator, fmt: Format, kinds: np.ndarray, negative: np.ndarray, accumulator: Format, is_a: bool
) -> np.ndarray:
    shape, rows = negative.shape, (len(negative), 1)
    top = fmt.largest_code >> fmt.frac_bits
    jitter = rng.integers(-2, 3, shape)
    fields = {
        Kind.TINY: rng.integers(0, 2, shape),
        Kind.LARGE: top - rng.integers(0, 2, shape) * rng.integers(0, 2, rows),
        Kind.CLOSE: fmt.bias + rng.integers(-6, 7, rows) + jitter,
        Kind.UNDERFLOWING: fmt.bias + accumulator.min_exponent // 2 - rng.integers(0, 12, rows) + jitter,
    }
    # A wide format's whole range would nearly always overflow.
    reach = rng.choice([12, 12, top], rows)
    usual = rng.integers(np.maximum(fmt.bias - reach, 0), np.minimum(fmt.bias + reach, top) + 1, shape)
    field = np.clip(np.select([kinds == kind for kind in fields], list(fields.values()), usual), 0, top)
    fraction = np.where(kinds == Kind.TIES, 0, rng.integers(0, 1 << fmt.frac_bits, shape))
    fraction = np.where(rng.random(rows) < 0.1, (1 << fmt.frac_bits) - 1, fraction)
    magnitude = np.minimum(field << fmt.frac_bits | fraction, fmt.largest_code)
    if is_a:
        absent = rng.random(shape) > rng.choice([1, 3], rows) / shape[1]
        magnitude[(np.isin(kinds, (Kind.FEW, Kind.TIES)) & absent) | (kinds == Kind.ZEROS)] = 0
    half = shape[1] // 2
    cancelling = kinds[:, 0] == Kind.CANCELLING
    magnitude[cancelling, half : 2 * half] = magnitude[cancelling, :half]
    magnitude[cancelling, 0] >>= rng.random(cancelling.sum()) < 0.3
    magnitude[(kinds == Kind.SPECIAL) & (rng.random(shape) < 0.3)] = 0
    codes = _with_sign(magnitude, negative, fmt, rng)
    if fmt.specials is not Specials.NONE:
        specials = [fmt.overflow_code] * 4 + [fmt.nan_code or fmt.magnitude_mask]
        chosen = rng.choice(np.array(specials, fmt.code_dtype), shape) | negative * codes.dtype.type(fmt.sign_mask)
        codes = np.where(
            (kinds == Kind.SPECIAL) & (rng.random(shape) < 0.6 / shape[1]), chosen << fmt.ignored_bits, codes
        )
    return codes


def random_cases(rng: np.random.Generator, count: int, product: Product = DEFAULT, length: int = TILE_K) -> Cases:
    """Every kind of operands with every kind of C, in random order."""
    if product.c.is_integer:
        a, b = (finite_codes(rng, count, length, fmt=fmt) for fmt in (product.a, product.b))
        for codes in (a, b):
            codes[: count // 4] = rng.choice([0, 0x7F, 0x80, 0xFF], (count // 4, 1))
    else:
        kinds = rng.integers(0, len(Kind), (count, 1))
        a_negative, negative = rng.random((2, count, length)) < 0.5
        negative = np.where(np.isin(kinds, (Kind.ZEROS, Kind.LARGE)), negative[:, :1], negative)
        half, cancelling = length // 2, kinds[:, 0] == Kind.CANCELLING
        negative[cancelling, half : 2 * half] = ~negative[cancelling, :half]
        a = _operand(rng, product.a, kinds, a_negative, product.c, True)
        b = _operand(rng, product.b, kinds, a_negative ^ negative, product.c, False)
    with np.errstate(all="ignore"):
        return a, b, addends(rng, (decode(a, product.a) * decode(b, product.b)).sum(axis=-1), product.c)


def random_scales(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """E8M0, mostly near 1."""
    kinds = [rng.integers(120, 135, shape), rng.integers(0, 255, shape), rng.choice([0, 1, 60, 254, 255], shape)]
    return np.choose(rng.choice(3, shape, p=[0.8, 0.15, 0.05]), kinds).astype(np.uint8).view(SCALE_DTYPE)


def run_scales(rng: np.random.Generator, fmt: ScaleFormat, *shape: int) -> np.ndarray:
    """Along the last axis they are all alike, or close together, or anything: zeros, signs and NaN too."""
    reach, rows = (255, 127)[fmt], (*shape[:-1], 1)
    centre = np.where(rng.random(rows) < 0.5, fmt.one, rng.integers(0, reach, rows))
    spread = rng.choice([0, 0, 2, 10, 24, reach], rows)
    codes = np.clip(centre + rng.integers(-spread, spread + 1, shape), 0, reach - 1)
    codes = np.where(rng.random(shape) < 0.03, rng.choice([0, 0, 1, 7, 8, reach - 1, reach], shape), codes)
    signs = (rng.random(shape) < 0.2) * (fmt is ScaleFormat.E4M3) * E4M3.sign_mask
    return (codes | signs).astype(np.uint8).view(fmt.dtype)


def run_operands(rng: np.random.Generator, count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """E2M1 codes. Each run is of a kind of its own, or else repeats the first, with either sign."""
    a, b, _ = random_cases(rng, count * length // Runs.run, Product(E2M1, E2M1), Runs.run)
    a, b = a.reshape(count, -1, Runs.run), b.reshape(count, -1, Runs.run)
    shape = (*a.shape[:2], 1)
    repeats = rng.random(shape) < rng.choice([0, 0.5, 1], (count, 1, 1))
    negated = (rng.random(shape) < rng.choice([0, 0.5], (count, 1, 1))) * np.uint8(E2M1.sign_mask)
    a, b = np.where(repeats, a[:, :1] ^ negated, a), np.where(repeats, b[:, :1], b)
    return a.reshape(count, length), b.reshape(count, length)


def addends(rng: np.random.Generator, sums: np.ndarray, fmt: Format = FP32) -> np.ndarray:
    """A C for each sum of products: equal and opposite, near it, far from it, at a tie, or special."""
    shape = sums.shape
    if fmt.is_integer:
        near = rng.choice([0, 2**31], shape) - sums.astype(np.int64) * rng.integers(0, 2, shape)
        return np.where(
            rng.random(shape) < 0.7, near + rng.integers(-2, 3, shape), rng.integers(0, 2**32, shape)
        ).astype(fmt.dtype)
    sums = np.nan_to_num(sums)
    exponent, lowest_one, bits = np.frexp(sums)[1], _lowest_one(sums), fmt.frac_bits
    special = [0, 1, (1 << bits) - 1, 1 << bits, fmt.largest_code, fmt.overflow_code, fmt.overflow_code + 1]

    def significand() -> np.ndarray:
        return np.choose(
            rng.integers(0, 3, shape), [1 + rng.random(shape), np.ones(shape), np.full(shape, 2 - 2.0**-bits)]
        )

    with np.errstate(all="ignore"):
        sizes = [
            rng.integers(0, fmt.magnitude_mask, shape, fmt.code_dtype).view(fmt.dtype),
            rng.choice(np.array(special, fmt.code_dtype), shape).view(fmt.dtype),
            np.zeros(shape),
            np.ldexp(significand(), exponent + rng.integers(-bits - 5, bits + 5, shape)),
            np.ldexp(significand(), rng.integers(-3 * bits - 8, 3 * bits, shape)),
            significand() * lowest_one * 2.0 ** rng.integers(bits, bits + 3, shape),
            np.ldexp(1.0, exponent - bits - rng.integers(1, 4, shape)),
        ]
        kinds = [np.where(rng.random(shape) < 0.5, size, -size) for size in sizes]
        kinds.append(-sums * (1 + rng.integers(-2, 3, shape) * 2.0**-bits))
        return np.choose(rng.integers(0, len(kinds), shape), [kind.astype(fmt.dtype) for kind in kinds])


def _lowest_one(values: np.ndarray) -> np.ndarray:
    """The weight of the lowest bit that is set."""
    half, exponent = np.frexp(np.abs(values))
    bits = np.ldexp(half, 53).astype(np.int64)
    return np.ldexp((bits & -bits).astype(np.float64), exponent - 53)
