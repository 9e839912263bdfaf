"""Products and attention on operands that the command line or the PyTorch bridge quantises for the user."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from bwgmma.accuracy import float64
from bwgmma.api.attention import attention, softmax_scale
from bwgmma.api.convert import convert, quantize
from bwgmma.model.formats import E4M3, FP16, FP32, Format
from bwgmma.model.rounding import widen
from bwgmma.progress import PIECE, blocks

# Binades that an operand gives up for an FP16 sum. E4M3 has 18, and more would lose its small values.
MOST_HEADROOM = 8


@dataclass(frozen=True)
class Operand:
    """`given` is about `codes * 2^exponent`."""

    given: np.ndarray
    codes: np.ndarray
    fmt: Format
    exponent: int = 0
    is_quantized: bool = False

    @classmethod
    def quantized(cls, given: np.ndarray) -> "Operand":
        codes, scale = quantize(given)
        return cls(given, codes, E4M3, math.frexp(scale)[1] - 1, True)

    def coarser(self, binades: int) -> "Operand":
        if not binades:
            return self
        exponent = self.exponent + binades
        scale: Any = Fraction(2) ** exponent
        return Operand(self.given, convert(self.given, scale=scale), E4M3, exponent, True)


def with_room_for_fp16(a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """The operands, with those that we quantised made smaller if the sum of their codes would overflow FP16."""
    ours = a.is_quantized + b.is_quantized
    if not ours or a.fmt.is_integer or b.fmt.is_integer:
        return a, b
    sums = float64.products(float64.Factor(a.codes, a.fmt), float64.Factor(b.codes, b.fmt))
    peak = max((np.abs(each).max(where=np.isfinite(each), initial=0) for _, each in sums), default=0)
    if peak <= FP16.largest:
        return a, b
    # Half of FP16's range is left for C, and for running sums that pass the final one.
    needed = min(math.frexp(peak)[1] - FP16.max_exponent, ours * MOST_HEADROOM)
    from_a = -(-needed // ours) * a.is_quantized
    return a.coarser(from_a), b.coarser(needed - from_a)


def attention_with_exponent(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float, exponent: int, **options: Any
) -> np.ndarray:
    """`attention` of codes, whose scores also have the scale 2^exponent."""
    # Past either end of FP32, the weights are all equal or all but the largest are zero, as they are at that end.
    with np.errstate(over="ignore"):
        combined = np.ldexp(softmax_scale(scale), exponent)
    return attention(q, k, v, scale=float(np.clip(combined, 2.0**FP32.min_exponent, FP32.largest)), **options)


def scaled_attention(q: Operand, k: Operand, v: Operand, scale: float, dtype: type, **options: Any) -> np.ndarray:
    exponent = q.exponent + k.exponent
    out = attention_with_exponent(q.codes, k.codes, v.codes, scale, exponent, **options).astype(dtype, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        for part in blocks(out.shape, PIECE):
            np.copyto(out[part], np.ldexp(widen(out[part]), v.exponent), "same_kind", ~np.isnan(out[part]))
    return out
