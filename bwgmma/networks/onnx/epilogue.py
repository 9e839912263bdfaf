"""The nodes behind a product that its job can do as well: scales, BatchNorm, biases, a residual and an activation."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bwgmma.model.formats import BF16
from bwgmma.model.vector_constants import Function
from bwgmma.networks.onnx.builder import Builder
from bwgmma.networks.onnx.nodes import Node, Shape, is_float
from bwgmma.networks.onnx.values import Value, along, broadcast, moved

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Cast")
SCALING = ("Mul", "Div")
AFFINE = (*SCALING, "Add", "Sub")
EVERYTHING = (*AFFINE, "residual", "BatchNormalization", "Relu", "Gelu", "Swish")
BATCH_NORM_EPSILON = 1e-5


@dataclass
class Epilogue:
    """`activation(sums * gain + bias + residual)`. The gain and the bias have a float32 for each channel."""

    gain: np.ndarray
    bias: np.ndarray
    residual: Value | None = None  # In the product's shape.
    activation: Function = Function.NONE
    dtype: Any = BF16.dtype  # Of the result, which may be FP32 if only the host reads it.
    reader: Node | None = None  # The first node that was not taken, if nothing else reads the result.

    def scale(self, factors: np.ndarray) -> None:
        self.gain = self.gain * factors
        self.bias = self.bias * factors


def take_epilogue(
    b: Builder, node: Node, shape: Shape, axis: int, start: Epilogue | None = None, takes: tuple[str, ...] = EVERYTHING
) -> Epilogue:
    """Takes over what follows a product of this shape, with channels along the axis. `start` is the node's own part.

    The operator must return the tensor with all of it applied. The nodes that were taken then pass that on as it is.
    """
    found = start or Epilogue(np.ones(shape[axis], np.float32), np.zeros(shape[axis], np.float32))
    name, ways_back, unfinished = node.outputs[0], list[Callable[[np.ndarray], np.ndarray]](), list[str]()

    def in_product(x: Value) -> Value:
        x = broadcast(x, b.source.shapes[name])
        for move in reversed(ways_back):
            x = moved(x, move)
        return x

    while (reader := b.source.only_reader(name)) and reader.outputs[0] in b.source.shapes:
        unfinished.append(name)
        if (
            reader.operator in RESHAPES
            and reader.inputs[0] == name
            and is_float(b.source.dtypes.get(reader.outputs[0]))
        ):
            ways_back.append(lambda array, shape=b.source.shapes[name]: array.reshape(shape))
        elif reader.operator == "Transpose":
            perm = reader.attributes.get("perm", range(len(b.source.shapes[name]))[::-1])
            ways_back.append(lambda array, perm=perm: array.transpose(np.argsort(perm)))
        else:
            is_open = reader.operator in takes and not found.activation
            joined = _joined(b, reader, name, found, axis, in_product) if is_open else None
            if joined is None or (joined.residual is not found.residual and "residual" not in takes):
                found.reader = reader
                break
            found = joined
            b.pass_on(reader, name, unfinished)
        name = reader.outputs[0]
    if name in b.source.outputs and not b.source.readers[name] and not ways_back:
        found.dtype = np.dtype(np.float32)
    return found


def _joined(
    b: Builder, node: Node, name: str, before: Epilogue, axis: int, in_product: Callable[[Value], Value]
) -> Epilogue | None:
    """The epilogue with one more node, which reads the tensor `name`."""
    found, shape = dataclasses.replace(before), b.source.shapes[name]
    others = [b.values.get(each) for each in node.inputs if each != name]
    if activation := _activation(node):
        return dataclasses.replace(found, activation=activation)
    if b.source.shapes[node.outputs[0]] != shape or any(each is None for each in others):
        return None

    def by_channel(x: Any) -> np.ndarray | None:
        return _by_channel(in_product(x), axis) if isinstance(x, np.ndarray) else None

    is_first, can_scale = node.inputs[0] == name, found.residual is None
    if node.operator == "BatchNormalization" and is_first and can_scale and not node.attributes.get("training_mode"):
        terms = batch_norm(others, node.attributes.get("epsilon", BATCH_NORM_EPSILON), len(shape))
        gain, bias = map(by_channel, terms or (None, None))
        if gain is None or bias is None or any(node.outputs[1:]):
            return None
        found.scale(gain)
        found.bias = found.bias + bias
        return found
    if node.operator not in AFFINE:
        return None
    match node.operator, by_channel(others[0]):
        case "Add", None if found.residual is None and others[0] is not None:
            found.residual = in_product(others[0])
        case "Add" | "Sub", np.ndarray() as bias if is_first or node.operator == "Add":
            found.bias = found.bias + (bias if node.operator == "Add" else -bias)
        case "Mul", np.ndarray() as gain if can_scale:
            found.scale(gain)
        case "Div", np.ndarray() as divisor if can_scale and is_first and divisor.all():
            found.scale(1 / divisor)
        case _:
            return None
    return found


def batch_norm(parameters: list[Any], epsilon: float, ndim: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The gain and the bias, shaped to meet a tensor with so many axes, if its four parameters are constants."""
    if not all(isinstance(each, np.ndarray) for each in parameters):
        return None
    scale, bias, mean, variance = (each.astype(np.float64).reshape(-1, *[1] * (ndim - 2)) for each in parameters)
    gain = scale / np.sqrt(variance + epsilon)
    return gain.astype(np.float32), (bias - mean * gain).astype(np.float32)


def _by_channel(x: Any, axis: int) -> np.ndarray | None:
    first = x[tuple(slice(None) if each == axis % x.ndim else slice(1) for each in range(x.ndim))]
    return along(first, x.shape, axis) if np.isfinite(first).all() and (x == first).all() else None


def _activation(node: Node) -> Function | None:
    match node.operator, node.attributes:
        case "Relu", _:
            return Function.STEP
        case "Gelu", attributes:
            return {"none": Function.NORMAL, "tanh": Function.TANH_NORMAL}.get(attributes.get("approximate", "none"))
        case "Swish", attributes if attributes.get("alpha", 1) == 1:
            return Function.SIGMOID
