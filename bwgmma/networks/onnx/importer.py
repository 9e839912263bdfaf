"""From a `Source` to a graph, node by node through the table of operators."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from bwgmma.graph.buffers import Buffer, View, new_buffer
from bwgmma.graph.graph import Graph
from bwgmma.graph.host import Interface, Port
from bwgmma.graph.rows import without_unread_results
from bwgmma.model.formats import BF16
from bwgmma.model.profiles import Product
from bwgmma.networks.onnx.builder import Builder
from bwgmma.networks.onnx.nodes import MAX_ELEMENTS, Node, Refusal, Source
from bwgmma.networks.onnx.operators import convolutions, masks
from bwgmma.networks.onnx.patterns import recognised
from bwgmma.networks.onnx.table import OPERATORS
from bwgmma.networks.onnx.values import Tensor, grid, order_of


class Survivor(NamedTuple):
    """An ONNX tensor that the tile writes. Its view has the elements in C order."""

    view: View
    shape: tuple[int, ...]


class Imported(NamedTuple):
    graph: Graph
    interface: Interface
    tensors: dict[str, Survivor]  # In the order in which they are written.


def imported(source: Source, product: Product) -> Imported:
    """Raises ValueError with a line for each node that cannot run."""
    source = convolutions.with_shortcuts_first(recognised(source))
    b, problems = Builder(source, OPERATORS, product), []
    for node in source.nodes:
        try:
            _translate(b, node)
        except Refusal as refusal:
            problems.append(f"node {node.name!r} ({node.operator}): {refusal}")
            _stand_in(b, node)
    for name in source.outputs if not problems else ():
        try:
            b.graph.outputs.append(_output(b, name))
        except Refusal as refusal:
            problems.append(f"output {name!r}: {refusal}")
    grid.cache_clear()
    if problems:
        raise ValueError("\n  ".join(["the tile cannot run this network:", *problems]))
    return _finished(b)


def _translate(b: Builder, node: Node) -> None:
    b.node = node.name
    if node in b.passing:
        b.values[node.outputs[0]] = b.values[b.passing[node]]
        return
    if node.operator not in OPERATORS:
        raise Refusal("this operator is not implemented")
    function, attributes, _ = OPERATORS[node.operator]
    if unknown := [name for name in node.attributes if name not in attributes.split()]:
        raise Refusal(f"the attribute {', '.join(unknown)} is not implemented")
    if any(name and name not in b.values for name in node.inputs):  # An earlier node was refused.
        return
    if (shape := b.source.shapes.get(node.outputs[0])) is None:
        shapes = ", ".join(str(b.values[name].shape) for name in node.inputs if name)
        raise Refusal(
            f"its result has no fixed shape: its inputs {shapes} do not fit it, or it depends on their values"
        )
    if not 0 < math.prod(shape) <= MAX_ELEMENTS:
        raise Refusal(f"its result has the shape {shape}, but must have from 1 to {MAX_ELEMENTS:,} elements")
    with np.errstate(all="ignore"):
        inputs = [b.values[name] if name else None for name in node.inputs]
        results = masks.combined(b, node, inputs)
        results = function(b, node, *inputs, **node.attributes) if results is None else results
    results = results if isinstance(results, tuple | list) else [results]
    if unwritten := [name for name in node.outputs[len(results) :] if name and _is_read(b.source, name)]:
        raise Refusal(f"its output {', '.join(map(repr, unwritten))} is not implemented")
    if results[0].shape != shape:
        raise Refusal(f"ONNX gives its result the shape {shape}, and this implementation {results[0].shape}")
    b.values |= {name: value for name, value in zip(node.outputs, results, strict=False) if name}


def _is_read(source: Source, name: str) -> bool:
    return bool(source.readers[name]) or name in source.outputs


def _stand_in(b: Builder, node: Node) -> None:
    """Gives a refused node's results some value, so that the nodes behind it are checked too."""
    for name in node.outputs:
        shape, dtype = b.source.shapes.get(name), b.source.dtypes.get(name)
        if shape and 0 < math.prod(shape) <= MAX_ELEMENTS and dtype is not None and dtype.kind not in "iub":
            b.values[name] = Tensor.of(new_buffer(name, (math.prod(shape[:-1]), shape[-1]), BF16.dtype), shape)


def _output(b: Builder, name: str) -> View:
    if (dtype := b.source.dtypes.get(name)) is None or dtype.kind in "iubcO":
        raise Refusal(f"it must hold floating-point numbers, not {dtype}")
    x: Any = b.values[name]
    b.node = name
    if isinstance(x, Tensor) and x.buffer in _written(b.graph) and (view := x.elements()) is not None:
        return view
    order = order_of(x)
    columns = x.shape[order[-1]] if order else 1
    copy = Tensor.of(new_buffer(name, (math.prod(x.shape) // columns, columns), BF16.dtype), x.shape, order)
    b.copy(x, order, copy)
    return copy.elements()


def _written(graph: Graph) -> set[Buffer]:
    return {view.buffer for operation in graph.operations for view in operation.results}


def _finished(b: Builder) -> Imported:
    graph, source = _pruned(b.graph), b.source
    fed = {view.buffer for view in graph.inputs}
    interface = Interface(
        tuple(port._replace(limits=b.limits.get(number)) for number, port in enumerate(source.inputs)),
        tuple(feed for feed, view in zip(b.feeds, b.graph.inputs, strict=True) if view.buffer in fed),
        tuple(Port(name, b.values[name].shape, source.dtypes[name]) for name in source.outputs),
    )
    unnamed, tensors = _written(graph), {}
    for name, x in b.values.items():
        is_new = isinstance(x, Tensor) and x.buffer in unnamed and name not in b.unfinished and name not in source.added
        if is_new and isinstance(x, Tensor) and (view := x.elements()) is not None:
            tensors[name] = Survivor(view, x.shape)
            unnamed.remove(x.buffer)
    return Imported(graph, interface, tensors)


def _pruned(graph: Graph) -> Graph:
    """Without what no output depends on."""
    needed: set[Buffer] = {view.buffer for view in graph.outputs}
    operations = []
    for operation in reversed(graph.operations):
        if any(view.buffer in needed for view in operation.results):
            needed.update(view.buffer for view in operation.sources)
            operations.append(operation)
    inputs = [view for view in graph.inputs if view.buffer in needed]
    return without_unread_results(dataclasses.replace(graph, operations=operations[::-1], inputs=inputs))
