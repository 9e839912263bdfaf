"""Masks, which the host makes. Whatever a file computes from one, each element has only two values to choose from."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bwgmma.networks.onnx.builder import Builder
from bwgmma.networks.onnx.nodes import Node, Refusal, is_float
from bwgmma.networks.onnx.values import Input, Mask, Tensor, Value, broadcast

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Equal": np.equal,
    "Greater": np.greater,
    "Less": np.less,
    "Where": np.where,
    "Cast": np.asarray,
}


def cast(b: Builder, node: Node, x: Value, **_: Any) -> Value:
    dtype = b.source.dtypes[node.outputs[0]]
    if isinstance(x, Tensor) and is_float(dtype):
        return x
    if isinstance(x, Input) and is_float(dtype):
        return dataclasses.replace(x, dtype=dtype)
    if isinstance(x, Input) and x.dtype.kind in "iub" and dtype.kind in "iu":
        b.limit(x.port, np.iinfo(dtype).min, np.iinfo(dtype).max)
        return dataclasses.replace(x, dtype=dtype)
    if not is_float(dtype) and dtype.kind not in "iub":
        raise Refusal(f"a cast to {dtype} is not implemented")
    return logic(b, node, x)


def logic(b: Builder, node: Node, *inputs: Value) -> Value:
    if (found := combined(b, node, inputs)) is None:
        raise Refusal("it is implemented only for constants and a mask from one input of integers")
    return found


def combined(b: Builder, node: Node, inputs: Sequence[Any]) -> Value | None:
    """The node's result if it is a mask or a constant."""
    dtype = b.source.dtypes.get(node.outputs[0])
    if node.operator not in FUNCTIONS or dtype is None or not (is_float(dtype) or dtype.kind in "iub"):
        return None
    shape, limited = np.broadcast_shapes(*(x.shape for x in inputs)), list[int]()
    operands: list[Any] = [_as_mask(b, node, x, inputs, limited) if isinstance(x, Input) else x for x in inputs]
    if not all(isinstance(x, Mask | np.ndarray) for x in operands):
        return None

    def result(choice: str) -> np.ndarray:
        arrays = (x if isinstance(x, np.ndarray) else getattr(x, choice) for x in operands)
        return np.broadcast_to(np.asarray(FUNCTIONS[node.operator](*map(compact, arrays))).astype(dtype), shape)

    if not (masks := [broadcast(x, shape) for x in operands if isinstance(x, Mask)]):
        return result("")
    first = masks[0]
    if any((x.port, x.pivot) != (first.port, first.pivot) or (x.places != first.places).any() for x in masks[1:]):
        return None
    for port in limited:
        b.limit(port, 0, 1)
    return Mask(first.places, first.port, first.pivot, result("if_equal"), result("otherwise"))


def compact(array: np.ndarray) -> np.ndarray:
    """Without the repetitions that broadcasting has made."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def _as_mask(b: Builder, node: Node, x: Input, inputs: Sequence[Any], limited: list[int]) -> Mask | None:
    """`limited` gets the input's number if it must hold only 0 and 1 to be one."""
    kind, pivot = b.source.inputs[x.port].dtype.kind, 0
    if kind not in "iub":
        return None
    numbers = [each.item() for each in inputs if isinstance(each, np.ndarray) and each.size == 1]
    if node.operator == "Equal" and numbers and kind != "b" and abs(numbers[0]) < 2**23 and numbers[0] % 1 == 0:
        pivot = int(numbers[0])
    elif kind != "b" and not (node.operator == "Cast" and b.source.dtypes[node.outputs[0]].kind == "b"):
        # Where it leads to no attention, an input of integers may well be an image.
        if node.operator == "Cast" or node.outputs[0] not in b.source.attention_masks:
            return None
        limited.append(x.port)
    choices = (np.broadcast_to(np.array(each).astype(x.dtype), x.shape) for each in (pivot, 0 if pivot else 1))
    return Mask(x.places, x.port, pivot, *choices)
