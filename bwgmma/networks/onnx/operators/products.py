"""Gemm and MatMul. Each row of an activation has a scale of its own, and so has each output's row of weights."""

import dataclasses
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from bwgmma.api.quantize import quantize
from bwgmma.backends import Model
from bwgmma.graph.buffers import new_buffer
from bwgmma.model import vector
from bwgmma.model.formats import BF16, E4M3, FP32
from bwgmma.model.linear import Linear
from bwgmma.model.matrices import Matrices
from bwgmma.model.quantization import Norm
from bwgmma.model.vector_constants import Function
from bwgmma.networks.onnx.builder import Builder, Codes
from bwgmma.networks.onnx.epilogue import Epilogue, take_epilogue
from bwgmma.networks.onnx.nodes import Node, Refusal, is_float
from bwgmma.networks.onnx.values import Order, Tensor, Value, along, as_matrix, broadcast, fits, moved, order_of

MAX_MATRICES = 4096  # In a batch of products of activations, each of which takes three jobs.
ROUNDING = 1 / 8  # Rounding to E4M3 can raise an input by a sixteenth, and the rest errs by far less.
LEAST_SIZE = 2**-5  # Of results in E4M3 without a scale. Below it the steps of subnormals would be the larger error.
QUANTILES = np.array([-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53])  # Of the normal distribution.


class Projection(NamedTuple):
    """A product of a norm's rows. Before its weight such a row is at most sqrt(K) long, which bounds the results."""

    name: str
    source: Codes
    weights: np.ndarray  # E4M3 [N, K]
    scales: np.ndarray  # This and the rest have a number for each output.
    bias: np.ndarray
    mean: np.ndarray  # The part of a result that no input changes.
    deviation: np.ndarray  # The usual size of the rest.
    reach: np.ndarray  # Its largest size.

    @property
    def bound(self) -> np.ndarray:
        return self.reach + np.abs(self.mean)


def gemm(
    b: Builder, node: Node, x: Value, y: Value, c: Value | None = None, *,
    alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0,
) -> Value:  # fmt: skip
    x, y = moved(x, np.transpose) if transA else x, moved(y, np.transpose) if transB else y
    shape = x.shape[0], y.shape[1]
    if c is not None and not fits(c.shape, shape):
        raise Refusal(f"its C has the shape {c.shape}, which does not fit {shape}")
    start = Epilogue(np.full(shape[1], alpha, np.float32), np.zeros(shape[1], np.float32))
    if c is not None and (bias := along(c, shape, 1)) is not None:
        start.bias = beta * bias
    elif c is not None:
        start.residual = broadcast(c if beta == 1 else b.apply(node, "Mul", c, np.array(beta, np.float32)), shape)
    if isinstance(y, np.ndarray):
        return _linear(b, node, x, y.T, 1, start)
    return _of_activations(b, node, x, y, start)


def matmul(b: Builder, node: Node, x: Value, y: Value) -> Value:
    if y.ndim == 1:
        return moved(b.apply(node, "MatMul", x, moved(y, lambda array: array[:, None])), lambda array: array[..., 0])
    if x.ndim == 1:
        return moved(b.apply(node, "MatMul", moved(x, lambda array: array[None]), y), lambda array: array[..., 0, :])
    if isinstance(y, np.ndarray) and y.ndim == 2:
        return _linear(b, node, x, y.T, x.ndim - 1)
    if isinstance(x, np.ndarray) and x.ndim == 2:
        return _linear(b, node, y, x, y.ndim - 2)
    return _of_activations(b, node, x, y)


def is_linear(b: Builder, node: Node | None) -> bool:
    """Whether it is a product that takes its first input in whatever `Codes` its writer offers."""
    if node is None or node.operator not in ("Gemm", "MatMul") or node.attributes.get("transA"):
        return False
    return node.inputs[1] in b.source.constants and b.source.constants[node.inputs[1]].ndim == 2


def layer(b: Builder, source: Codes, weights: np.ndarray, scales: np.ndarray, bias: np.ndarray, **rest: Any) -> Linear:
    scales, bias = scales.astype(np.float32), bias.astype(np.float32)
    if not (np.isfinite(scales).all() and np.isfinite(bias).all()):
        raise Refusal("its scales or its bias are not finite in FP32")
    operands = Matrices(source.codes.view(np.uint8)[None], weights.view(np.uint8).T[None])
    return Linear(operands, b.product, source.scales, scales[None], bias=bias if bias.any() else None, **rest)


def _linear(b: Builder, node: Node, x: Value, weights: np.ndarray, axis: int, start: Epilogue | None = None) -> Tensor:
    """x has K along the axis, and the weights are [N, K]."""
    if not is_float(weights.dtype) or not np.isfinite(weights := weights.astype(np.float32)).all():
        raise Refusal("its weights must be finite floating-point numbers")
    shape, order = (*x.shape[:axis], len(weights), *x.shape[axis + 1 :]), order_of(x, axis)
    rows, columns = _operand(b, x, order)
    source = b.offered_codes.get(rows) or b.codes(node.name, rows)
    epilogue = take_epilogue(b, node, shape, axis, start)
    placed = np.zeros((len(weights), rows.shape[1]), np.float32)
    placed[:, columns] = weights
    units = 1 if source.units is None else source.units
    rounded = quantize(placed * units, recipe="rowwise", backend=Model(progress=False))
    assert rounded.scales is not None
    codes, scales = np.ascontiguousarray(rounded.codes), rounded.scales[:, 0] * epilogue.gain
    c = None if epilogue.residual is None else b.rows(epilogue.residual, order)
    result_format = FP32 if epilogue.dtype == FP32.dtype else BF16
    job = layer(b, source, codes, scales, epilogue.bias, c=c, activation=epilogue.activation, result=result_format)
    [result] = b.add(node.name, job, useful=Fraction(weights.size, placed.size))
    norm, width = b.norms.get(rows.buffer), rows.buffer.columns
    if norm and c is None and rows.shape[1] == width and rows.offset % width == rows.strides[0] % width == 0:
        projection = _projection(node.name, source, codes, scales, epilogue.bias, norm)
        if not epilogue.activation:
            b.projections[result.buffer] = projection
        elif is_linear(b, epilogue.reader):
            _offer_codes(b, result, projection, epilogue.activation)
    return Tensor.of(result, shape, order)


