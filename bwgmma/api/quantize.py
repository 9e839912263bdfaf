"""`quantize`: an array as codes with scales, in one of the recipes that checkpoints and GPUs use."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.api import convert as conversion
from bwgmma.api.balance import balanced
from bwgmma.api.quantized import RECIPES, Quantized
from bwgmma.backends import Backend, backend_of
from bwgmma.graph.graph import Graph
from bwgmma.graph.jobs import Convert
from bwgmma.model.config import TILE_K
from bwgmma.model.convert import Conversion
from bwgmma.model.formats import BF16, E2M1, E4M3, FP32, FP64, Format
from bwgmma.model.linear import BLOCK, Linear
from bwgmma.model.matrices import pad
from bwgmma.model.profiles import Runs
from bwgmma.model.quantization import Quantization
from bwgmma.model.rounding import widen
from bwgmma.model.vector import SMALLEST
from bwgmma.progress import PIECE, pieces_of, slices

LONGEST_ROW = 1 << 16  # A longer one is cut up like a whole tensor.
NV_BLOCKS_AT_ONCE = 1 << 12
SHARED_WIDTH = 256  # Of the rows into which elements that share one scale are cut.
SQUARE = (BLOCK, BLOCK)
BLOCK_AXES = {(1, BLOCK): -1, (BLOCK, 1): -2, SQUARE: None}
# Rounding a scale up costs FP8 only its smallest binade, but FP4 a good part of its few numbers.
MX_SCALE_ROUNDING = {"mxfp8": "up", "mxfp4": "floor"}
_NV_SCALES = np.arange(256, dtype=np.uint8).view(E4M3.dtype).astype(np.float32)
NV_RECIPROCALS = np.divide(1, _NV_SCALES, out=np.zeros_like(_NV_SCALES), where=_NV_SCALES > 0)


def quantize(
    x: ArrayLike,
    to: str | None = None,
    *,
    recipe: str | None = None,
    axis: int | None = None,
    block: Sequence[int] | None = None,
    scale_rounding: str | None = None,
    rounding: str = "nearest_even",
    random: ArrayLike | None = None,
    seed: int | None = None,
    offset: int = 0,
    backend: str | Backend = "model",
) -> Any:
    """`(codes, scale)`, where `x` is about `codes * scale`; or with a `recipe`, a `Quantized` for `gemm`.

    Without a recipe, the scale is the smallest power of two that brings every finite value within the format's
    range, or 1 if they are all zero. `to` is e4m3 by default, and e2m1 for the FP4 recipes.

    - `recipe` is tensor, rowwise, block128, mxfp8, mxfp4 or nvfp4.
    - `axis` is the one that the product sums over: the last for an `a`, which is the default, and -2 for a `b`.
    - `block` is block128's shape: (1, 128), (128, 1) or (128, 128). By default a `b` has the last.
    - `scale_rounding` is `quantize_mx`'s. By default mxfp8 rounds its scales `up`, so that no value is clipped, and
      mxfp4 takes OCP's `floor`.
    - The other arguments are `convert`'s. A recipe takes no `random`, and its `offset` is a multiple of 32.
    """
    if recipe is not None:
        arguments.one_of("recipe", recipe, RECIPES)
    if block is not None and recipe != "block128":
        raise ValueError("block needs the recipe block128")
    if scale_rounding is not None and recipe not in MX_SCALE_ROUNDING:
        raise ValueError("scale_rounding needs the recipe mxfp8 or mxfp4")
    settings = {"rounding": rounding, "seed": seed, "offset": offset, "backend": backend}
    if recipe is None:
        if axis is not None:
            raise ValueError("axis needs a recipe")
        return conversion.quantize(x, E4M3.name if to is None else to, random=random, **settings)

    backend, (values, _) = backend_of(backend), arguments.floats("x", x)
    fmt = RECIPES[recipe][0] if to is None else arguments.named_format(f"to, under {recipe},", to, RECIPES[recipe])
    if random is not None:
        raise ValueError("a recipe takes a seed, not random")
    how = conversion.checked_conversion(fmt, rounding, "finite", None, seed, offset, 4 * TILE_K * values.size)
    if how.offset % TILE_K:
        raise ValueError(f"a recipe's offset must be a multiple of {TILE_K}, not {offset}")
    if recipe == "tensor" and axis is None:
        along, is_square = -1, False
    else:
        along, is_square = _layout(recipe, values.ndim, axis, block)
    if values.dtype == FP64.dtype and (size := _largest(values)) and not SMALLEST <= size <= FP32.largest:
        raise ValueError(
            f"the largest magnitude in x, {size:g}, is beyond the range of float32, in which recipes find their scales"
        )
    if recipe in MX_SCALE_ROUNDING:
        rule = MX_SCALE_ROUNDING[recipe] if scale_rounding is None else scale_rounding
        codes, scales = conversion.quantize_mx(values, fmt.name, axis=along, scale_rounding=rule, **settings)
        return Quantized(codes, scales, 1.0, recipe, along)

    if recipe == "tensor":
        codes, scale = _with_one_scale(backend, values.reshape(-1), how)
        return Quantized(codes.reshape(values.shape), None, scale, recipe, None)
    rows, scale = np.moveaxis(values, along, -1), 1.0
    length = BLOCK if recipe == "block128" else Runs.run if recipe == "nvfp4" else max(rows.shape[-1], 1)
    blocks = _Blocks(rows.shape, BLOCK if is_square else 1, length)
    if recipe == "nvfp4":
        codes, scales, scale = _nvfp4(backend, blocks.cut(rows), how)
    else:
        codes, scales = _with_a_scale_each(backend, blocks.cut(rows), how)
    scales = blocks.in_place(scales) if rows.size or recipe != "rowwise" else np.ones((*rows.shape[:-1], 1), np.float32)
    codes, scales = (np.moveaxis(each, -1, along) for each in (blocks.joined(codes), scales))
    return Quantized(codes, scales, scale, recipe, None if is_square else along)


def _layout(recipe: str, ndim: int, axis: int | None, block: Sequence[int] | None) -> tuple[int, bool]:
    """The axis to sum over, counted from the end, and whether the blocks are square."""
    along = conversion.checked_axis(-1 if axis is None else axis, ndim) % ndim - ndim
    if block is None:
        return along, recipe == "block128" and along == -2
    shape: Any = tuple(block) if isinstance(block, tuple | list) else None
    if shape not in list(BLOCK_AXES):
        raise ValueError(f"block must be one of {', '.join(map(str, BLOCK_AXES))}, not {block!r}")
    implied = BLOCK_AXES[shape] or max(along, -2)
    if (axis is not None and along != implied) or ndim < 1 + (shape[0] > 1):
        raise ValueError(f"blocks {shape} lie in the last two axes, and do not fit the axis {along} of {ndim}")
    return implied, shape == SQUARE


class _Blocks:
    """Cuts the last two axes into blocks, and makes each block a row."""

    def __init__(self, shape: tuple[int, ...], height: int, width: int) -> None:
        self._shape, self._sides = shape, (1, *shape)[-2:]
        self._height, self._width = (
            max(min(each, side), 1) for each, side in zip((height, width), self._sides, strict=True)
        )
        self._down, self._across = -(-self._sides[0] // self._height), -(-self._sides[1] // self._width)
        self._batch = math.prod(shape[:-2])

    def cut(self, values: np.ndarray) -> np.ndarray:
        whole = pad(np.atleast_2d(values).view(f"u{values.itemsize}"), self._height, self._width).view(values.dtype)
        blocks = whole.reshape(self._batch * self._down, self._height, self._across, self._width).swapaxes(1, 2)
        return blocks.reshape(-1, self._height * self._width)

    def joined(self, rows: np.ndarray) -> np.ndarray:
        blocks = rows.reshape(self._batch * self._down, self._across, self._height, self._width).swapaxes(1, 2)
        whole = blocks.reshape(self._batch, self._down * self._height, self._across * self._width)
        return whole[:, : self._sides[0], : self._sides[1]].reshape(self._shape)

    def in_place(self, scales: np.ndarray) -> np.ndarray:
        return scales.reshape((*self._shape[:-2], self._down, self._across)[-len(self._shape) :])


def _for_the_tile(values: np.ndarray) -> np.ndarray:
    """The vector unit loads FP32 and BF16."""
    return values if values.dtype == BF16.dtype else arguments.as_float32(*arguments.floats("x", values))


def _largest(values: np.ndarray) -> float:
    """Of the finite magnitudes."""
    sizes = (np.abs(widen(piece)) for piece in pieces_of(values, PIECE))
    return max((float(each.max(where=np.isfinite(each), initial=0)) for each in sizes), default=0.0)


def _with_a_scale_each(backend: Backend, rows: np.ndarray, how: Conversion) -> tuple[np.ndarray, np.ndarray]:
    stride = -(-rows.shape[1] // TILE_K) * TILE_K
    if len(rows) and stride <= LONGEST_ROW:
        codes, [scales] = backend.compute(Quantization(_for_the_tile(rows), how))
        return codes, scales
    codes, scales = np.empty(rows.shape, how.fmt.dtype), np.empty(len(rows), np.float32)
    for n, row in enumerate(rows):
        codes[n], scales[n] = _with_one_scale(backend, row, dataclasses.replace(how, offset=how.offset + n * stride))
    return codes, scales


def _with_one_scale(backend: Backend, values: np.ndarray, how: Conversion) -> tuple[np.ndarray, float]:
    """For a flat array."""
    if not len(values):
        return np.empty(0, how.fmt.dtype), 1.0
    rows = pad(_for_the_tile(values), SHARED_WIDTH).reshape(-1, SHARED_WIDTH)
    codes, scales = backend.compute(Quantization(rows, how, is_shared=True))
    return codes.reshape(-1)[: len(values)], float(scales[0, 0])


def run_and_quantize(
    graph: Graph, rows: Any, shape: tuple[int, ...], fmt: Format, recipe: str, backend: Backend
) -> Quantized:
    """`quantize` of a graph's result in a recipe with FP32 scales, as the last job of its chain."""
    job = Quantization(rows, Conversion(fmt), BLOCK if recipe == "block128" else None, recipe == "tensor")
    graph.outputs += graph.add("quantize", job)
    codes, scales = backend.run(graph)
    if job.is_shared:
        return Quantized(codes.reshape(shape), None, float(scales[0, 0]), recipe, None)
    return Quantized(codes.reshape(shape), scales.T.reshape(*shape[:-1], -1).copy(), 1.0, recipe, -1)


