"""Quantising the operands of a layer's product, and keeping the codes of weights that have not changed."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bwgmma.api.convert import convert
from bwgmma.api.gemm import gemm
from bwgmma.api.quantize import quantize
from bwgmma.api.quantized import Quantized
from bwgmma.model.formats import E4M3, FP16, Format
from bwgmma.pytorch import macs

# An input row and a weight column within this norm have a product that FP16 holds, and so is each partial sum.
FP16_SAFE_NORM = 2.0 ** (FP16.max_exponent // 2)
# The outputs' mean is taken out of a weight if it has this share of the energy. In GPT-2's head it has 27%, and in
# that network's other layers at most 3%. Among fewer outputs than the minimum, a mean is large by chance.
CENTRED_SHARE, MIN_OUTPUTS_TO_CENTRE = 1 / 8, 32
# An input whose weights are all this much smaller than the largest is taken to carry outliers.
BALANCED_BELOW = 2.0**-7
KEY_SAMPLES = 8  # Along each axis of a weight.


def largest(x: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """Of the finite magnitudes."""
    return np.abs(x).max(axis, keepdims=True, where=np.isfinite(x), initial=0)


def exponents_to_fit(sizes: np.ndarray, limit: float) -> np.ndarray:
    """Of the smallest powers of two that divide these sizes down to the limit."""
    (fractions, exponents), (limit_fraction, limit_exponent) = np.frexp(sizes), np.frexp(limit)
    return exponents - limit_exponent + (fractions > limit_fraction)


def quantize_along(
    x: np.ndarray, axis: int, recipe: str | None, fmt: Format | None = None, *, for_fp16: bool = False, **options: Any
) -> Quantized:
    """For a product that sums over `axis`. Without a recipe, each line along that axis has a power-of-two scale.

    Those scales have x's own dtype, which is float32 or float64. `for_fp16` leaves room for sums in FP16.
    """
    if recipe is not None:
        return quantize(x, fmt and fmt.name, recipe=recipe, axis=axis, **options)
    fmt = fmt or E4M3
    exponents = exponents_to_fit(largest(x, axis), fmt.largest)
    if for_fp16:
        squares = np.square(np.ldexp(x, -exponents)).sum(axis, keepdims=True, where=np.isfinite(x))
        exponents += exponents_to_fit(np.sqrt(squares), FP16_SAFE_NORM)
    scales = np.ldexp(x.dtype.type(1), np.maximum(exponents, np.finfo(x.dtype).minexp))
    return Quantized(convert(x / scales, fmt.name, **options), scales, axis=axis)


def scaled_gemm(a: Quantized, b: Quantized, bias: np.ndarray | None = None, **options: Any) -> np.ndarray:
    macs.record(on_bwgmma=a.codes.size * b.codes.shape[-1])
    if not (_is_float64(a) or _is_float64(b)):
        return gemm(a, b, bias=None if bias is None else bias.astype(np.float32), **options)
    # The tile's FP32 may not hold these scales.
    return gemm(a.codes, b.codes, **options) * a.scales * b.scales + (0 if bias is None else bias)


def values_of(operand: Quantized) -> np.ndarray:
    return operand.codes.astype(np.float64) * operand.scales if _is_float64(operand) else operand.dequantize()


def _is_float64(operand: Quantized) -> bool:
    return operand.scales is not None and operand.scales.dtype == np.float64


def as_float(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == np.float64 else values.astype(np.float32, copy=False)


@dataclass
class Weight:
    """A matrix [..., inputs, outputs] that is about `input_scales * quantized + mean`, both of them [..., inputs, 1].

    A layer multiplies its input by `input_scales` before it rounds it, and by `mean` without rounding it.
    """

    quantized: Quantized
    input_scales: np.ndarray | None = None
    mean: np.ndarray | None = None
    given: np.ndarray | None = None  # What it was made from, unless it was stored as codes.
    for_backward: Quantized | None = field(default=None, init=False)

    @classmethod
    def of(cls, given: np.ndarray, quantizer: Callable[[np.ndarray], Quantized]) -> "Weight":
        """Neither what all outputs share, nor an input that is always large, may use up the codes' precision."""
        rest = as_float(given)
        with np.errstate(all="ignore"):
            if (mean := _shared_part(rest)) is not None:
                rest = rest - mean
            if (input_scales := _input_scales(rest)) is not None:
                rest = rest / input_scales
        return cls(quantizer(rest), input_scales, mean, given.copy(order="K"))

    def values(self) -> np.ndarray:
        values = values_of(self.quantized)
        values = values if self.input_scales is None else values * self.input_scales
        return values if self.mean is None else values + self.mean

    def unrounded(self) -> np.ndarray:
        return self.values() if self.given is None else as_float(self.given)

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.unrounded().tobytes()).digest()


def _shared_part(weight: np.ndarray) -> np.ndarray | None:
    if (outputs := weight.shape[-1]) < MIN_OUTPUTS_TO_CENTRE:
        return None
    mean = weight.mean(axis=-1, keepdims=True, dtype=np.float64)
    is_large = outputs * np.square(mean).sum() > CENTRED_SHARE * np.square(weight).sum(dtype=np.float64)
    return mean.astype(weight.dtype) if is_large else None


def _input_scales(weight: np.ndarray) -> np.ndarray | None:
    """Powers of two that bring the weights of such inputs up to the size of the others."""
    sizes = largest(weight / largest(weight, -2), -1)
    is_small = (sizes > np.finfo(weight.dtype).tiny) & (sizes < BALANCED_BELOW)
    return np.ldexp(weight.dtype.type(1), exponents_to_fit(sizes, 1) * is_small) if is_small.any() else None


class WeightCache:
    """It compares every bit of a weight with its own copy, since torch does not record writes through `.data`.

    It keeps the matrices that were used last, up to `capacity` elements. Their transposes have as much room again.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._kept: dict[bool, dict[Any, Weight]] = {False: {}, True: {}}

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, (self._capacity,)  # A copy or a pickle starts empty.

    def get(self, given: np.ndarray, quantizer: Callable[[np.ndarray], Quantized]) -> Weight:
        kept, bits = self._kept[given.strides[-1] > given.strides[-2]], f"u{given.itemsize}"
        sample = given[tuple(slice(None, None, size // KEY_SAMPLES + 1) for size in given.shape)]
        key = (given.shape, given.dtype, sample.tobytes())
        found = kept.pop(key, None)
        if found is None or found.given is None or not np.array_equal(found.given.view(bits), given.view(bits)):
            found = Weight.of(given, quantizer)
            held = given.size
            for other, weight in reversed(list(kept.items())):
                if (held := held + weight.quantized.codes.size) > self._capacity:
                    kept.pop(other, None)
        kept[key] = found
        return found
