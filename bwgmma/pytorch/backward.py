"""A linear layer's two backward products in FP8, with gradients in E5M2, rounded stochastically."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch  # pyright: ignore[reportMissingImports]

from bwgmma.model.formats import E5M2
from bwgmma.model.linear import BLOCK
from bwgmma.products import gemm
from bwgmma.pytorch.tensors import to_numpy, to_torch
from bwgmma.recipes import quantize
from bwgmma.scaled_array import Quantized

STREAM_BITS = 44  # Each layer has this many bits of the generator's index to itself.


@dataclass
class Noise:
    """A layer's place in the seeded generator. No random word is used twice."""

    seed: int
    stream: int = 0
    drawn: int = 0

    def next(self, shape: tuple[int, ...]) -> dict[str, Any]:
        """`quantize`'s arguments for an array of this shape."""
        offset = (self.stream << STREAM_BITS) + self.drawn
        self.drawn = (self.drawn + math.prod(-(-each // BLOCK) * BLOCK for each in shape)) % 2**STREAM_BITS
        return {"rounding": "stochastic", "seed": self.seed, "offset": offset}


@dataclass(frozen=True)
class Backward:
    recipe: str | None
    noise: Noise
    options: dict[str, Any]  # For `gemm`.

    def product(self, gradient: np.ndarray, other: np.ndarray, *, is_weight: bool) -> Any:
        """Both are quantised along the axis that this product sums over, which the forward one did not."""
        recipe = "mxfp8" if self.recipe in ("mxfp4", "nvfp4") else self.recipe
        settings: dict[str, Any] = {"backend": self.options.get("backend", "model")}
        if recipe == "mxfp8":
            settings["scale_rounding"] = "up"  # Saturation would bias the gradient.
        a = _quantized(gradient, E5M2.name, recipe, **settings, **self.noise.next(gradient.shape))
        block = (BLOCK, 1) if recipe == "block128" and not is_weight else None
        b = _quantized(other, None, recipe, **settings, **({"axis": 0, "block": block} if recipe else {}))
        return to_torch(gemm(a, b, backend=settings["backend"], profile=self.options.get("profile", "exact")))


def _quantized(x: np.ndarray, to: str | None, recipe: str | None, **options: Any) -> Quantized:
    if recipe:
        return quantize(x, to, recipe=recipe, **options)
    codes, scale = quantize(x, to, **options)
    return Quantized(codes, None, scale, "tensor", None)


class _WithFp8Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, value: Any, how: Backward) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.how = how
        return value.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        count = math.prod(x.shape[:-1])
        upstream = gradients[0].reshape(count, weight.shape[1])
        rows = to_numpy(upstream)
        found: list[Any] = [None] * len(wanted)
        if wanted[0]:
            found[0] = ctx.how.product(rows, to_numpy(weight).T, is_weight=True).reshape(x.shape).to(x)
        if wanted[1]:
            found[1] = ctx.how.product(rows.T, to_numpy(x.reshape(count, x.shape[-1])), is_weight=False).T.to(weight)
        if wanted[2]:
            found[2] = upstream.sum(0, dtype=torch.promote_types(upstream.dtype, torch.float32))
        return tuple(found)


def with_fp8_gradients(x: Any, weight: Any, bias: Any, value: Any, how: Backward) -> Any:
    """`value`, which is `x @ weight + bias`."""
    return _WithFp8Gradients.apply(x, weight, bias, value, how)