def _nvfp4(backend: Backend, blocks: np.ndarray, how: Conversion) -> tuple[np.ndarray, np.ndarray, float]:
    """The tensor's scale gives the largest block the largest E4M3 scale. A block with an Inf or a NaN gets NaN."""
    scale = float(np.float32(_largest(blocks) / (E2M1.largest * E4M3.largest))) or 1.0
    codes, scales = np.empty(blocks.shape, E2M1.dtype), np.empty(len(blocks), E4M3.dtype)
    for part in slices(len(blocks), NV_BLOCKS_AT_ONCE):
        x = arguments.as_float32(*arguments.floats("x", blocks[part]))
        with np.errstate(invalid="ignore"):
            sizes = np.abs(x).max(axis=1)[None]
        [wanted] = backend.compute(balanced(Linear(sizes, scale=1 / (E2M1.largest * scale))))
        scales[part] = conversion.convert(wanted[0], E4M3.name, backend=backend)
        factors = NV_RECIPROCALS[scales[part].view(np.uint8)][None]
        [scaled] = backend.compute(balanced(Linear(x, a_scales=factors, scale=1 / scale)))
        moved = dataclasses.replace(how, offset=how.offset + part.start * x.shape[1])
        [found] = backend.compute(Convert(scaled.reshape(-1).view(np.uint32), moved))
        codes[part] = found.view(E2M1.dtype).reshape(x.shape)
    return codes, scales, scale
