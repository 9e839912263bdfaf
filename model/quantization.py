"""Rows to narrow codes with FP32 scales, after a norm if they have one, bit for bit as the tile's job computes it."""

from dataclasses import dataclass

import numpy as np

from bwgmma.model import vector
from bwgmma.model.config import TILE_K
from bwgmma.model.convert import Conversion, convert_codes
from bwgmma.model.elementwise import reduced_in_pieces
from bwgmma.model.formats import Format
from bwgmma.model.matrices import pad
from bwgmma.model.vector_constants import Function, Reduction

SUMMED_AT_ONCE = 128


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or with a `bias` LayerNorm. Both arrays are float32 [columns]."""

    weight: np.ndarray
    epsilon: float
    bias: np.ndarray | None = None
    # Columns. Each such sum of squares starts from the one before. With 64, the linear layer before can find them.
    squared_at_once: int = SUMMED_AT_ONCE


@dataclass(frozen=True)
class Quantization:
    """A scale is its group's largest finite magnitude over the format's, but at least 2^-126. Zeros get 1.

    The codes have 8 bits and saturate. With a seed, indices count along rows that are filled up to a multiple of 32,
    from an offset that is such a multiple.
    """

    x: np.ndarray  # float32 or BF16 [rows, columns]
    how: Conversion
    group: int | None = None  # The columns that share a scale, a multiple of 32; by default a whole row.
    is_shared: bool = False  # All rows get the largest of their scales. It takes no `group`.
    norm: Norm | None = None


def quantize(job: Quantization) -> tuple[np.ndarray, np.ndarray]:
    """Codes [rows, columns] in the format's dtype, and float32 scales [groups, rows]."""
    values, factor = normed(job.x, job.norm)
    rows, columns = values.shape
    group = min(job.group or columns, columns)
    grouped = pad(values, group).reshape(rows, -1, group)
    scales = _scales(vector.reduced(Reduction.MAGNITUDE, grouped), job.how.fmt, factor)
    if job.is_shared:
        scales[:] = vector.reduced(Reduction.MAGNITUDE, scales[:, 0])
    scales[scales == 0] = 1
    scaled = vector.multiply(grouped, vector.multiply(_reciprocal(scales), factor)[..., None])
    whole = pad(scaled.reshape(rows, -1)[:, :columns], TILE_K)
    codes, _ = convert_codes(whole.reshape(-1).view(np.uint32), job.how)
    return codes.reshape(rows, -1)[:, :columns].view(job.how.fmt.dtype), scales.T


def _scales(largest: np.ndarray, fmt: Format, factor: np.ndarray | float) -> np.ndarray:
    """A scale that underflows would zero its group, so the least that works takes its place."""
    scales = vector.multiply(largest, 1 / fmt.largest)
    least = vector.mapped(largest, vector.SMALLEST, function=Function.STEP)
    if np.ndim(factor):  # An RMSNorm's factor over the scale must stay finite.
        scales, least = vector.multiply(scales, factor), vector.mapped(least, factor, least)
    return vector.mapped(least, (scales == 0).astype(np.float32), scales)


def normed(x: np.ndarray, norm: Norm | None) -> tuple[np.ndarray, np.ndarray | float]:
    """The result as values times a factor for each row. Without a bias, that factor need only meet the row's scale."""
    if norm is None:
        return vector.flushed(x), 1.0
    if norm.bias is None:
        return vector.multiply(x, norm.weight), vector.evaluate(Function.RSQRT, _mean_squares(x, norm))
    minus_mean, residue = _minus_means(x)
    x = vector.add(x, minus_mean)
    variance = vector.mapped(residue, residue, _mean_squares(x, norm), negate=True)
    factor = vector.evaluate(Function.RSQRT, variance)
    return vector.mapped(vector.mapped(x, factor, vector.multiply(residue, factor)), norm.weight, norm.bias), 1.0


def _minus_means(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Minus each row's mean, as the nearest FP32 number and what that leaves.

    Rounding errors of the mean's own size would swamp a nearly constant row. So the sum is of the distances from
    the row's first element, which are exact in such a row.
    """
    minus_first = vector.multiply(x[:, :1], -1.0)
    rest = vector.multiply(_sums(vector.add(x, minus_first), SUMMED_AT_ONCE), -1 / x.shape[1])
    nearest = vector.add(rest, minus_first)
    return nearest, vector.add(rest, vector.add(-nearest, minus_first))


def _mean_squares(x: np.ndarray, norm: Norm) -> np.ndarray:
    return vector.mapped(_sums(vector.multiply(x, x), norm.squared_at_once), 1 / x.shape[1], norm.epsilon)


def _sums(x: np.ndarray, at_once: int) -> np.ndarray:
    return reduced_in_pieces(Reduction.SUM, x, at_once)[:, None]


def _reciprocal(x: np.ndarray) -> np.ndarray:
    """The table's value and one step of Newton's method, which is good to FP32's last two places."""
    error = vector.mapped(x, x, 2.0, function=Function.RECIPROCAL, negate=True)
    return vector.mapped(x, error, function=Function.RECIPROCAL)
