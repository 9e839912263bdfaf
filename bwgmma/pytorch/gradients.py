"""Straight-through gradients: the value is ours, and the gradient is that of the same formula without rounding."""

from typing import Any

import numpy as np
import torch  # pyright: ignore[reportMissingImports]


class _WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Any, formula: Any) -> Any:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, Any]:
        return None, gradients[0]


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Any, what: str, *sources: Any) -> Any:
        ctx.what = what
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise no_gradient(ctx.what)


def no_gradient(what: str) -> RuntimeError:
    return RuntimeError(
        f"no gradient flows through {what}. Detach its inputs if none is wanted; "
        "for a straight-through one, give gemm the whole result of quantize with a recipe"
    )


def with_gradient_of(formula: Any, value: Any) -> Any:
    return _WithGradientOf.apply(value, formula)


def without_gradient(value: Any, what: str, *sources: Any) -> Any:
    """`value`, which depends on `sources`. A backward pass that needs their gradients from it is an error."""
    return _WithoutGradient.apply(value, what, *sources) if wants_gradient(*sources) else value


def wants_gradient(*values: Any) -> bool:
    """Forward-mode gradients count too: torch then refuses our functions, where it would otherwise drop them."""
    return any(
        (each.requires_grad and torch.is_grad_enabled())
        or (not each.is_nested and torch.autograd.forward_ad.unpack_dual(each).tangent is not None)
        for each in values
        if isinstance(each, torch.Tensor)
    )


def widened(tensor: Any) -> Any:
    if tensor.element_size() == 1:  # Its gradient would be FP8 too, and mostly zeros.
        return without_gradient(tensor.detach().float(), "a tensor of FP8 codes", tensor)
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def as_rounded(tensor: Any, values: np.ndarray) -> Any:
    """The numbers that a product saw, with a gradient that goes on to `tensor` unchanged."""
    wide = widened(tensor)
    return with_gradient_of(wide, torch.from_numpy(values).to(wide))
