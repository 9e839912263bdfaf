"""Codes together with their scales."""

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
    recipe: str
    axis: int | None

    def __new__(cls, codes: Any, scales: Any, scale: Any, recipe: str, axis: int | None) -> Self:
        parts = {"tensor": (scale,), "nvfp4": (scales, scale)}.get(recipe, (scales,))
        self = super().__new__(cls, (codes, *parts))
        self.codes, self.scales, self.scale, self.recipe, self.axis = codes, scales, scale, recipe, axis
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.codes, self.scales, self.scale, self.recipe, self.axis

    @property
    def T(self) -> Self:
        """With the last two axes exchanged, which makes a weight [N, K] a `b`."""
        if self.codes.ndim < 2:
            return self
        axis = {-1: -2, -2: -1}.get(self.axis, self.axis) if self.axis else None
        return type(self)(self.codes.mT, None if self.scales is None else self.scales.mT, self.scale, self.recipe, axis)

    def dequantize(self) -> Any:
        """The float32 numbers that it stands for."""
        with np.errstate(all="ignore"):
            values = self.codes.astype(np.float32)
            if self.scales is not None:
                values *= spread(self.scales, values.shape).astype(np.float32, copy=False)
            values *= np.float32(self.scale)
        return values


def spread(scales: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Each block's scale for each of its elements, in a shape that broadcasts to `shape`."""
    for axis in range(-scales.ndim, 0):
        if scales.shape[axis] not in (1, shape[axis]):
            scales = scales.take(np.arange(shape[axis]) // NARROW_SCALES.get(scales.dtype, BLOCK), axis)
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
