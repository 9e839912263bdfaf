"""Straight-through gradients: the value is ours, and the gradient is that of the same formula without rounding."""

from typing import Any

import numpy as np
import torch  # pyright: ignore[reportMissingImports]

from bwgmma.model.rounding import widen
from bwgmma.pytorch.tensors import to_torch
from bwgmma.quantized import Operand
from bwgmma.scaled_array import Quantized
from bwgmma.visibility import Visibility


class _WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Any, formula: Any) -> Any:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, Any]:
        return None, gradients[0]


def with_gradient_of(formula: Any, value: Any) -> Any:
    return _WithGradientOf.apply(value, formula)


def wants_gradient(*values: object) -> bool:
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in values)


def widened(tensor: Any) -> Any:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def as_quantized(tensor: Any, operand: Operand | Quantized) -> Any:
    """The numbers that the product saw, with a gradient that goes on to `tensor` unchanged."""
    wide = widened(tensor)
    if isinstance(operand, Quantized):
        return with_gradient_of(wide, to_torch(operand.dequantize()).to(wide))
    with np.errstate(over="ignore"):
        return with_gradient_of(wide, to_torch(np.ldexp(widen(operand.codes), operand.exponent)).to(wide))


def attention_formula(q: Any, k: Any, v: Any, scale: float, view: Visibility, bias: Any) -> Any:
    k, v = (_for_each_query_head(each, view) for each in (k, v))
    visible, seen = (
        to_torch(np.asarray(each)).to(q.device)
        for each in (view.pairs(tuple(slice(0, size) for size in view.shape)), view.seen_keys[..., None])
    )
    scores = scale * q @ torch.where(seen, k, 0).mT + bias
    weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible
    return weights @ torch.where(seen, v, 0)


def _for_each_query_head(x: Any, view: Visibility) -> Any:
    is_grouped = x.ndim > 2 and 1 < x.shape[-3] < view.shape[-3]
    return x.repeat_interleave(view.shape[-3] // x.shape[-3], -3) if is_grouped else x
