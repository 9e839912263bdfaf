"""Which codes each stored scale belongs to, and the recipe in which they are, if any."""

from collections.abc import Collection

import numpy as np

from bwgmma import arguments
from bwgmma.api.packing import unpack
from bwgmma.api.quantized import NARROW_SCALES, Quantized, recipe_of
from bwgmma.model.formats import E2M1, E4M3, FLOAT_FORMATS, NARROW_FORMATS, SCALE_DTYPE, format_of
from bwgmma.model.linear import BLOCK

SHORTEST_BLOCK = min(NARROW_SCALES.values())


class UnknownFormatError(ValueError):
    """Nothing says what a tensor's bytes are."""


def with_scales(
    codes: np.ndarray,
    scales: np.ndarray,
    factor: np.ndarray | None = None,
    *,
    divisor: np.ndarray | None = None,
    zero_points: np.ndarray | None = None,
    input_scales: np.ndarray | None = None,
    block_sizes: Collection[int] = (),
) -> Quantized:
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
    lengths = {block for block, size in zip(blocks, codes.shape, strict=True) if 1 < block < size}
    if not all(blocks) or (grid.dtype in NARROW_SCALES and any(length < SHORTEST_BLOCK for length in lengths)):
        raise ValueError(f"scales {scales.shape} do not fit a tensor {codes.shape}")
    if has_bare_scales and not is_nvfp4 and SHORTEST_BLOCK in lengths:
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
        input_scales = input_scales.reshape((1,) * (codes.ndim - 1) + (-1,))
    if not (below := _number(divisor)):
        raise ValueError("its global scale is zero")
    found = Quantized(
        codes, grid, _number(factor) / below, blocks=blocks, zero_points=zero_points, input_scales=input_scales
    )
    return _in_a_recipe(found, blocks) if zero_points is None and format_of(codes.dtype) in NARROW_FORMATS else found


def _in_a_recipe(found: Quantized, blocks: tuple[int, ...]) -> Quantized:
    """With its recipe and its axis, if one has such blocks."""
    codes, scales, shape = found.codes, found.scales, found.codes.shape

    def has_blocks(wanted: dict[int, int]) -> bool:
        return all(min(blocks[n], shape[n]) == min(wanted.get(n, 1), shape[n]) for n in range(-len(shape), 0))

    axes = (-1, -2)[: len(shape)]
    if length := NARROW_SCALES.get(scales.dtype):
        for axis in axes:
            if has_blocks({axis: length}):
                return found.replace(recipe=recipe_of(codes, scales, axis), axis=axis)
        scales = scales.astype(np.float32)  # Blocks of 128 may have E8M0 scales too.
    if scales.size == 1:
        return found.replace(scales=None, scale=scales.item() * found.scale, recipe="tensor")
    layouts = [(axis, {axis: length}) for axis in axes for length in (shape[axis], BLOCK)]
    for axis, wanted in [*layouts, (None, {-2: BLOCK, -1: BLOCK})]:
        if has_blocks(wanted):
            return found.replace(scales=scales, recipe=recipe_of(codes, scales, axis or -1), axis=axis)
    return found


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
