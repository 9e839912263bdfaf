"""Codes together with their scales."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from bwgmma.model.formats import E2M1, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, SCALE_BLOCK, SCALE_DTYPE
from bwgmma.model.linear import BLOCK
from bwgmma.model.profiles import Runs

FP8 = (E4M3, E5M2, E4M3FNUZ, E5M2FNUZ)
# The formats that each recipe's codes can have. The first is its default.
RECIPES = {"tensor": FP8, "rowwise": FP8, "block128": FP8, "mxfp8": (E4M3, E5M2), "mxfp4": (E2M1,), "nvfp4": (E2M1,)}
FP32_RECIPES = ("tensor", "rowwise", "block128")
NARROW_SCALES = {SCALE_DTYPE: SCALE_BLOCK, E4M3.dtype: Runs.run}  # The elements to a scale of each type.


class Quantized(tuple):
    """An array that is about `codes * scales * scale`. `gemm` takes it whole, as `a` or as `b`.

    It is the tuple `(codes, scale)` for the recipe `tensor`, whose `scales` is None; `(codes, scales, scale)` for
    `nvfp4`; and `(codes, scales)` for the others, whose `scale` is 1. `axis` is the one to sum over, counted from the
    end, or None where either will do.
    """

    codes: Any
    scales: Any
    scale: Any  # A float, or a Fraction for a power of two beyond its range.
    recipe: str | None  # None if it has no scales, or if they are laid out as in no recipe.
    axis: int | None

    # Only what is read from a file has these, and `gemm` applies none of them.
    blocks: tuple[int, ...] | None = None  # Along each axis, the codes that share a scale.
    zero_points: np.ndarray | None = None  # One for each scale. They are subtracted from the codes.
    input_scales: np.ndarray | None = None  # More factors, by which a layer multiplies its input before rounding it.

    def __new__(
        cls,
        codes: Any,
        scales: Any = None,
        scale: Any = 1.0,
        recipe: str | None = None,
        axis: int | None = None,
        **others: Any,
    ) -> Self:
        parts = (scale,) if recipe == "tensor" else (scales, scale) if recipe == "nvfp4" else (scales,)
        self = super().__new__(cls, (codes, *parts))
        vars(self).update(codes=codes, scales=scales, scale=scale, recipe=recipe, axis=axis, **others)
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.codes, self.scales, self.scale, self.recipe, self.axis

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)

    @property
    def T(self) -> Self:
        """With the last two axes exchanged, which makes a weight [N, K] a `b`."""
        arrays = {name: each.mT for name, each in vars(self).items() if getattr(each, "ndim", 0) > 1}
        if self.codes.ndim < 2:
            return self.replace(**arrays)
        blocks = self.blocks and (*self.blocks[:-2], self.blocks[-1], self.blocks[-2])
        return self.replace(**arrays, blocks=blocks, axis=self.axis and {-1: -2, -2: -1}.get(self.axis, self.axis))

    @np.errstate(all="ignore")
    def dequantize(self) -> Any:
        """The float32 numbers that it stands for."""
        values = self.codes.astype(np.float32)
        if self.zero_points is not None:
            values -= spread(self.zero_points, values.shape, self.blocks).astype(np.float32)
        if self.scales is not None:
            values *= spread(self.scales, values.shape, self.blocks).astype(np.float32, copy=False)
        values *= np.float32(self.scale)
        if self.input_scales is not None:
            values *= self.input_scales
        return values


def spread(scales: np.ndarray, shape: Sequence[int], blocks: Sequence[int] | None = None) -> np.ndarray:
    """Each block's scale for each of its elements, in a shape that broadcasts to `shape`.

    `blocks` are their lengths along each axis. By default they are those of the recipes with this type of scales.
    """
    for axis in range(-scales.ndim, 0):
        if scales.shape[axis] not in (1, shape[axis]):
            length = blocks[axis] if blocks else NARROW_SCALES.get(scales.dtype, BLOCK)
            scales = scales.take(np.arange(shape[axis]) // length, axis)
    return scales


def recipe_of(codes: np.ndarray, scales: np.ndarray | None, axis: int) -> str:
    """What the scales' type and shape say. Up to 128 along `axis`, blocks of one row are `rowwise`."""
    if scales is None:
        return "tensor"
    if scales.dtype in NARROW_SCALES:
        return "nvfp4" if scales.dtype == E4M3.dtype else "mxfp4" if codes.dtype == E2M1.dtype else "mxfp8"
    sizes = list(zip(scales.shape, codes.shape, strict=True))
    is_blocked = scales.shape[axis] > 1 or any(1 < ours < theirs for ours, theirs in sizes)
    return "block128" if is_blocked else "rowwise"
