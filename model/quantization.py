"""Rows to narrow codes with FP32 scales, after a norm if they have one, bit for bit as the tile's job computes it."""

from dataclasses import dataclass

import numpy as np

from bwgmma.model import vector
from bwgmma.model.config import TILE_K
from bwgmma.model.convert import Conversion, convert_codes
from bwgmma.model.matrices import pad
from bwgmma.model.vector_constants import Function, Reduction

SUMMED_AT_ONCE = 128  # Columns. Each such sum starts from the one before.


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or with a `bias` LayerNorm. Both arrays are float32 [columns]."""

    weight: np.ndarray
    epsilon: float
    bias: np.ndarray | None = None


@dataclass(frozen=True)
class Quantization:
    """A scale is its group's largest finite magnitude over the format's, or 1 if that comes to zero.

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
    scales = vector.multiply(vector.reduced(Reduction.MAGNITUDE, grouped), 1 / job.how.fmt.largest)
    scales = vector.multiply(scales, factor)
    if job.is_shared:
        scales[:] = vector.reduced(Reduction.MAGNITUDE, scales[:, 0])
    scales[scales == 0] = 1
    scaled = vector.multiply(grouped, vector.multiply(_reciprocal(scales), factor)[..., None])
    whole = pad(scaled.reshape(rows, -1)[:, :columns], TILE_K)
    codes, _ = convert_codes(whole.reshape(-1).view(np.uint32), job.how)
    return codes.reshape(rows, -1)[:, :columns].view(job.how.fmt.dtype), scales.T


def normed(x: np.ndarray, norm: Norm | None) -> tuple[np.ndarray, np.ndarray | float]:
    """The result as values times a factor for each row. Without a bias, that factor need only meet the row's scale."""
    if norm is None:
        return vector.flushed(x), 1.0
    share = 1 / x.shape[1]
    if norm.bias is not None:
        x = vector.add(x, vector.multiply(_sums(x), -share))
    factor = vector.evaluate(Function.RSQRT, vector.mapped(_sums(vector.multiply(x, x)), share, norm.epsilon))
    if norm.bias is None:
        return vector.multiply(x, norm.weight), factor
    return vector.mapped(vector.multiply(x, factor), norm.weight, norm.bias), 1.0


def _sums(x: np.ndarray) -> np.ndarray:
    total = np.zeros(len(x), np.float32)
    for start in range(0, x.shape[1], SUMMED_AT_ONCE):
        total = vector.reduced(Reduction.SUM, x[:, start : start + SUMMED_AT_ONCE], total)
    return total[:, None]


def _reciprocal(x: np.ndarray) -> np.ndarray:
    """The table's value and one step of Newton's method, which is good to FP32's last two places."""
    error = vector.mapped(x, x, 2.0, function=Function.RECIPROCAL, negate=True)
    return vector.mapped(x, error, function=Function.RECIPROCAL)
