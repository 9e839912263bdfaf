"""Directed conversions, in which one bit of the number or of the random word decides the result.

Random inputs nearly always have several ones below a tie, so they pass a converter that overlooks one of them.
"""

from collections.abc import Iterator

import numpy as np

from bwgmma.model import convert as model
from bwgmma.model.formats import FP32, Format
from bwgmma.model.modes import Rounding, Saturate
from bwgmma.model.rounding import decode
from bwgmma.tb.benches.bit_patterns import exact_codes, grid, special_codes, walking_one, walking_zero

WORD_BITS = 32
PLACES = 2.0 ** -np.arange(2, FP32.frac_bits + 4)  # Below a tie, in steps of the target, as far as FP32 reaches.


def directed_conversions(fmt: Format, rounding: Rounding, source: Format = FP32) -> tuple[np.ndarray, np.ndarray]:
    """Codes of the source, as uint32, and a random word for each. Both signs, zeros, Inf and NaN are among them."""
    values = _steps_with_one_bit(fmt) if rounding.is_random else ties(fmt)
    codes, is_held = exact_codes(np.concatenate([values, -values]), source)
    x = np.unique(np.concatenate([codes[is_held], _source_patterns(source)])).astype(np.uint32)
    if not rounding.is_random:
        return x, np.resize(np.array([0, 2**WORD_BITS - 1], np.uint32), len(x))
    enough = _least_word_that_rounds_up(decode(x, source), fmt, rounding)
    # Where no word rounds up, these are the smallest and the largest.
    x, random = np.tile(x, 2), np.concatenate([enough, enough - np.uint32(1)])
    if source != FP32:
        return x, random
    parts = [(x, random), *_carries(fmt)]
    x, random = (np.concatenate(each).astype(np.uint32) for each in zip(*parts, strict=True))
    return x, random


def ties(fmt: Format) -> np.ndarray:
    """Positive float64 values on a tie, and one bit away from it on the side that a tie does not round to."""
    code, place = grid(_codes_of_each_kind(fmt), PLACES)
    codes = np.union1d(code, np.arange(fmt.largest_code + 1) if fmt.bits <= 8 else walking_zero(fmt.frac_bits))
    return np.concatenate(
        [
            _above(fmt, code, np.where(code % 2, 0.5 - place, 0.5 + place)),
            _above(fmt, *grid(codes, [0, 0.5])),
            _above(fmt, *grid(codes[[0, -1]], np.append(PLACES, 1 - PLACES))),
        ]
    )


def _steps_with_one_bit(fmt: Format) -> np.ndarray:
    return _above(fmt, *grid(_codes_of_each_kind(fmt), np.append([0, 0.5], PLACES)))


def _codes_of_each_kind(fmt: Format) -> np.ndarray:
    """Subnormals of each length, the codes that carry into the exponent, an even and an odd one, and the last two."""
    one, first_normal = fmt.bias << fmt.frac_bits, 1 << fmt.frac_bits
    others = [0, first_normal - 1, one - 1, one, one + 1, fmt.largest_code - 1, fmt.largest_code]
    return np.union1d(walking_one(fmt.frac_bits + 1), others)


def _above(fmt: Format, codes: np.ndarray, steps: np.ndarray) -> np.ndarray:
    step_exponent = np.maximum((codes >> fmt.frac_bits) - 1, 0) + fmt.tiny_exponent
    return decode(codes.astype(fmt.code_dtype), fmt) + np.ldexp(steps, step_exponent)


def _source_patterns(source: Format) -> np.ndarray:
    """Every code of a narrow source. Of a wide one, every exponent and the codes in and around the special ones."""
    if source.bits <= 8:
        return np.arange(1 << source.bits, dtype=source.code_dtype)
    exponents = np.arange(1 << source.exp_bits) << source.frac_bits | 1 << source.frac_bits - 1
    return np.concatenate([exponents.astype(source.code_dtype), special_codes(source)])


def _least_word_that_rounds_up(values: np.ndarray, fmt: Format, rounding: Rounding) -> np.ndarray:
    """By bisection, since a larger word never gives a smaller magnitude. It is 0 where none does."""
    too_small = np.zeros(len(values), np.uint32)
    down = model.convert(values, fmt, rounding, Saturate.NONE, too_small)
    for bit in walking_one(WORD_BITS)[::-1].astype(np.uint32):
        stays = model.convert(values, fmt, rounding, Saturate.NONE, too_small | bit) == down
        too_small |= stays * bit
    return too_small + np.uint32(1)


def _carries(fmt: Format) -> Iterator[list[np.ndarray]]:
    """FP32 codes and random words. A carry would run from the noise into the exponent, but for a zero or two."""
    exponents = np.append(np.arange(fmt.tiny_exponent - 1, fmt.min_exponent + 1), fmt.max_exponent)
    lowest_bit, fractions = 1 << WORD_BITS - (FP32.frac_bits - fmt.frac_bits), walking_zero(FP32.frac_bits)
    field, fraction, random = grid(np.unique(np.maximum(exponents + FP32.bias, 0)), fractions, [0, lowest_bit])
    yield [field << FP32.frac_bits | fraction, random]
    yield grid(FP32.bias << FP32.frac_bits | np.unique(np.bitwise_and(*grid(fractions, fractions))), [lowest_bit])
    # Noise that is added to the bits of Inf makes them those of a NaN.
    yield grid([FP32.largest_code, FP32.overflow_code], walking_one(WORD_BITS))
