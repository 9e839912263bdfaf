"""Online softmax, and attention made of it, bit for bit as the tile computes them."""

from dataclasses import dataclass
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
from bwgmma.model.vector import NAN, multiply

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


@dataclass(frozen=True)
class Attention:
    """Codes q [heads, queries, d], k [heads, keys, d] and v [heads, keys, dv], and a mask [heads, queries, keys]."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    mask: np.ndarray | None
    diagonal: int | None  # Query i sees the keys up to i + diagonal.
    scale: float
    block: int
    scores: Product
    values: Product

    def part(self, heads: slice, queries: slice) -> "Attention":
        """The queries start at a multiple of 16."""
        mask = None if self.mask is None else self.mask[heads, queries]
        diagonal = None if self.diagonal is None else self.diagonal + queries.start
        operands = self.q[heads, queries], self.k[heads], self.v[heads]
        return Attention(*operands, mask, diagonal, self.scale, self.block, self.scores, self.values)


def attention(job: Attention) -> np.ndarray:
    heads, queries, _ = job.q.shape
    keys = job.k.shape[1]
    diagonal = keys if job.diagonal is None else job.diagonal
    maximum, total = np.full((heads, queries), -np.inf, np.float32), np.zeros((heads, queries), np.uint64)
    out = np.zeros((heads, queries, job.v.shape[2]), np.float32)

    def first_row_to_reach(key: int) -> int:
        """The tile skips keys for 16 queries at a time."""
        return max(key - diagonal, 0) // TILE_M * TILE_M

    for start in range(0, min(keys, queries + diagonal), job.block):
        rows, stop = slice(first_row_to_reach(start), None), min(start + job.block, keys)
        q, k = pad(job.q[:, rows], TILE_K), pad(job.k[:, start:stop], TILE_K)
        scores = gemm(Matrices(q, k.mT), np.zeros((*q.shape[:2], stop - start), np.float32), job.scores)
        visible = np.arange(start, stop) <= np.arange(queries)[rows, None] + diagonal
        if job.mask is not None:
            visible = visible & job.mask[:, rows, start:stop]
        scores = pad(np.where(visible, scores, np.float32(-np.inf)), TILE_K, fill=-np.inf)
        p, maximum[:, rows], correction, total[:, rows] = softmax_step(
            scores, maximum[:, rows], total[:, rows], job.scale
        )
        out[:, rows] = rescale(out[:, rows], correction)
        v = pad(job.v[:, start:stop], TILE_K, 1)
        for key in range(0, min(stop, queries + diagonal) - start, TILE_K):
            first, chunk = first_row_to_reach(start + key), slice(key, key + TILE_K)
            out[:, first:] = gemm(Matrices(p[:, first - rows.start :, chunk], v[:, chunk]), out[:, first:], job.values)
    return normalize(out, total)
