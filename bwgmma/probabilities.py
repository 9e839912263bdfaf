"""Softmax."""

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.backend import Backend
from bwgmma.model.config import LONGEST_ROW
from bwgmma.model.formats import FP32, FP64, SOFTMAX_FORMATS
from bwgmma.simulator import backend_of


def softmax(
    scores: ArrayLike,
    *,
    to: str = "e4m3",
    scale: float = 1.0,
    out_scale: float = 1.0,
    backend: str | Backend = "model",
) -> np.ndarray:
    """`out_scale * softmax(scale * scores)` along the last axis, as `e4m3` or `fp16`.

    `scale` is rounded to FP32. `out_scale` is a power of two that the format holds; it keeps the small
    probabilities of a long row from rounding to zero.
    """
    engine = backend_of(backend)
    values, source = arguments.floats("scores", scores)
    if source == FP64:
        raise TypeError(
            "scores are float64, but softmax reads float32: round them with astype(numpy.float32)"
        )
    if values.ndim == 0:
        raise ValueError("scores must have at least one axis")
    if values.shape[-1] > LONGEST_ROW:
        raise ValueError(f"a row has {values.shape[-1]:,} scores, past the limit of {LONGEST_ROW:,}")
    fmt = arguments.named_format("to", to, SOFTMAX_FORMATS)
    out_exponent = arguments.power_of_two("out_scale", out_scale)
    if not fmt.tiny_exponent <= out_exponent <= fmt.max_exponent:
        limits = f"2^{fmt.tiny_exponent} to 2^{fmt.max_exponent}"
        raise ValueError(f"out_scale must be from {limits} for {fmt.name}, not {out_scale}")
    scale = softmax_scale(scale)
    if not values.size:
        return np.empty(values.shape, fmt.dtype)
    rows = arguments.as_float32(values, source).reshape(-1, values.shape[-1])
    return engine.softmax(rows, fmt, scale, out_exponent).view(fmt.dtype).reshape(values.shape)


def softmax_scale(scale: object) -> float:
    with np.errstate(over="ignore"):
        rounded = float(np.float32(arguments.real("scale", scale)))
    if not 2.0**FP32.min_exponent <= rounded <= FP32.largest:
        raise ValueError(f"scale must be a positive normal FP32 number, not {scale}")
    return rounded
