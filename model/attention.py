"""Online softmax, and attention made of it, bit for bit as the tile computes them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bwgmma.model import softmax_constants as const
from bwgmma.model.config import TILE_K, TILE_M
from bwgmma.model.dot import gemm
from bwgmma.model.formats import E4M3, FP32
from bwgmma.model.matrices import Matrices, pad
from bwgmma.model.profiles import Product
from bwgmma.model.rounding import decode, encode, widen
from bwgmma.model.softmax import exponential, reciprocal
from bwgmma.model.vector import NAN, mapped, multiply

NAN_WEIGHT = 480  # What the code of a NaN adds to a sum, read as if it were a number.


class Step(NamedTuple):
    p: np.ndarray  # E4M3 codes.
    maximum: np.ndarray  # float32
    correction: np.ndarray  # float32: what earlier results must be multiplied by.
    total: np.ndarray  # uint64


def softmax_step(scores: np.ndarray, maximum: np.ndarray, total: np.ndarray, scale: float) -> Step:
    """One more block of float32 scores [..., keys], after blocks that left this maximum and total."""
    with_old = np.concatenate([maximum[..., None], scores], axis=-1)
    values, bits = widen(with_old), with_old.view(np.int32)
    invalid = np.asarray(~(values < np.inf).all(axis=-1))
    order = np.where(bits < 0, bits ^ FP32.magnitude_mask, bits)  # Puts -0 below +0.
    largest = np.take_along_axis(with_old, order.argmax(axis=-1, keepdims=True), axis=-1)
    visible = np.isfinite(values) & ~invalid[..., None]
    top = np.where(visible.any(axis=-1, keepdims=True), widen(largest), 0)
    mantissa, right_shift = exponential(np.where(visible, values, top), top, scale)
    mantissa[~visible] = 0
    weights = np.ldexp(mantissa, -right_shift)
    p = encode(weights[..., 1:] * 2**const.P_EXPONENT, E4M3)
    p[invalid] = E4M3.magnitude_mask

    factor, step = ((mantissa[..., 0] * 2**const.CURVE_OUT_BITS).astype(np.uint64), np.uint64(const.CURVE_OUT_BITS))
    high, low = np.divmod(total, np.uint64(1) << step)  # The whole product would need 67 bits.
    kept = high * factor + (low * factor >> step) >> right_shift[..., 0].astype(np.uint64)
    added = np.nan_to_num(decode(p, E4M3), nan=NAN_WEIGHT).sum(axis=-1)
    total = kept + np.ldexp(added, const.RUNNING_SUM_FRACTION_BITS - const.P_EXPONENT).astype(np.uint64)
    return Step(
        p,
        np.where(invalid, NAN, largest[..., 0]),
        weights[..., 0].astype(np.float32),
        total % 2**const.RUNNING_SUM_BITS,
    )


def rescale(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Each row times its factor."""
    return multiply(values, factors[..., None])


