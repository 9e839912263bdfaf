"""Rows that reach the corners of the vector unit's reductions. Each function gives float32 [rows, terms]."""

from collections.abc import Iterator

import numpy as np

from bwgmma.model.formats import FP32
from bwgmma.model.vector_constants import BIN_BITS, GUARD_BITS, MOST_COLUMNS
from bwgmma.tb.benches.vector_cases import FRACTIONS, SPECIALS, TOP_FIELD, anything, number, patterns, with_field

BINS = (TOP_FIELD + 1) // BIN_BITS


def _finite(rng: np.random.Generator, field: np.ndarray) -> np.ndarray:
    return with_field(rng, np.minimum(field, TOP_FIELD - 1))


def _changing_bins(rng: np.random.Generator, lanes: int, repeats: int) -> Iterator[np.ndarray]:
    """Three transfers in each three bins. Then the same with the highest taken back, which lays bare what was kept."""
    bins = np.tile(np.indices((BINS,) * 3).reshape(3, -1).T, (repeats, 1))[..., None]
    terms = _finite(rng, bins * BIN_BITS + rng.integers(0, BIN_BITS, (len(bins), 3, lanes)))
    yield terms.reshape(len(bins), -1)
    taken_back = np.where(bins == bins.max(axis=1, keepdims=True), -terms, 0)
    yield np.concatenate([terms, taken_back], axis=1).reshape(len(bins), -1)


def _roundings(rng: np.random.Generator, count: int) -> np.ndarray:
    """A number, half of its last place, and perhaps one bit further down. Some overflow."""
    field = np.where(rng.random(count) < 0.2, TOP_FIELD - 1, rng.integers(1, TOP_FIELD, count))
    half = field - FP32.frac_bits - 1
    further = (half - rng.integers(1, 2 * BIN_BITS, count)) * (rng.random(count) < 0.7)
    powers = (number(rng.integers(0, 2, count), each, 0) for each in (half, further))
    return rng.permuted(np.stack([with_field(rng, field), *powers], axis=1), axis=1)


def _cancellations(rng: np.random.Generator, count: int) -> np.ndarray:
    """What is left lies at each depth, down to the last place that is kept. Some of it is flushed."""
    field = np.where(rng.random(count) < 0.2, rng.integers(1, BIN_BITS, count), rng.integers(1, TOP_FIELD, count))
    large = with_field(rng, field)
    small = with_field(rng, np.maximum(field - rng.integers(0, 2 * BIN_BITS + GUARD_BITS, count), 1))
    apart = patterns(rng, count) >> rng.integers(0, FP32.frac_bits, count)
    rest = np.where(rng.random(count) < 0.5, ((-small).view(np.uint32) ^ np.uint32(apart)).view(np.float32), 0)
    return rng.permuted(np.stack([large, -large, small, rest], axis=1), axis=1)


def _longest(rng: np.random.Generator) -> np.ndarray:
    """Terms of one sign that fill the low slice, or the high one, and so set the accumulators' top bits."""
    places = [0, BIN_BITS - FP32.frac_bits - 1, BIN_BITS - 2, BIN_BITS - 1]
    place, sign = (each.reshape(-1, 1) for each in np.meshgrid(places, range(2)))
    field = rng.integers(1, BINS - 1, place.shape) * BIN_BITS + place
    rows = number(sign, field, FRACTIONS - 1 - rng.integers(0, 256, (len(place), MOST_COLUMNS + 1)))
    overtaken = rows.copy()
    overtaken[:, -1:] = with_field(rng, np.minimum(field + BIN_BITS, TOP_FIELD - 1))
    return np.concatenate([rows, overtaken])


def _with_specials(rng: np.random.Generator, lanes: int, count: int) -> Iterator[np.ndarray]:
    yield SPECIALS[:, None]
    yield np.stack(np.meshgrid(SPECIALS, SPECIALS), axis=-1).reshape(-1, 2)
    for length in (lanes + 1, 3 * lanes):
        rows = anything(rng, count, length)
        yield np.where(rng.random(rows.shape) < 1 / length, np.float32(np.inf) * rng.choice([-1, 1], rows.shape), rows)
        yield rows


def rows_to_sum(rng: np.random.Generator, lanes: int, count: int) -> Iterator[np.ndarray]:
    yield from _with_specials(rng, lanes, count // 4)
    yield from _changing_bins(rng, lanes, 1)
    yield from (_roundings(rng, count), _cancellations(rng, count), _longest(rng))
    for length, spread in ((lanes + 1, 3), (2 * lanes + 1, 12), (5 * lanes, 40)):
        centre = rng.integers(0, TOP_FIELD, (count // 4, 1))
        yield _finite(rng, centre + rng.integers(0, spread, (len(centre), length)))


def rows_to_search(rng: np.random.Generator, lanes: int, count: int) -> Iterator[np.ndarray]:
    """Most share their upper bits, so that each bit of each comparison decides some."""
    yield from _with_specials(rng, lanes, count // 8)
    for length in (2, lanes + 1, 3 * lanes):
        shared = anything(rng, count // 2, 1).view(np.uint32)
        noise = rng.integers(0, 2**FP32.bits, (len(shared), length), np.uint32)
        yield (shared ^ noise >> rng.integers(0, FP32.bits, shared.shape, np.uint32)).view(np.float32)
