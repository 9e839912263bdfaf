"""Which queries of an attention see which keys."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.progress import blocks

PAIRS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Visibility:
    shape: tuple[int, ...]  # The leading axes, the queries and the keys.
    diagonal: int | None  # Query i sees the keys up to i + diagonal.
    mask: np.ndarray | None

    @classmethod
    def of(cls, result: tuple[int, ...], keys: int, causal: bool, mask: ArrayLike | None) -> "Visibility":
        shape, visible = (*result[:-1], keys), None
        if mask is not None:
            visible = arguments.array("mask", mask)
            if visible.dtype != bool:
                raise TypeError(f"mask must be boolean, True where a key is visible, not {visible.dtype}")
            visible = arguments.broadcast("mask", visible, shape)
            arguments.check_size("mask", shape)
        return cls(shape, keys - shape[-2] if arguments.truth("causal", causal) else None, visible)

    def pairs(self, part: tuple[slice, ...]) -> np.ndarray:
        """Whether each query of a block of `shape` sees each of its keys."""
        queries, keys = (np.arange(each.start, each.stop) for each in part[-2:])
        visible = keys <= queries[:, None] + (self.shape[-1] if self.diagonal is None else self.diagonal)
        if self.mask is None:
            return np.broadcast_to(visible, [each.stop - each.start for each in part])
        return visible & self.mask[part]

    @cached_property
    def seen_keys(self) -> np.ndarray:
        """[..., keys]. The last query sees every key that the mask does not hide."""
        return np.array([True]) if self.mask is None else self._any(-2)

    @cached_property
    def seeing_queries(self) -> np.ndarray:
        """[..., queries]"""
        if self.mask is None:
            blind = 0 if self.diagonal is None else max(-self.diagonal, 0)
            return np.broadcast_to(np.repeat([False, True], [blind, self.shape[-2] - blind]), self.shape[:-1])
        return self._any(-1)

    def count(self) -> int:
        """Of the visible pairs."""
        return sum(int(np.count_nonzero(self.pairs(part))) for part in blocks(self.shape, PAIRS_AT_ONCE))

    def without_hidden(self, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The operands with zeros in the rows that take no part, so that those have no say in a scale."""
        return zeroed(q, self.seeing_queries), zeroed(k, self.seen_keys), zeroed(v, self.seen_keys)

    def _any(self, axis: int) -> np.ndarray:
        kept = -3 - axis
        found = np.zeros((*self.shape[:-2], self.shape[kept]), bool)
        for part in blocks(self.shape, PAIRS_AT_ONCE):
            found[(*part[:-2], part[kept])] |= self.pairs(part).any(axis=axis)
        return found


def zeroed(rows: np.ndarray, needed: np.ndarray) -> np.ndarray:
    """`rows` [..., length, d], with zeros in those that none of the heads which share them needs."""
    if needed.all():
        return rows
    lead = needed.ndim - (rows.ndim - 1)
    shared = tuple(lead + axis for axis, size in enumerate(rows.shape[:-2]) if size == 1)
    needed = np.asarray(needed.any(axis=(*range(lead), *shared), keepdims=True))[(0,) * lead]
    return np.where(needed[..., None], rows, np.zeros((), rows.dtype))
