"""Which queries of an attention see which keys, and with what bias."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.progress import blocks

PAIRS_AT_ONCE, ROWS_AT_ONCE = 1 << 20, 1 << 10
WIDEST_WINDOW = 2**63 - 1


@dataclass(frozen=True)
class Visibility:
    shape: tuple[int, ...]  # The leading axes, the queries and the keys.
    diagonal: int | None  # Query i sees the keys up to i + diagonal.
    mask: np.ndarray | None
    window: int = 0  # Unless it is 0, only the last so many of those.
    bias: np.ndarray | None = None  # float32, in a shape with as many axes as `shape`, to which it broadcasts.

    @classmethod
    def of(
        cls,
        result: tuple[int, ...],
        keys: int,
        causal: bool,
        mask: ArrayLike | None,
        window: int | None = None,
        bias: ArrayLike | None = None,
    ) -> "Visibility":
        shape, visible = (*result[:-1], keys), None
        if mask is not None:
            visible = arguments.array("mask", mask)
            if visible.dtype != bool:
                raise TypeError(
                    f"mask must be boolean, True where a key is visible, not {visible.dtype}; "
                    "numbers to add to the scores are a bias"
                )
            visible = arguments.broadcast("mask", visible, shape)
            arguments.check_size("mask", shape)
        width = 0 if window is None else arguments.integer("window", window, 1, WIDEST_WINDOW)
        diagonal = keys - shape[-2] if arguments.truth("causal", causal) or width else None
        return cls(shape, diagonal, visible, width if width < keys else 0, None if bias is None else _bias(bias, shape))

    def pairs(self, part: tuple[slice, ...]) -> np.ndarray:
        """Whether each query of a block of `shape` sees each of its keys."""
        queries, keys = (np.arange(each.start, each.stop) for each in part[-2:])
        behind = queries[:, None] + (self.shape[-1] if self.diagonal is None else self.diagonal) - keys
        visible = (behind >= 0) & (behind < self.window) if self.window else behind >= 0
        if self.mask is not None:
            visible = visible & self.mask[part]
        if self.bias_hides:
            visible = visible & (self.added(part) != -np.inf)
        return np.broadcast_to(visible, [each.stop - each.start for each in part])

    def added(self, part: tuple[slice, ...]) -> np.ndarray:
        """The bias of a block of `shape`."""
        return np.broadcast_to(np.float32(0) if self.bias is None else self.bias, self.shape)[part]

    def reach(self, queries: slice) -> range:
        """The keys that the diagonal and the window leave to any of these queries."""
        if self.diagonal is None:
            return range(self.shape[-1])
        first = max(queries.start + self.diagonal - self.window + 1, 0) if self.window else 0
        return range(first, queries.stop + self.diagonal)

    def parts(self) -> Iterator[tuple[slice, ...]]:
        """Blocks of `shape` that hold all visible pairs between them."""
        widest = min(2 * max(self.window, ROWS_AT_ONCE), self.shape[-1]) if self.window else self.shape[-1]
        for rows in blocks(self.shape[:-1], min(PAIRS_AT_ONCE // max(widest, 1), ROWS_AT_ONCE)):
            keys = self.reach(rows[-1])
            for first in keys[::PAIRS_AT_ONCE]:
                yield *rows, slice(first, min(first + PAIRS_AT_ONCE, keys.stop))

    @cached_property
    def bias_hides(self) -> bool:
        return self.bias is not None and bool(np.fmin.reduce(self.bias, axis=None, initial=0) == -np.inf)

    @cached_property
    def seen_keys(self) -> np.ndarray:
        """[..., keys], or one True if all are."""
        if self.mask is not None or self.bias_hides:
            return self._any(-2)
        if not (first := self.reach(slice(0, self.shape[-2])).start):
            return np.array([True])
        return np.broadcast_to(np.arange(self.shape[-1]) >= first, (*self.shape[:-2], self.shape[-1]))

    @cached_property
    def seeing_queries(self) -> np.ndarray:
        """[..., queries]"""
        if self.mask is not None or self.bias_hides:
            return self._any(-1)
        blind = 0 if self.diagonal is None else max(-self.diagonal, 0)
        return np.broadcast_to(np.repeat([False, True], [blind, self.shape[-2] - blind]), self.shape[:-1])

    def count(self) -> int:
        """Of the visible pairs."""
        return sum(int(np.count_nonzero(self.pairs(part))) for part in self.parts())

    def without_hidden(self, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The operands with zeros in the rows that take no part, so that those have no say in a scale."""
        return zeroed(q, self.seeing_queries), zeroed(k, self.seen_keys), zeroed(v, self.seen_keys)

    def _any(self, axis: int) -> np.ndarray:
        kept = -3 - axis
        found = np.zeros((*self.shape[:-2], self.shape[kept]), bool)
        for part in self.parts():
            found[(*part[:-2], part[kept])] |= self.pairs(part).any(axis=axis)
        return found


def _bias(given: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    values = arguments.array("bias", given)
    if values.dtype == bool:
        raise TypeError("bias must hold floats to add to the scores; booleans are a mask")
    values = arguments.broadcast("bias", arguments.floats("bias", values)[0], shape)
    once = values[tuple(slice(None if stride else 1) for stride in values.strides)]
    with np.errstate(over="ignore", invalid="ignore"):
        return once.astype(np.float32, copy=False)


def zeroed(rows: np.ndarray, needed: np.ndarray) -> np.ndarray:
    """`rows` [..., length, d], with zeros in those that none of the heads which share them needs."""
    if needed.all():
        return rows
    if rows.ndim > 2 and rows.shape[-3] < needed.shape[-2]:
        needed = np.asarray(needed.reshape(*needed.shape[:-2], rows.shape[-3], -1, needed.shape[-1]).any(axis=-2))
    lead = needed.ndim - (rows.ndim - 1)
    shared = tuple(lead + axis for axis, size in enumerate(rows.shape[:-2]) if size == 1)
    needed = np.asarray(needed.any(axis=(*range(lead), *shared), keepdims=True))[(0,) * lead]
    return np.where(needed[..., None], rows, np.zeros((), rows.dtype))
