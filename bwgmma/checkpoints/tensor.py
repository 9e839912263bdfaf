"""Codes with scales in blocks of any shape."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from bwgmma import arguments
from bwgmma.api.packing import unpack
from bwgmma.api.quantized import NARROW_SCALES, Quantized, recipe_of
from bwgmma.model.formats import E2M1, E4M3, FLOAT_FORMATS, NARROW_FORMATS, SCALE_DTYPE, format_of
from bwgmma.model.linear import BLOCK

SHORTEST_BLOCK = min(NARROW_SCALES.values())


class UnknownFormatError(ValueError):
    """Nothing says what a tensor's bytes are."""


@dataclass(frozen=True)
class ScaledTensor:
    """It stands for `(codes - zero_points) * scales * scale * input_scales`."""

    codes: np.ndarray
    scales: np.ndarray  # With as many axes as the codes.
    blocks: tuple[int, ...]  # Along each axis, the codes that share a scale.
    scale: float = 1.0
    zero_points: np.ndarray | None = None
    input_scales: np.ndarray | None = None  # float32 [K]. A layer multiplies its input by them before rounding it.

    @property
    def quantized(self) -> Quantized | None:
        """The same codes and scales, without `input_scales`, if a recipe of ours can hold them."""
        if self.zero_points is not None or format_of(self.codes.dtype) not in NARROW_FORMATS:
            return None
        scales, shape = self.scales, self.codes.shape
        if block := NARROW_SCALES.get(scales.dtype):
            for axis in (-1, -2)[: len(shape)]:
                if self._has_blocks({axis: block}):
                    return Quantized(self.codes, scales, self.scale, recipe_of(self.codes, scales, axis), axis)
            scales = scales.astype(np.float32)  # Blocks of 128 may have E8M0 scales too.
        if scales.size == 1:
            return Quantized(self.codes, None, scales.item() * self.scale, "tensor", None)
        layouts = [(axis, {axis: block}) for axis in (-1, -2)[: len(shape)] for block in (shape[axis], BLOCK)]
        for axis, blocks in [*layouts, (None, {-2: BLOCK, -1: BLOCK})]:
            if self._has_blocks(blocks):
                return Quantized(self.codes, scales, self.scale, recipe_of(self.codes, scales, axis or -1), axis)
        return None

    def _has_blocks(self, wanted: Mapping[int, int]) -> bool:
        shape = self.codes.shape
        return all(
            min(self.blocks[axis], shape[axis]) == min(wanted.get(axis, 1), shape[axis])
            for axis in range(-len(shape), 0)
        )

    def dequantize(self) -> np.ndarray:
        """The float32 numbers that it stands for, with `input_scales` applied."""
        with np.errstate(all="ignore"):
            values = self.codes.astype(np.float32)
            if self.zero_points is not None:
                values -= self._spread(self.zero_points)
            values *= self._spread(self.scales)
            values *= np.float32(self.scale)
            if self.input_scales is not None:
                values *= self.input_scales
        return values

    def _spread(self, grid: np.ndarray) -> np.ndarray:
        for axis, (size, block) in enumerate(zip(self.codes.shape, self.blocks, strict=True)):
            if 1 < block < size:
                grid = grid.take(np.arange(size) // block, axis)
        return grid.astype(np.float32, copy=False)


def scaled_tensor(
    codes: np.ndarray,
    scales: np.ndarray,
    factor: np.ndarray | None = None,
    *,
    divisor: np.ndarray | None = None,
    zero_points: np.ndarray | None = None,
    input_scales: np.ndarray | None = None,
    block_sizes: Collection[int] = (),
) -> ScaledTensor:
    """It raises ValueError if the parts do not fit each other.

    Scales that are bytes are E8M0, as in MX. With a `factor` or a `divisor` they are E4M3, as in NVFP4.
    """
    is_nvfp4 = factor is not None or divisor is not None
    if has_bare_scales := _is_bytes(scales):
        scales = scales.view(E4M3.dtype if is_nvfp4 else SCALE_DTYPE)
    if _is_bytes(codes):
        codes = _fp4_codes(codes.view(np.uint8), scales, is_nvfp4)
    codes = arguments.numbers("the tensor", codes)[0]
    grid = _grid(scales if scales.dtype in NARROW_SCALES else _finite("a scale", scales), codes.shape)
    blocks = tuple(_block(size, count, block_sizes) for size, count in zip(codes.shape, grid.shape, strict=True))
    is_too_fine = grid.dtype in NARROW_SCALES and any(
        1 < block < min(size, SHORTEST_BLOCK) for block, size in zip(blocks, codes.shape, strict=True)
    )
    if not all(blocks) or is_too_fine:
        raise ValueError(f"scales {scales.shape} do not fit a tensor {codes.shape}")

    if (
        has_bare_scales
        and not is_nvfp4
        and any(b == SHORTEST_BLOCK < n for b, n in zip(blocks, codes.shape, strict=True))
    ):
        raise ValueError("its scales are bytes for blocks of 16, which may be E4M3 or E8M0")

    if zero_points is not None and not zero_points.astype(bool).any():
        zero_points = None
    if zero_points is not None:
        if zero_points.dtype.kind != "i" or zero_points.size != grid.size:
            raise ValueError("its zero points must be signed integers, one for each scale")
        zero_points = zero_points.reshape(grid.shape)
    if input_scales is not None:
        input_scales = _finite("a scale of the inputs", input_scales).reshape(-1)
        if input_scales.shape != codes.shape[-1:]:
            raise ValueError(f"{input_scales.size} scales of the inputs do not fit a tensor {codes.shape}")
    if not (below := _number(divisor)):
        raise ValueError("its global scale is zero")
    return ScaledTensor(codes, grid, blocks, _number(factor) / below, zero_points, input_scales)


def _is_bytes(values: np.ndarray) -> bool:
    return values.dtype in (np.uint8, np.dtype("V1"))


def _fp4_codes(data: np.ndarray, scales: np.ndarray, is_nvfp4: bool) -> np.ndarray:
    """Only FP4 comes two to a byte, or with NVFP4's scales."""
    if (block := NARROW_SCALES.get(scales.dtype)) and data.ndim and scales.ndim:
        is_one_block = scales.shape[-1] == 1  # Which single codes could fill too.
        may_be_pairs = not is_one_block or (is_nvfp4 and (data >> E2M1.bits).any())
        if may_be_pairs and scales.shape[-1] * block == 2 * data.shape[-1]:
            return unpack(data, E2M1.name)
        if is_nvfp4:
            return data.view(E2M1.dtype)
    raise UnknownFormatError("it holds codes and does not say of which format")


def _finite(what: str, values: np.ndarray) -> np.ndarray:
    if values.dtype != SCALE_DTYPE and format_of(values.dtype) not in FLOAT_FORMATS:
        raise ValueError(f"{what} is {values.dtype}, not a float")
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = values.astype(np.float32)
    if not np.isfinite(narrow).all():
        raise ValueError(f"{what} is NaN or Inf")
    return narrow


def _number(scale: np.ndarray | None) -> float:
    if scale is not None and scale.size != 1:
        raise ValueError(f"its second scale must be one number, not an array {scale.shape}")
    return 1.0 if scale is None else _finite("its second scale", scale).item()


def _grid(scales: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The scales, with an axis for each axis of the tensor."""
    if scales.size == 1:
        return scales.reshape((1,) * len(shape))
    if scales.ndim == 2 * len(shape) and set(scales.shape[1::2]) == {1}:  # ModelOpt keeps the blocks' own axes.
        return scales.reshape(scales.shape[::2])
    if scales.ndim < len(shape) and scales.shape == shape[: scales.ndim]:  # One for each row, or for each expert.
        return scales.reshape(scales.shape + (1,) * (len(shape) - scales.ndim))
    if scales.ndim != len(shape):
        raise ValueError(f"scales {scales.shape} do not fit a tensor {shape}")
    return scales


def _block(size: int, count: int, stated: Collection[int]) -> int:
    """The length of `count` blocks that cover `size` elements, or 0. At most one power of two fits."""
    if count in (1, size):
        return max(size, 1) if count == 1 else 1
    even = size // count if count and size % count == 0 else 0
    lengths = [*stated, *(1 << n for n in range(size.bit_length()))]
    return next((length for length in lengths if -(-size // length) == count), even)
