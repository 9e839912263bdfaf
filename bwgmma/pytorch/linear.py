"""A linear layer whose product is bwgmma's."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch  # pyright: ignore[reportMissingImports]

from bwgmma import arguments
from bwgmma.model.formats import E4M3, FP16, FP32, FP64
from bwgmma.model.rounding import widen
from bwgmma.model.threefry_constants import SEED_BITS
from bwgmma.products import RESULT_FORMATS, gemm
from bwgmma.pytorch.backward import Backward, Noise, with_fp8_gradients
from bwgmma.pytorch.gradients import as_quantized, wants_gradient, with_gradient_of
from bwgmma.pytorch.stored import stored_weight
from bwgmma.pytorch.tensors import to_numpy, to_torch, untraced
from bwgmma.quantized import Operand, scale_options, with_room_for_fp16
from bwgmma.recipes import quantize
from bwgmma.scaled_array import Quantized

CLOCK = itertools.count(1)  # Orders calls of layers and reads of their weights.


@dataclass(frozen=True)
class Precision:
    """How a layer quantises. Without a recipe, each operand is E4M3 with one power-of-two scale."""

    recipe: str | None = None
    scale_rounding: str | None = None
    fp8_backward: bool = False
    seed: int = 0

    def check(self, options: dict[str, Any]) -> None:
        """Refuses now what the first call with these options for `gemm` would."""
        if own := options.keys() & {"scale", "a_scales", "b_scales", "bias", "activation"}:
            raise TypeError(f"a layer chooses its own {min(own)}")
        if options.get("to") is not None:
            arguments.named_format("to", options["to"], RESULT_FORMATS)
        if self.recipe is not None and options.get("accumulate") == FP16.name:
            raise ValueError("a recipe's codes fill their format, so their sums would overflow accumulate='fp16'")
        arguments.integer("seed", self.seed, 0, 2**SEED_BITS - 1)
        nothing = np.zeros((0, 0), np.float32)
        a = quantize(nothing, recipe=self.recipe, scale_rounding=self.scale_rounding)
        gemm(*((a, a.T) if isinstance(a, Quantized) else (a[0], a[0])), None, **options)
        if arguments.truth("fp8_backward", self.fp8_backward):
            Backward(self.recipe, Noise(self.seed), options).product(nothing, nothing, is_weight=True)


class Linear(torch.nn.Module):
    """In each call the weight and the input are quantised, in `recipe` or else to E4M3 with a power-of-two scale.

    The constructor takes the weight as [in, out]. The attribute `weight` is [out, in], as in `torch.nn.Linear`.
    The other arguments are `replace_linear`'s. `options` go to `gemm`, such as `backend` and `profile`.
    """

    stores_inputs_first = False  # As transformers' Conv1D does.
    last_called = last_read = 0
    name_in_model = ""
    precision = Precision()
    stored_types: dict[str, Any] | None = None  # Of a weight that is codes already, and of its scales.

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        *,
        recipe: str | None = None,
        scale_rounding: str | None = None,
        fp8_backward: bool = False,
        seed: int = 0,
        **options: Any,
    ) -> None:
        torch.nn.Module.__init__(self)
        self.precision, self.noise = Precision(recipe, scale_rounding, fp8_backward, seed), Noise(seed)
        self.precision.check(options)
        self.in_features, self.out_features = weight.shape
        self.weight = torch.nn.Parameter(weight.detach().T.clone(), weight.requires_grad)
        self.bias = None if bias is None else torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)
        self.options = options

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "parametrizations"):
            self.__dict__["last_read"] = next(CLOCK)
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), f"bwgmma={self.precision.recipe or E4M3.name}")))

    @untraced
    def forward(self, input: Any) -> Any:
        self.last_called = next(CLOCK)
        weight, bias = self.weight if self.stores_inputs_first else self.weight.T, getattr(self, "bias", None)
        if not input.is_nested:
            return self._product(input, weight, bias)
        # TransformerEncoder packs sequences of different lengths this way.
        parts = input.unbind()
        rows = self._product(torch.cat([part.reshape(-1, part.shape[-1]) for part in parts]), weight, bias)
        results = zip(rows.split([math.prod(part.shape[:-1]) for part in parts]), parts, strict=True)
        return torch.nested.as_nested_tensor(
            [each.reshape(*part.shape[:-1], rows.shape[-1]) for each, part in results], layout=input.layout
        )

    def _product(self, x: Any, weight: Any, bias: Any) -> Any:
        y, a, b = (self._in_recipe if self.precision.recipe else self._with_powers_of_two)(x, weight, bias)
        is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
        result = to_torch(y).to(x.device, torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype)
        if not wants_gradient(x, None if self.stored_types else weight, bias):
            return result
        if isinstance(b, Quantized) and self.stored_types:  # Codes do not learn.
            weight = to_torch(b.dequantize()).to(x.device)
        if self.precision.fp8_backward:
            return with_fp8_gradients(
                x, weight, bias, result, Backward(self.precision.recipe, self.noise, self.options)
            )
        inputs = as_quantized(x, a)
        formula = inputs @ as_quantized(weight, b).to(inputs.dtype)
        return with_gradient_of(formula if bias is None else formula + bias, result)

    def _in_recipe(self, x: Any, weight: Any, bias: Any) -> tuple[np.ndarray, Quantized, Quantized]:
        recipe, rule = self.precision.recipe, self.precision.scale_rounding
        assert recipe is not None
        if self.stored_types:
            b = stored_weight(self, self.stored_types)
            b = b if self.stores_inputs_first else b.T
        else:
            b = quantize(to_numpy(weight), recipe=recipe, axis=0, scale_rounding=rule)
        a = quantize(to_numpy(x), recipe=recipe, scale_rounding=rule, backend=self.options.get("backend", "model"))
        return gemm(a, b, bias=None if bias is None else to_numpy(bias.float()), **self.options), a, b

    def _with_powers_of_two(self, x: Any, weight: Any, bias: Any) -> tuple[np.ndarray, Operand, Operand]:
        a, b = Operand.quantized(to_numpy(x)), Operand.quantized(to_numpy(weight))
        options: dict[str, Any] = dict(self.options)
        if options.get("accumulate") == FP16.name:
            a, b = with_room_for_fp16(a, b)
            options.setdefault("to", FP32.name)
        exponent = a.exponent + b.exponent
        if a.given.dtype == FP64.dtype and abs(exponent) > FP32.bias // 2:  # FP32 may not hold what float64 does.
            options["rescue"] = True
            with np.errstate(over="ignore"):
                y = np.ldexp(widen(gemm(a.codes, b.codes, **options)), exponent)
            y = y if bias is None else y + widen(to_numpy(bias))
        else:
            y = gemm(
                a.codes, b.codes, None if bias is None else to_numpy(bias.float()), **scale_options(a, b) | options
            )
        return y, a, b
