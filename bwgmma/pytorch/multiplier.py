"""The product of a layer's input and its weight, on bwgmma."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch  # pyright: ignore[reportMissingImports]

from bwgmma import arguments
from bwgmma.api.gemm import RESULT_FORMATS
from bwgmma.api.quantize import quantize
from bwgmma.api.quantized import Quantized
from bwgmma.model.formats import FP16, FP32
from bwgmma.model.threefry_constants import SEED_BITS
from bwgmma.pytorch import macs
from bwgmma.pytorch.backward import Fp8Backward, Noise, Operands, with_product_gradients
from bwgmma.pytorch.gradients import wants_gradient, widened
from bwgmma.pytorch.operands import Weight, WeightCache, as_float, quantize_along, scaled_gemm
from bwgmma.pytorch.tensors import to_numpy, to_torch


@dataclass(frozen=True)
class Precision:
    """`replace_linear`'s arguments. Making one refuses what the first product would."""

    recipe: str | None
    scale_rounding: str | None
    fp8_backward: bool
    seed: int
    options: dict[str, Any]  # For `gemm`.

    def __post_init__(self) -> None:
        if own := self.options.keys() & {"c", "scale", "a_scales", "b_scales", "bias", "activation"}:
            raise TypeError(f"a layer chooses its own {min(own)}")
        if self.options.get("to") is not None:
            arguments.named_format("to", self.options["to"], RESULT_FORMATS)
        if self.recipe is not None and self.sums_in_fp16:
            raise ValueError("a recipe's codes fill their format, so their sums would overflow accumulate='fp16'")
        arguments.integer("seed", self.seed, 0, 2**SEED_BITS - 1)
        nothing = np.zeros((0, 0), np.float32)
        quantize(nothing, recipe=self.recipe, scale_rounding=self.scale_rounding)
        scaled_gemm(self.of_input(nothing), self.of_weight(nothing), **self.options)
        if arguments.truth("fp8_backward", self.fp8_backward):
            Fp8Backward(self.recipe, Noise(self.seed), self.options).of_weight(nothing, nothing, b"")

    @property
    def sums_in_fp16(self) -> bool:
        return self.options.get("accumulate") == FP16.name

    def of_input(self, x: np.ndarray) -> Quantized:
        return self._quantized(x, -1, backend=self.options.get("backend", "model") if self.recipe else "model")

    def of_weight(self, weight: np.ndarray) -> Quantized:
        return self._quantized(weight, -2)

    def _quantized(self, x: np.ndarray, axis: int, **options: Any) -> Quantized:
        if self.recipe is None:
            return quantize_along(x, axis, None, for_fp16=self.sums_in_fp16, **options)
        return quantize_along(x, axis, self.recipe, scale_rounding=self.scale_rounding, **options)


class Multiplier:
    """Computes the products with one module's weights, which have `size` elements in all."""

    def __init__(self, name: str, precision: Precision, stream: int, size: int) -> None:
        self.name = name
        self.precision = precision
        self.noise = Noise(precision.seed, stream)
        self._cache = WeightCache(size)

    def __call__(self, x: Any, weight: Any, bias: Any = None) -> Any:
        """`x @ weight + bias`, for x [..., K] and a weight [K, N], or for x [groups, M, K] and [groups, K, N].

        The weight is a tensor, or a `Weight` that does not learn. The bias is [N].
        """
        if x.is_nested:
            parts = [self(part, weight, bias) for part in x.unbind()]
            return torch.nested.as_nested_tensor(parts, layout=x.layout)
        tensor = None if isinstance(weight, Weight) else weight
        if tensor is not None:
            weight = self._cache.get(to_numpy(tensor), self.precision.of_weight)
        *groups, inputs, outputs = weight.quantized.codes.shape
        if not x.is_floating_point() or x.element_size() == 1:
            raise TypeError(f"{self.name} takes floats of at least 16 bits, not {x.dtype}")
        if x.shape[-1:] != (inputs,):
            raise ValueError(f"{self.name} takes rows of {inputs} inputs, but its input is {tuple(x.shape)}")

        rows = x if groups else x.reshape(math.prod(x.shape[:-1]), inputs)
        y, seen = self._product(as_float(to_numpy(rows)), weight, None if bias is None else to_numpy(widened(bias)))
        is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
        result = to_torch(y).to(x.device, torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype)
        if wants_gradient(x, tensor, bias):
            how = self.precision
            in_fp8 = Fp8Backward(how.recipe, self.noise, how.options) if how.fp8_backward else None
            result = with_product_gradients(rows, tensor, bias, result, Operands(seen, weight, in_fp8))
        return result.reshape(*x.shape[:-1], outputs)

    def _product(self, x: np.ndarray, weight: Weight, bias: np.ndarray | None) -> tuple[np.ndarray, Quantized]:
        """The result, and the input as it was quantised."""
        options = self.precision.options | {"to": FP32.name}
        with np.errstate(all="ignore"):
            a = self.precision.of_input(x if weight.input_scales is None else x * weight.input_scales.mT)
            y = scaled_gemm(a, weight.quantized, bias, **options)
            if weight.mean is not None:
                # A BLAS would sum a row in an order that depends on the other rows.
                y += np.multiply(x, weight.mean.mT, dtype=np.float64, order="C").sum(axis=-1, keepdims=True)
                macs.record(outside=x.size)
            if (to := self.precision.options.get("to")) is not None:
                y = y.astype(arguments.named_format("to", to, RESULT_FORMATS).dtype)
        return y, a
