"""Products and attention in float64, a block at a time, and the error of a result against them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bwgmma.api.operands import batched
from bwgmma.api.visibility import Visibility
from bwgmma.model.formats import SCALE_BLOCK, Format
from bwgmma.model.rounding import decode, widen
from bwgmma.progress import blocks, slices

SIDE = 1024  # Of a block of a matrix.
Blocks = Iterator[tuple[tuple[slice, ...], np.ndarray]]


class Factor(NamedTuple):
    """Numbers in their own dtype. `fmt` is needed only to tell TF32 from FP32."""

    values: np.ndarray
    fmt: Format | None = None
    scales: np.ndarray | None = None

    def widened(self, values: np.ndarray) -> np.ndarray:
        return widen(values) if self.fmt is None else decode(values.view(self.fmt.code_dtype), self.fmt)


def products(a: Factor, b: Factor, scale_block: int = SCALE_BLOCK) -> Blocks:
    """Blocks of `a @ b`, with their places in the result as [batch, M, N]."""
    scales = None if a.scales is None or b.scales is None else (a.scales, b.scales)
    right = b.values[:, None] if b.values.ndim == 1 else b.values
    operands = batched(np.atleast_2d(a.values), right, scales, None, scale_block)
    (batch, m, k), n = operands.a.shape, operands.b.shape[2]
    height, width, depth = (min(each, SIDE) for each in (m, n, k))
    together = SIDE**2 // max(height * width, height * depth, depth * width, 1)
    for part in ((x, y, z) for x in slices(batch, together) for y in slices(m, SIDE) for z in slices(n, SIDE)):
        total = np.zeros([each.stop - each.start for each in part])
        for span in slices(k, SIDE):
            some = operands.part(*part).span(span.start, span.stop)
            left, right = a.widened(some.a), b.widened(some.b)
            with np.errstate(all="ignore"):
                if some.scales:
                    block_of = np.arange(left.shape[-1]) // scale_block
                    left, right = (
                        left * np.abs(widen(some.scales[0]))[..., block_of],
                        right * np.abs(widen(some.scales[1]))[:, block_of],
                    )
                total += left @ right
        yield part, total


def as_batch(result: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """An array in the shape of `a @ b` as the [batch, M, N] that `products` indexes."""
    columns = b.shape[-1] if b.ndim > 1 else 1
    return result.reshape(-1, np.atleast_2d(a).shape[-2] if b.ndim > 2 else result.size // columns, columns)


def attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, view: Visibility, scale: float) -> Blocks:
    """Blocks of whole rows of the result, with their places."""
    batch = view.shape[:-2]
    q = np.broadcast_to(q, batch + q.shape[-2:])

    def of_heads(x: np.ndarray, heads: tuple[slice, ...], keys: slice) -> np.ndarray:
        if not batch:
            return widen(x[keys])
        count = x.shape[-3] if x.ndim > 2 else 1
        shared = np.arange(heads[-1].start, heads[-1].stop) // (batch[-1] // count)
        return widen(np.broadcast_to(x, (*batch[:-1], count, *x.shape[-2:]))[(*heads[:-1], shared, keys)])

    for rows in blocks(view.shape[:-1], SIDE // 16):
        queries, keys = widen(q[rows]), view.reach(rows[-1])
        top, total, out = np.array(-np.finfo(float).max), 0.0, np.zeros((*queries.shape[:-1], v.shape[-1]))
        for first in keys[::SIDE]:
            span = slice(first, min(first + SIDE, keys.stop))
            visible = view.pairs(part := (*rows, span))
            with np.errstate(all="ignore"):
                scores = scale * (queries @ of_heads(k, rows[:-1], span).mT) + view.added(part)
                scores = np.where(visible, scores, -np.inf)
                top, before = np.maximum(top, scores.max(axis=-1, keepdims=True)), top
                weights, kept = np.exp(scores - top), np.exp(before - top)
                values = np.where(np.expand_dims(visible.any(axis=-2), -1), of_heads(v, rows[:-1], span), 0)
                total, out = total * kept + weights.sum(axis=-1, keepdims=True), out * kept + weights @ values
        yield rows, out / np.maximum(total, 1)


@dataclass
class Error:
    """Gathers the error of a result, over the elements where both it and its reference are finite.

    An error of 0 always means that every element was compared and is exact. Where it could not mean that, it is NaN.
    """

    not_finite: int = 0  # Results.
    overflowed: int = 0  # Those of them whose reference is finite.
    left_out: int = 0
    _largest: float = 0.0
    _error: float = 0.0
    _size: float = 0.0

    def add(self, result: np.ndarray, reference: np.ndarray) -> None:
        got = widen(result)
        finite, known = np.isfinite(got), np.isfinite(reference)
        compared = finite & known
        self.not_finite += int((~finite).sum())
        self.overflowed += int((known & ~finite).sum())
        self.left_out += int((~compared).sum())
        error = np.abs(got[compared] - reference[compared])
        self._largest = max(self._largest, float(error.max(initial=0)))
        self._error = math.hypot(self._error, _norm(error))
        self._size = math.hypot(self._size, _norm(reference[compared]))

    @property
    def largest(self) -> float:
        return self._honest(self._largest)

    @property
    def relative(self) -> float:
        """RMS error over RMS value."""
        return self._honest(self._error / (self._size or 1))

    def _honest(self, error: float) -> float:
        return math.inf if self.overflowed else math.nan if self.left_out and not error else error


def _norm(values: np.ndarray) -> float:
    largest = float(np.abs(values).max(initial=0))
    return largest * float(np.linalg.norm(values / largest)) if largest else 0.0
