"""Attention on codes whose scales are powers of two."""

from typing import Any

import numpy as np

from bwgmma.api.attention import attention
from bwgmma.api.softmax import softmax_scale
from bwgmma.model.formats import FP32


def attention_with_exponent(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float, exponent: int, **options: Any
) -> np.ndarray:
    """`attention` of codes, whose scores also have the scale 2^exponent."""
    # Past either end of FP32, the weights are all equal or all but the largest are zero, as they are at that end.
    with np.errstate(over="ignore"):
        combined = np.ldexp(softmax_scale(scale), exponent)
    return attention(q, k, v, scale=float(np.clip(combined, 2.0**FP32.min_exponent, FP32.largest)), **options)
