"""Denser ways to hold codes: two FP4 codes to a byte, and 2:4 sparsity."""

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.model import matrices
from bwgmma.model.formats import FORMATS
from bwgmma.model.rounding import widen
from bwgmma.progress import PIECE, slices


def pack(x: ArrayLike) -> np.ndarray:
    """The bytes of `x` along its last axis, as the tile's memories hold them. FP4 has its low nibble first."""
    values, fmt = arguments.numbers("x", x)
    return matrices.pack(np.atleast_1d(values).view(fmt.code_dtype), fmt.storage_bits)


def unpack(data: ArrayLike, fmt: str) -> np.ndarray:
    """The reverse of `pack`. An odd number of FP4 codes comes back with a +0 at its end."""
    chosen, stored = (
        arguments.named_format("fmt", fmt, FORMATS.values()),
        np.atleast_1d(arguments.array("data", data)),
    )
    if stored.dtype != np.uint8 or 8 * stored.shape[-1] % chosen.storage_bits:
        raise TypeError(f"data must be uint8, with a whole number of {chosen.name} codes along its last axis")
    arguments.check_size("the result", (*stored.shape[:-1], 8 * stored.shape[-1] // chosen.storage_bits))
    return arguments.numbers("data", matrices.unpack(stored, chosen.storage_bits).view(chosen.dtype))[0]


def _fours(a: ArrayLike) -> tuple[np.ndarray, tuple[int, ...]]:
    values, _ = arguments.numbers("a", a)
    if values.ndim == 0 or values.shape[-1] % 4:
        raise ValueError(f"2:4 sparsity needs a last axis that is a multiple of 4, not the shape {values.shape}")
    return values.reshape(-1, 4), values.shape


def _largest_two(fours: np.ndarray) -> np.ndarray:
    """The places of the two largest magnitudes of each four. NaN counts as largest."""
    order = np.argsort(-np.nan_to_num(np.abs(widen(fours)), nan=np.inf), axis=-1, stable=True)
    return np.sort(order[:, :2], axis=-1)


def prune(a: ArrayLike) -> np.ndarray:
    """`a` with the two smaller of each four neighbours along its last axis set to zero."""
    fours, shape = _fours(a)
    pruned = np.zeros_like(fours)
    for part in slices(len(fours), PIECE):
        kept = _largest_two(fours[part])
        np.put_along_axis(pruned[part], kept, np.take_along_axis(fours[part], kept, axis=-1), axis=-1)
    return pruned.reshape(shape)


def compress(a: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """`(values, positions)` of a pruned `a`, each half as long, for `gemm(values, b, positions=positions)`."""
    fours, shape = _fours(a)
    values, positions = np.empty((len(fours), 2), fours.dtype), np.empty((len(fours), 2), np.uint8)
    for part in slices(len(fours), PIECE):
        if (crowded := np.flatnonzero((widen(fours[part]) != 0).sum(axis=-1) > 2)).size:
            place = tuple(map(int, np.unravel_index(4 * (part.start + crowded[0]), shape)))
            raise ValueError(f"a has more than two non-zero values in the four from {place}; prune it first")
        positions[part] = _largest_two(fours[part])
        values[part] = np.take_along_axis(fours[part], positions[part], axis=-1)
    halved = (*shape[:-1], shape[-1] // 2)
    return values.reshape(halved), positions.reshape(halved)
