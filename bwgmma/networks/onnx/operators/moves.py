"""Operators that move elements. All but `Concat` and `Pad` only change the places of a value."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bwgmma.graph.buffers import new_buffer
from bwgmma.model.formats import BF16
from bwgmma.model.tile.constants import FRAGMENT
from bwgmma.networks.onnx.builder import Builder
from bwgmma.networks.onnx.nodes import Node, Refusal, is_float
from bwgmma.networks.onnx.values import Input, Tensor, Value, broadcast, constant, loops_of, moved, narrowed, order_of


def identity(b: Builder, node: Node, x: Value) -> Value:
    return x


def dropout(b: Builder, node: Node, x: Value, ratio: Any = None, training_mode: Any = None, **_: Any) -> Value:
    if training_mode is not None and constant("training_mode", training_mode):
        raise Refusal("it is in training mode; export the network for inference")
    return x


def reshape(b: Builder, node: Node, x: Value, *_: Any, **__: Any) -> Value:
    """ONNX has worked out the shape, whichever operator asks for it."""
    shape = b.source.shapes[node.outputs[0]]
    if np.prod(shape) != np.prod(x.shape):
        raise Refusal(f"it cannot give the shape {shape} to {x.shape}")
    return moved(x, lambda array: array.reshape(shape))


def expand(b: Builder, node: Node, x: Value, *_: Any) -> Value:
    return broadcast(x, b.source.shapes[node.outputs[0]])


def tile(b: Builder, node: Node, x: Value, repeats: Value) -> Value:
    return moved(x, lambda array: np.tile(array, constant("repeats", repeats)))


def transpose(b: Builder, node: Node, x: Value, perm: Sequence[int] | None = None) -> Value:
    return moved(x, lambda array: array.transpose(perm))


def slice_(b: Builder, node: Node, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    index, count = [slice(None)] * x.ndim, starts.shape[0]
    axes = range(count) if axes is None else constant("axes", axes).tolist()
    steps = [1] * count if steps is None else constant("steps", steps).tolist()
    bounds = constant("starts", starts).tolist(), constant("ends", ends).tolist()
    for axis, start, end, step in zip(axes, *bounds, steps, strict=True):
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return moved(x, lambda array: array[tuple(index)])


def split(b: Builder, node: Node, x: Value, *_: Any, axis: int = 0, **__: Any) -> list[Value]:
    sizes = [b.source.shapes[name][axis] for name in node.outputs if name]
    if len(sizes) < len(node.outputs):
        raise Refusal("each of its outputs needs a name")
    before, ends = (slice(None),) * (axis % x.ndim), itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [moved(x, lambda array, part=part: array[(*before, slice(*part))]) for part in ends]


def gather(b: Builder, node: Node, x: Value, indices: Value, axis: int = 0) -> Value:
    if isinstance(indices, Input) and isinstance(x, np.ndarray) and is_float(x.dtype) and axis % x.ndim == 0:
        return _embedding(b, x, indices)
    if not isinstance(indices, np.ndarray):
        raise Refusal("its indices must be constant, or an input that picks rows of a constant floating-point table")
    _check_indices(indices, x.shape[axis])
    return moved(x, lambda array: array.take(indices, axis))


def gather_nd(b: Builder, node: Node, x: Value, indices: Value, batch_dims: int = 0) -> Value:
    if batch_dims:
        raise Refusal("its batch_dims must be 0")
    by_axis = tuple(np.moveaxis(constant("indices", indices), -1, 0))
    for each, size in zip(by_axis, x.shape, strict=False):
        _check_indices(each, size)
    return moved(x, lambda array: array[by_axis])


def concat(b: Builder, node: Node, *parts: Value, axis: int) -> Value:
    parts = tuple(part for part in parts if 0 not in part.shape)
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts, axis)  # pyright: ignore
    if not is_float(b.source.dtypes.get(node.outputs[0], BF16.dtype)):
        raise Refusal("it joins integers, and the tile holds only floating-point numbers")
    shape, axis = list(parts[0].shape), axis % parts[0].ndim
    shape[axis] = sum(part.shape[axis] for part in parts)
    order = order_of(max(parts, key=lambda part: (isinstance(part, Tensor), part.shape[axis])))
    if order[-1] == axis and any(part.shape[axis] * BF16.dtype.itemsize % FRAGMENT for part in parts[:-1]):
        # A part cannot start within a fragment, so the parts get rows of their own. Their reader may have to transpose.
        columns = (moved(part, lambda array: np.moveaxis(array, axis, 0)) for part in parts)
        flat = [moved(part, lambda array: array.reshape(len(array), -1)) for part in columns]
        rest = [size for other, size in enumerate(shape) if other != axis]
        joined = _joined(b, node, flat, (shape[axis], int(np.prod(rest))), 0, (0, 1))
        return joined.moved(lambda places: np.moveaxis(places.reshape(-1, *rest), 0, axis))
    return _joined(b, node, parts, tuple(shape), axis, order)


def pad(
    b: Builder, node: Node, x: Value, pads: Value, fill: Any = None, axes: Any = None, mode: Any = "constant"
) -> Value:
    axes = range(x.ndim) if axes is None else constant("axes", axes).tolist()
    fill = np.zeros(1) if fill is None else constant("constant_value", fill)
    if mode not in ("constant", "edge", "reflect", "wrap") or fill.size != 1 or (constant("pads", pads) < 0).any():
        raise Refusal("its pads must not be negative, and it needs one of ONNX's modes and a single constant_value")
    for axis, widths in zip(axes, constant("pads", pads).reshape(2, -1).T.tolist(), strict=True):
        if mode != "constant":
            indices = np.pad(np.arange(x.shape[axis]), widths, mode)
            x = moved(x, lambda array, indices=indices, axis=axis: array.take(indices, axis))
        elif any(widths):
            before, after = (np.full((*x.shape[:axis], n, *x.shape[axis:][1:]), fill.item()) for n in widths)
            x = concat(b, node, before, x, after, axis=axis)
    return x


def _joined(b: Builder, node: Node, parts: Sequence[Value], shape: tuple[int, ...], axis: int, order: Any) -> Tensor:
    columns, start = shape[order[-1]], 0
    result = Tensor.of(new_buffer(node.name, (int(np.prod(shape)) // columns, columns), BF16.dtype), shape, order)
    for part in parts:
        where = range(start, start := start + part.shape[axis])
        b.copy(part, order, result.moved(lambda places, where=where: places.take(where, axis)))
    return result


def _embedding(b: Builder, table: np.ndarray, indices: Input) -> Tensor:
    if (loops := loops_of(indices.places)) is None:
        raise Refusal("its indices take the input's elements in an irregular order")
    b.limit(indices.port, -len(table), len(table) - 1)
    rows = narrowed(table.reshape(len(table), -1))
    view = b.feed(indices.port, loops, (indices.places.size, rows.shape[1]), BF16.dtype, table=rows)
    return Tensor.of(view, view.shape).moved(lambda places: places.reshape(indices.shape + table.shape[1:]))


def _check_indices(indices: np.ndarray, size: int) -> None:
    if ((indices < -size) | (indices >= size)).any():
        raise Refusal(f"it has an index outside an axis of {size}")
