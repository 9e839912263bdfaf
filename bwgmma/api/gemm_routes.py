"""The ways in which a `gemm` is computed. Wherever two of them can compute a call, they give the same bits."""

import dataclasses
import enum
from typing import Any, NamedTuple

import numpy as np

from bwgmma import arguments
from bwgmma.api.balance import balanced
from bwgmma.api.quantized import spread
from bwgmma.api.ranges import stays_normal, sum_exponents
from bwgmma.backends import Backend
from bwgmma.graph.buffers import new_buffer
from bwgmma.graph.graph import Graph
from bwgmma.graph.jobs import Gemm
from bwgmma.model.formats import BF16, FP32, Format
from bwgmma.model.linear import BLOCK, Linear
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import Product
from bwgmma.model.vector_constants import Function
from bwgmma.progress import slices


class Multiplication(NamedTuple):
    """A call with its arguments checked. The job's `c` is as the user gave it."""

    job: Gemm
    exponent: int  # Of its scale, unless it has layers.
    layers: list[Linear] | None  # For each member of the batch, if it has FP32 scales, a bias or an activation.
    fmt: Format
    rescue: bool


class Route(enum.Enum):
    NOTHING = enum.auto()  # There is no product, so the result is c.
    ARRAY = enum.auto()  # The accumulator starts from c, and ends as the result.
    SCALED = enum.auto()  # The vector unit scales c on its way in, and scales and narrows the sums on their way out.
    LAYERS = enum.auto()  # The sums start from zero, and the vector unit does all the rest.
    HOST = enum.auto()  # As SCALED, but the host scales, and sums again what left the accumulator's range.


def route_of(call: Multiplication, backend: Backend) -> Route:
    job, accumulator = call.job, call.job.product.c
    if not np.prod(job.shape):
        return Route.NOTHING
    if call.layers is not None:
        return Route.LAYERS
    if not job.operands.a.shape[2]:
        return Route.NOTHING
    is_converted = call.fmt == BF16 or (job.c is not None and job.c.dtype != accumulator.dtype)
    if not (call.exponent or call.rescue or is_converted):
        return Route.ARRAY
    # The vector unit reads only FP32 sums, and counts subnormals as zero.
    if backend.has_vector_unit and accumulator == FP32 and stays_normal(job, call.exponent):
        return Route.SCALED
    return Route.HOST


def add_to(graph: Graph, call: Multiplication, route: Route, backend: Backend) -> Any:
    """Returns the result, with the rows of all members below each other. The tile cannot narrow it to FP16."""
    job, fmt = call.job, BF16 if call.fmt == BF16 else FP32
    if route is Route.ARRAY:
        return graph.add("product", job)[0].rows()
    if route is Route.SCALED:
        c = None if job.c is None else _into_accumulator(graph, job.c, call.exponent)
        [sums] = graph.add("product", dataclasses.replace(job, c=c))
        if not call.exponent and fmt == FP32:
            return sums.rows()
        return graph.add("scale", Linear(sums.rows(), scale=2.0**call.exponent, result=fmt))[0]
    d = new_buffer("d", job.shape, fmt.dtype)
    for member, layer in enumerate(call.layers or ()):
        graph.add("layer", _last_part(graph, dataclasses.replace(layer, result=fmt), backend), d[member])
    return d.rows()


def _into_accumulator(graph: Graph, c: np.ndarray, exponent: int) -> Any:
    if c.dtype == FP32.dtype and not exponent:
        return c
    widened, rows = new_buffer("c", c.shape, FP32.dtype), c.reshape(-1, c.shape[2])
    if c.dtype == BF16.dtype:  # A layer reads BF16 only as its addend.
        [rows] = graph.add("widen c", Linear(np.broadcast_to(np.float32(0), rows.shape), c=rows))
    else:
        rows = arguments.float32s("c", rows)
    graph.add("scale c", Linear(rows, scale=2.0**-exponent), widened.rows())
    return widened


def _last_part(graph: Graph, layer: Linear, backend: Backend) -> Linear:
    """One job serves dense FP8. Anything else is summed first, each 128 of K by itself if those have scales."""
    operands = layer.source
    assert isinstance(operands, Matrices)
    length = operands.a.shape[2]
    if length and Gemm(operands, None, layer.product).fits_a_layer:
        return balanced(layer)
    if not layer.is_blocked:
        return _on_sums(graph, layer, operands, backend)
    assert layer.a_scales is not None and layer.b_scales is not None
    (blocks, _), (_, n) = layer.b_scales.shape, layer.sums_shape
    b_scales, total = np.broadcast_to(spread(layer.b_scales, (blocks, n)), (blocks, n)), layer.c
    *earlier, last = enumerate(slices(length, BLOCK if operands.positions is None else BLOCK // 2))

    def part(block: int, span: slice, **changes: Any) -> Linear:
        scales = {"a_scales": np.asarray(layer.a_scales)[block, None], "b_scales": b_scales[block, None]}
        some = dataclasses.replace(layer, c=total, is_coarse=False, **scales, **changes)
        return _on_sums(graph, some, operands.span(span.start, span.stop), backend)

    for block, span in earlier:
        [total] = graph.add("block", part(block, span, bias=None, activation=Function.NONE, result=FP32))
    return part(*last)


def _on_sums(graph: Graph, layer: Linear, operands: Matrices, backend: Backend) -> Linear:
    """The host takes the sums only if they are FP16, or if it must see them to balance extreme scales."""
    product, sums = Gemm(operands, None, layer.product), np.broadcast_to(np.float32(0), layer.sums_shape)
    layer = dataclasses.replace(layer, source=sums, product=Product())
    if not operands.a.shape[2]:
        return balanced(layer)
    if product.product.c == FP32 and balanced(layer, sum_exponents(product)) is layer:
        return dataclasses.replace(layer, source=graph.add("product", product)[0].rows())
    return balanced(dataclasses.replace(layer, source=arguments.float32s("the sums", backend.compute(product)[0][0])))