def normalize(values: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Each row over its sum of P. A row that has seen no key gives +0."""
    sums = np.ldexp(widen(total), -const.RUNNING_SUM_FRACTION_BITS)
    mantissa, exponent = reciprocal(np.maximum(sums, 1))
    quotient = rescale(values, np.ldexp(mantissa, -exponent - const.P_EXPONENT))
    return np.where(sums[..., None] < 1, np.float32(0), quotient)


class Bias(NamedTuple):
    """Heads share its matrices, and a matrix of one row serves all queries."""

    matrices: np.ndarray  # float32 [count, queries or 1, keys]
    of_head: np.ndarray  # The number of each head's matrix.

    def part(self, heads: slice, queries: slice) -> "Bias":
        return Bias(self.matrices if self.matrices.shape[1] == 1 else self.matrices[:, queries], self.of_head[heads])

    def block(self, queries: slice, keys: slice) -> np.ndarray:
        return self.part(slice(None), queries).matrices[self.of_head, :, keys]


@dataclass(frozen=True)
class Attention:
    """Codes q [heads, queries, d], k [key heads, keys, d] and v [key heads, keys, dv]; a mask [heads, queries, keys].

    Query head h uses key head `h // (heads // key heads)`.
    """

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    mask: np.ndarray | None
    diagonal: int | None  # Query i sees the keys up to i + diagonal.
    scale: float
    block: int
    scores: Product
    values: Product
    window: int = 0  # Unless it is 0, only the last so many of those. It needs a diagonal of at most keys - queries.
    bias: Bias | None = None
    cut_groups: np.ndarray | None = None  # The key heads of a part, which may begin and end within a group.

    @property
    def key_heads(self) -> np.ndarray:
        """Of each query head."""
        return np.arange(len(self.q)) // (len(self.q) // len(self.k)) if self.cut_groups is None else self.cut_groups

    def part(self, heads: slice, queries: slice) -> "Attention":
        """The queries start at a multiple of 16."""
        key_heads = self.key_heads[heads]
        used = slice(key_heads[0], key_heads[-1] + 1)
        return replace(
            self,
            q=self.q[heads, queries],
            k=self.k[used],
            v=self.v[used],
            mask=None if self.mask is None else self.mask[heads, queries],
            diagonal=None if self.diagonal is None else self.diagonal + queries.start,
            bias=self.bias and self.bias.part(heads, queries),
            cut_groups=key_heads - key_heads[0],
        )

    def in_reach(self, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Whether the diagonal and the window let each of these queries see each of these keys."""
        behind = queries[:, None] + (self.k.shape[1] if self.diagonal is None else self.diagonal) - keys
        return (behind >= 0) & (behind < self.window) if self.window else behind >= 0


def attention(job: Attention) -> np.ndarray:
    heads, queries, _ = job.q.shape
    keys, key_heads = job.k.shape[1], job.key_heads
    diagonal = keys if job.diagonal is None else job.diagonal
    maximum, total = np.full((heads, queries), -np.inf, np.float32), np.zeros((heads, queries), np.uint64)
    out = np.zeros((heads, queries, job.v.shape[2]), np.float32)

    def first_row_to_reach(key: int) -> int:
        """The tile skips keys for 16 queries at a time."""
        return max(key - diagonal, 0) // TILE_M * TILE_M

    def first_row_past(key: int) -> int:
        """The window of that row's 16 queries holds no earlier key."""
        return -(-(key - diagonal + job.window - 1) // TILE_M) * TILE_M if job.window else queries

    hidden = max(diagonal - job.window + 1, 0) // job.block * job.block if job.window else 0
    for start in range(hidden, min(keys, queries + diagonal), job.block):
        stop = min(start + job.block, keys)
        rows = slice(first_row_to_reach(start), min(first_row_past(stop), queries))
        q, k = pad(job.q[:, rows], TILE_K), pad(job.k[key_heads, start:stop], TILE_K)
        scores = gemm(Matrices(q, k.mT), np.zeros((*q.shape[:2], stop - start), np.float32), job.scores)
        if job.bias:
            scores = mapped(scores, job.scale, job.bias.block(rows, slice(start, stop)))
        visible = job.in_reach(np.arange(rows.start, rows.stop), np.arange(start, stop))
        if job.mask is not None:
            visible = visible & job.mask[:, rows, start:stop]
        scores = pad(np.where(visible, scores, np.float32(-np.inf)), TILE_K, fill=-np.inf)
        p, maximum[:, rows], correction, total[:, rows] = softmax_step(
            scores, maximum[:, rows], total[:, rows], 1.0 if job.bias else job.scale
        )
        out[:, rows] = rescale(out[:, rows], correction)
        v = pad(job.v[key_heads, start:stop], TILE_K, 1)
        for key in range(0, min(stop, rows.stop + diagonal) - start, TILE_K):
            some, chunk = slice(first_row_to_reach(start + key), rows.stop), slice(key, key + TILE_K)
            weights = p[:, some.start - rows.start :, chunk]
            out[:, some] = gemm(Matrices(weights, v[:, chunk]), out[:, some], job.values)
    return normalize(out, total)