def _operand(b: Builder, x: Value, order: Order) -> tuple[Any, np.ndarray]:
    """Rows, and the column in which each index of K lies. The weights can take any order, which may save a copy."""
    if isinstance(x, Tensor):
        places, whole = as_matrix(x.places, order), x.buffer.whole()
        columns, is_in_step = places[0], len(places) == len(whole) and (np.diff(places, axis=0) == x.pitch).all()
        if whole in b.offered_codes and is_in_step and columns.max() < x.pitch and len(set(columns)) == len(columns):
            return whole, columns
        ranks = np.argsort(columns, kind="stable")
        if (rows := Tensor(places[:, ranks], x.buffer).rows((0, 1))) is not None:
            return rows, np.argsort(ranks)
    return b.rows(x, order), np.arange(x.shape[order[-1]])


def _projection(name: str, source: Codes, codes: np.ndarray, scales: Any, bias: Any, norm: Norm) -> Projection:
    weights = (
        codes.astype(np.float32) * scales[:, None].astype(np.float64) / (1 if source.units is None else source.units)
    )
    shift = np.zeros(len(norm.weight)) if norm.bias is None else norm.bias
    deviation = np.linalg.norm(weights * norm.weight, axis=1)
    reach = (1 + ROUNDING) * math.sqrt(len(shift)) * deviation + ROUNDING * np.abs(weights) @ np.abs(shift)
    return Projection(name, source, codes, scales, bias, bias + weights @ shift, deviation, reach)


def units_for(bounds: np.ndarray) -> np.ndarray:
    """Those in which such numbers just fit E4M3."""
    return np.where(bounds > 0, bounds / E4M3.largest, 1)


def _offer_codes(b: Builder, result: Any, projection: Projection, activation: Function) -> None:
    """The same layer with its result in E4M3, which saves the next product a quantisation.

    No gate makes a number larger. But only ReLU lets a scale pass, so the others' results must fit E4M3 as they are.
    """
    units = units_for(projection.bound)
    if activation is not Function.STEP:
        usual = (projection.mean[:, None] + projection.deviation[:, None] * QUANTILES).astype(np.float32)
        sizes = np.sqrt(np.square(vector.mapped(usual, usual, function=activation)).mean(axis=1))
        if (projection.reach + projection.mean).max() > E4M3.largest or np.median(sizes) < LEAST_SIZE:
            return
        units = np.ones_like(units)
    name, source, weights, scales, bias = projection[:5]
    job = layer(b, source, weights, scales / units, bias / units, activation=activation, result=E4M3)
    b.offered_codes[result] = Codes(*b.add(name, job), units=units.astype(np.float32))


def _of_activations(b: Builder, node: Node, x: Value, y: Value, start: Epilogue | None = None) -> Tensor:
    """Each matrix is quantised by itself, x by its rows and y by its columns."""
    lead, (m, n) = np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), (x.shape[-2], y.shape[-1])
    if (count := math.prod(lead)) > MAX_MATRICES:
        raise Refusal(f"it has a batch of {count:,} products, past the limit of {MAX_MATRICES:,}")
    shape, y = (*lead, m, n), moved(y, lambda array: array.mT)
    epilogue = take_epilogue(b, node, shape, -1, start, takes=("Add", "Sub", "residual"))
    operands = [_matrices(b, each, lead) for each in (x, y)]
    addends = [None] * count if epilogue.residual is None else _matrices(b, epilogue.residual, lead)
    result, bias = new_buffer(node.name, (count * m, n), BF16.dtype), epilogue.bias if epilogue.bias.any() else None
    plain = Linear(result, b.product, scale=float(epilogue.gain[0]), bias=bias, result=BF16)
    for number, (*rows, c) in enumerate(zip(*operands, addends, strict=True)):
        left, right = (b.codes(node.name, each) for each in rows)
        source = Matrices(left.codes.view(np.uint8)[None], right.codes.view(np.uint8)[None].mT)
        job = dataclasses.replace(plain, source=source, a_scales=left.scales, b_scales=right.scales, c=c)
        b.add(node.name, job, result[number * m : (number + 1) * m])
    return Tensor.of(result, shape)


def _matrices(b: Builder, x: Value, lead: tuple[int, ...]) -> list[Any]:
    """A view for each member of the batch."""
    order = tuple(range(x.ndim))
    laid = x if isinstance(x, Tensor) else Tensor.of(b.rows(x, order), x.shape)
    views = np.empty(x.shape[:-2], object)
    for index in np.ndindex(views.shape):
        views[index] = b.rows(laid[index], (0, 1))
    return np.broadcast_to(views, lead).ravel().tolist()
