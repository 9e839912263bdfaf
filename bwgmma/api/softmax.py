"""`softmax`."""

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.backends import Backend, backend_of
from bwgmma.graph.jobs import Softmax
from bwgmma.model.config import LONGEST_ROW
from bwgmma.model.formats import E4M3, FP16, FP32, FP64, SOFTMAX_FORMATS

LONGEST_E4M3_ROW = 2**-E4M3.min_exponent  # The mean probability of a longer row is subnormal in E4M3.


def softmax(
    scores: ArrayLike,
    *,
    to: str | None = None,
    scale: float = 1.0,
    out_scale: float | None = None,
    backend: str | Backend = "model",
) -> np.ndarray:
    """`out_scale * softmax(scale * scores)` along the last axis, as `e4m3` or `fp16`.

    Rows of up to 64 scores give E4M3. Longer ones give FP16, since E4M3 would lose their small probabilities.
    `to` names the format instead. `out_scale`, a power of two that the format holds, keeps those probabilities
    in E4M3, and without `to` it means that format. `scale` is rounded to FP32.
    """
    backend = backend_of(backend)
    values, source = arguments.floats("scores", scores)
    if source == FP64:
        raise TypeError("scores are float64, but softmax reads float32: round them with astype(numpy.float32)")
    if values.ndim == 0:
        raise ValueError("scores must have at least one axis")
    if values.shape[-1] > LONGEST_ROW:
        raise ValueError(f"a row has {values.shape[-1]:,} scores, past the limit of {LONGEST_ROW:,}")
    if to is None:
        fmt = FP16 if out_scale is None and values.shape[-1] > LONGEST_E4M3_ROW else E4M3
    else:
        fmt = arguments.named_format("to", to, SOFTMAX_FORMATS)
    out_exponent = 0 if out_scale is None else arguments.power_of_two("out_scale", out_scale)
    if not fmt.tiny_exponent <= out_exponent <= fmt.max_exponent:
        limits = f"2^{fmt.tiny_exponent} to 2^{fmt.max_exponent}"
        raise ValueError(f"out_scale must be from {limits} for {fmt.name}, not {out_scale}")
    scale = softmax_scale(scale)
    if not values.size:
        return np.empty(values.shape, fmt.dtype)
    rows = arguments.as_float32(values, source).reshape(-1, values.shape[-1])
    return backend.compute(Softmax(rows, fmt, scale, out_exponent))[0].reshape(values.shape)


def softmax_scale(scale: object) -> float:
    with np.errstate(over="ignore"):
        rounded = float(np.float32(arguments.real("scale", scale)))
    if not 2.0**FP32.min_exponent <= rounded <= FP32.largest:
        raise ValueError(f"scale must be a positive normal FP32 number, not {scale}")
    return rounded
