"""The gradients of a layer's product: straight-through in torch, or in FP8 on bwgmma."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch  # pyright: ignore[reportMissingImports]

from bwgmma.api.quantized import Quantized
from bwgmma.model.formats import E5M2
from bwgmma.model.linear import BLOCK
from bwgmma.model.threefry_constants import SEED_BITS
from bwgmma.pytorch.gradients import as_rounded, widened, with_gradient_of
from bwgmma.pytorch.operands import Weight, as_float, quantize_along, scaled_gemm, values_of
from bwgmma.pytorch.tensors import to_numpy, to_torch

STREAM_BITS = 44  # Each layer has this many bits of the generator's index to itself.


@dataclass
class Noise:
    """A layer's place in the seeded generator. No random word is used twice."""

    seed: int
    stream: int = 0
    drawn: int = 0

    def next(self, shape: tuple[int, ...], state: bytes) -> dict[str, Any]:
        """`quantize`'s arguments for an array of this shape.

        Not every checkpoint keeps `drawn`. So the `state` of the training, which all of them keep, enters the seed.
        """
        offset = (self.stream << STREAM_BITS) + self.drawn
        self.drawn = (
            self.drawn + math.prod(shape[:-2]) * math.prod(map(_in_whole_blocks, shape[-2:]))
        ) % 2**STREAM_BITS
        seed = self.seed ^ int.from_bytes(hashlib.sha256(state).digest()[: SEED_BITS // 8], "little")
        return {"rounding": "stochastic", "seed": seed, "offset": offset}


def _in_whole_blocks(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


class Fp8Backward:
    """The gradient is E5M2, rounded stochastically. Each product quantises along the axis that it sums over."""

    def __init__(self, recipe: str | None, noise: Noise, options: dict[str, Any]) -> None:
        self._recipe = "mxfp8" if recipe in ("mxfp4", "nvfp4") else recipe
        self._noise = noise
        self._backend = options.get("backend", "model")
        self._profile = options.get("profile", "exact")

    def of_input(self, gradient: np.ndarray, weight: Weight, state: bytes) -> np.ndarray:
        if weight.for_backward is None:
            weight.for_backward = quantize_along(weight.unrounded().mT, -2, self._recipe, backend=self._backend)
        return self._product(gradient, weight.for_backward, state)

    def of_weight(self, gradient: np.ndarray, x: np.ndarray, state: bytes) -> np.ndarray:
        blocks: dict[str, Any] = {"block": (BLOCK, 1)} if self._recipe == "block128" else {}
        return self._product(
            gradient.mT, quantize_along(x, -2, self._recipe, backend=self._backend, **blocks), state
        ).mT

    def _product(self, gradient: np.ndarray, b: Quantized, state: bytes) -> np.ndarray:
        rounding = self._noise.next(gradient.shape, state)
        a = quantize_along(gradient, -1, self._recipe, E5M2, backend=self._backend, **rounding)
        return scaled_gemm(a, b, backend=self._backend, profile=self._profile)


@dataclass(frozen=True)
class Operands:
    """What the forward product saw, and who computes the backward ones if torch does not."""

    x: Quantized
    weight: Weight
    in_fp8: Fp8Backward | None

    def straight_through(self, x: Any, weight: Any, upstream: Any, wanted: tuple[bool, ...]) -> list[Any]:
        """Made of torch's operations, so that they have gradients in their turn."""
        found: list[Any] = [None, None]
        if wanted[0]:
            values = self.weight.values()
            seen = to_torch(values) if weight is None else as_rounded(weight, values)
            found[0] = upstream @ seen.to(upstream).mT
        if wanted[1]:
            # An input that was scaled down for its small weights may have lost its bits, which those weights need.
            seen = as_rounded(x, values_of(self.x)) if self.weight.input_scales is None else x
            found[1] = seen.to(upstream).mT @ upstream
        return found

    def stochastic(self, how: Fp8Backward, x: Any, upstream: Any, wanted: tuple[bool, ...]) -> list[Any]:
        gradient = to_numpy(upstream)
        state = self.weight.digest if wanted[1] else gradient.tobytes()  # A frozen weight is the same in every step.
        found = (
            how.of_input(gradient, self.weight, state) if wanted[0] else None,
            how.of_weight(gradient, as_float(to_numpy(x)), state) if wanted[1] else None,
        )
        return [None if each is None else to_torch(each).to(upstream) for each in found]


class _WithProductGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, value: Any, operands: Operands) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.operands = operands
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        operands: Operands = ctx.operands
        upstream = widened(gradients[0])
        if operands.in_fp8 is None:
            found = operands.straight_through(x, weight, upstream, wanted)
        else:
            found = operands.stochastic(operands.in_fp8, x, upstream, wanted)
            if torch.is_grad_enabled():  # A gradient of these gradients is wanted.
                pairs = zip(operands.straight_through(x, weight, upstream, wanted), found, strict=True)
                found = [None if value is None else with_gradient_of(formula, value) for formula, value in pairs]
        return *found, upstream.sum(0) if wanted[2] else None, None, None


def with_product_gradients(x: Any, weight: Any, bias: Any, value: Any, operands: Operands) -> Any:
    """`value`, which is `x @ weight + bias` for matrices."""
    return _WithProductGradients.apply(x, weight, bias, value, operands)
