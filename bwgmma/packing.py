"""Denser ways to hold codes: two FP4 codes to a byte, and 2:4 sparsity."""

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.model import matrices
from bwgmma.model.formats import FORMATS
from bwgmma.model.rounding import widen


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
    return arguments.numbers("data", matrices.unpack(stored, chosen.storage_bits).view(chosen.dtype))[0]


def _largest_two(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The last axis in fours, and the places of the two largest magnitudes of each. NaN counts as largest."""
    if values.ndim == 0 or values.shape[-1] % 4:
        raise ValueError(f"2:4 sparsity needs a last axis that is a multiple of 4, not the shape {values.shape}")
    fours = values.reshape(*values.shape[:-1], values.shape[-1] // 4, 4)
    order = np.argsort(-np.nan_to_num(np.abs(widen(fours)), nan=np.inf), axis=-1, stable=True)
    return fours, np.sort(order[..., :2], axis=-1)


def prune(a: ArrayLike) -> np.ndarray:
    """`a` with the two smaller of each four neighbours along its last axis set to zero."""
    values, _ = arguments.numbers("a", a)
    fours, kept = _largest_two(values)
    pruned = np.zeros_like(fours)
    np.put_along_axis(pruned, kept, np.take_along_axis(fours, kept, axis=-1), axis=-1)
    return pruned.reshape(values.shape)


def compress(a: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """`(values, positions)` of a pruned `a`, each half as long, for `gemm(values, b, positions=positions)`."""
    values, _ = arguments.numbers("a", a)
    fours, kept = _largest_two(values)
    if (crowded := np.argwhere((widen(fours) != 0).sum(axis=-1) > 2)).size:
        *row, four = crowded[0].tolist()
        raise ValueError(f"a has more than two non-zero values in the four from {(*row, 4 * four)}; prune it first")
    shape = (*values.shape[:-1], values.shape[-1] // 2)
    return np.take_along_axis(fours, kept, axis=-1).reshape(shape), kept.astype(np.uint8).reshape(shape)
