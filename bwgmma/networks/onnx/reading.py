"""From an ONNX file to a `Source`. onnx checks the file and reads its external data, and onnxscript folds constants."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnxscript import optimizer

from bwgmma import arguments
from bwgmma.graph.host import Port
from bwgmma.networks.onnx.nodes import MAX_ELEMENTS, Node, Shape, Source, live

OPSETS = range(11, 24)
DOMAINS = ("", "ai.onnx")


def read(path: Path, shapes: Mapping[str, Sequence[int]]) -> Source:
    proto = _checked(path)
    opset = next((each.version for each in proto.opset_import if each.domain in DOMAINS), None)
    if opset is None or opset not in OPSETS:
        raise ValueError(f"{path} has opset {opset}, but only opsets {OPSETS[0]} to {OPSETS[-1]} are implemented")
    ports = _fix_inputs(proto.graph, shapes)
    try:
        model = ir.from_proto(onnx.inliner.inline_local_functions(proto) if proto.functions else proto)
        with np.errstate(all="ignore"):
            optimizer.fold_constants(
                model, onnx_shape_inference=True, output_size_limit=MAX_ELEMENTS, should_fold=_is_small_enough
            )
        return _source(model.graph, opset, ports)
    except (RuntimeError, ValueError, TypeError, ir.serde.SerdeError) as error:
        raise ValueError(f"{path} is damaged: {error.__cause__ or error}") from None


def _checked(path: Path) -> onnx.ModelProto:
    """onnx refuses external data that does not lie in the file's folder or below it."""
    try:
        proto = onnx.load(path, format="protobuf")
        onnx.checker.check_model(path)
    except (DecodeError, onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is not a valid ONNX file: {' '.join(str(error).split())}") from None
    return proto


def _fix_inputs(graph: onnx.GraphProto, shapes: Mapping[str, Sequence[int]]) -> list[Port]:
    """The shapes that the file notes elsewhere may be those of other inputs, so they are dropped."""
    constants = {each.name for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in constants]
    if unknown := [name for name in shapes if name not in (each.name for each in inputs)]:
        names = ", ".join(repr(each.name) for each in inputs)
        raise ValueError(f"the network has no input {unknown[0]!r}, only {names}")
    named: dict[str, int] = {}
    given = {each.name: _given_shape(each, shapes[each.name], named) for each in inputs if each.name in shapes}
    ports = [_port(each, given.get(each.name), named) for each in inputs]
    del graph.input[:], graph.value_info[:]
    for name, shape, dtype, _ in ports:
        graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), shape))
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    return ports


def _given_shape(declared: onnx.ValueInfoProto, sizes: Any, named: dict[str, int]) -> Shape:
    """Notes in `named` the sizes that it gives to named axes."""
    name, axes = f"the shape of {declared.name!r}", declared.type.tensor_type.shape.dim
    if not isinstance(sizes, Sequence | np.ndarray) or isinstance(sizes, str):
        raise TypeError(f"{name} must be a tuple of integers, not {sizes!r}")
    shape = tuple(arguments.integer(f"a size in {name}", size, 1, MAX_ELEMENTS) for size in sizes)
    if len(shape) != len(axes) or any(0 < axis.dim_value != size for axis, size in zip(axes, shape, strict=True)):
        raise ValueError(f"{name} must fit {_declared(declared)}, and {shape} does not")
    for axis, size in zip(axes, shape, strict=True):
        if axis.dim_param and named.setdefault(axis.dim_param, size) != size:
            raise ValueError(f"the axis {axis.dim_param!r} is given the sizes {named[axis.dim_param]} and {size}")
    return shape


def _port(declared: onnx.ValueInfoProto, shape: Shape | None, named: dict[str, int]) -> Port:
    tensor, name = declared.type.tensor_type, f"the input {declared.name!r}"
    if tensor.elem_type not in _NUMBERS:
        raise ValueError(f"{name} is not a tensor of floating-point numbers, integers or booleans")
    shape = shape or tuple(named.get(axis.dim_param, axis.dim_value) for axis in tensor.shape.dim)
    if min(shape, default=1) < 1:
        hint = "give it with `shapes`, or on the command line with --shape or with the --input itself"
        raise ValueError(f"the file leaves the shape of {name} open, as {_declared(declared)}: {hint}")
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"{name} has the shape {shape}, past the limit of {MAX_ELEMENTS:,} elements")
    return Port(declared.name, shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))


_NUMBERS = [
    getattr(onnx.TensorProto, name)
    for name in "FLOAT DOUBLE FLOAT16 BFLOAT16 BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64".split()  # noqa: SIM905
]


def _declared(declared: onnx.ValueInfoProto) -> str:
    axes = declared.type.tensor_type.shape.dim
    return f"({', '.join(str(axis.dim_value) if axis.dim_value > 0 else axis.dim_param or '?' for axis in axes)})"


def _is_small_enough(node: ir.Node) -> bool:
    return all(math.prod(_shape(value) or ()) <= MAX_ELEMENTS for value in node.outputs)


def _shape(value: ir.Value) -> Shape | None:
    return value.shape.numpy() if value.shape is not None and value.shape.is_static() else None


def _source(graph: ir.Graph, opset: int, ports: list[Port]) -> Source:
    outputs, nodes = [str(value.name) for value in graph.outputs], []
    values = {value.name: value for value in graph.outputs if value.name}
    for node in graph:
        values |= {value.name: value for value in (*node.inputs, *node.outputs) if value is not None and value.name}
        if node.op_type != "Constant" or node.outputs[0].const_value is None:
            nodes.append(_node(node))
    nodes = live(nodes, outputs)
    needed = {name for node in nodes for name in node.inputs}.union(outputs)
    stored = {name: value.const_value for name, value in values.items() if name in needed}
    constants = {name: tensor.numpy() for name, tensor in stored.items() if tensor is not None}
    shapes = {name: shape for name, value in values.items() if (shape := _shape(value)) is not None}
    dtypes = {name: value.dtype.numpy() for name, value in values.items() if value.dtype}
    return Source(opset, nodes, ports, outputs, constants, shapes, dtypes)


def _node(node: ir.Node) -> Node:
    inputs, outputs = ([value.name or "" if value else "" for value in each] for each in (node.inputs, node.outputs))
    operator = node.op_type if node.domain in DOMAINS else f"{node.domain}.{node.op_type}"
    attributes = {name: each.value for name, each in node.attributes.items()}
    return Node(operator, node.name or next(filter(None, outputs), ""), tuple(inputs), tuple(outputs), attributes)
