"""A linear layer whose product is bwgmma's."""

import itertools
import math
from typing import Any

import numpy as np
import torch  # pyright: ignore[reportMissingImports]

from bwgmma.model.formats import E4M3, FP16, FP32, FP64
from bwgmma.model.rounding import widen
from bwgmma.products import gemm
from bwgmma.pytorch.gradients import as_quantized, wants_gradient, with_gradient_of
from bwgmma.pytorch.tensors import to_numpy, to_torch, untraced
from bwgmma.quantized import Operand, scale_options, with_room_for_fp16

CLOCK = itertools.count(1)  # Orders calls of layers and reads of their weights.


class Linear(torch.nn.Module):
    """In each call the weight and the input are quantised to E4M3, each with one scale.

    The constructor takes the weight as [in, out]. The attribute `weight` is [out, in], as in `torch.nn.Linear`.
    `options` go to `gemm`, such as `backend` and `profile`.
    """

    stores_inputs_first = False  # As transformers' Conv1D does.
    last_called = last_read = 0
    name_in_model = ""

    def __init__(self, weight: Any, bias: Any = None, **options: Any) -> None:
        torch.nn.Module.__init__(self)
        check_options(options)
        self.in_features, self.out_features = weight.shape
        self.weight = torch.nn.Parameter(weight.detach().T.clone(), weight.requires_grad)
        self.bias = None if bias is None else torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)
        self.options = options

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "parametrizations"):
            self.__dict__["last_read"] = next(CLOCK)
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), "bwgmma=e4m3")))

    @untraced
    def forward(self, input: Any) -> Any:
        self.last_called = next(CLOCK)
        weight, bias = self.weight if self.stores_inputs_first else self.weight.T, self.bias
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
        is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
        result = to_torch(y).to(x.device, torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype)
        if not wants_gradient(x, weight, bias):
            return result
        inputs = as_quantized(x, a)
        formula = inputs @ as_quantized(weight, b).to(inputs.dtype)
        return with_gradient_of(formula if bias is None else formula + bias, result)


def check_options(options: dict[str, Any]) -> None:
    """Refuses now what the first call would."""
    if "scale" in options:
        raise TypeError("a layer chooses its own scale")
    nothing = np.zeros((0, 0), E4M3.dtype)
    gemm(nothing, nothing, None, **options)
