"""The error of each tensor of a network against onnxruntime, which computes in the file's own types."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx.inliner
import onnxruntime

from bwgmma.accuracy.error import Error

Arrays = Mapping[str, np.ndarray]
FATAL = 4  # onnxruntime prints nothing below this severity. Its errors arrive as exceptions too.


class LayerError(NamedTuple):
    """The errors are RMS error over RMS value."""

    tensor: str
    operator: str
    shape: tuple[int, ...]
    cosine: float
    relative_error: float
    own_error: float  # Against a reference that starts from the tile's values of the tensors before this one.


def layer_errors(path: Path, inputs: Arrays, found: Arrays) -> list[LayerError]:
    """`found` has the tile's values of some of the file's tensors."""
    model = onnx.inliner.inline_local_functions(onnx.load(path, format="protobuf"))
    operators = {name: node.op_type for node in model.graph.node for name in node.output}
    found = {name: values for name, values in found.items() if name in operators}
    if not found:
        return []
    wanted = evaluated(model, inputs, found)
    given = {name: values.astype(wanted[name].dtype) for name, values in found.items()}
    renamed = _cut(model, given)
    own = evaluated(model, {**inputs, **given}, renamed.values())
    return [
        LayerError(
            name,
            operators[name],
            values.shape,
            float(cosines(values.ravel(), wanted[name].ravel())),
            _relative(values, wanted[name]),
            _relative(values, own[renamed[name]]),
        )
        for name, values in found.items()
    ]


def evaluated(model: onnx.ModelProto, inputs: Arrays, names: Iterable[str]) -> dict[str, np.ndarray]:
    """These tensors, which become the model's outputs. Each node runs as the file has it, without fusion."""
    names = list(names)
    del model.graph.output[:], model.graph.value_info[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = FATAL
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return dict(zip(names, map(np.asarray, session.run(names, dict(inputs))), strict=True))
    except Exception as error:  # Its errors have no other base in common.
        raise ValueError(f"onnxruntime cannot run this network: {' '.join(str(error).split())}") from None


@np.errstate(all="ignore")
def cosines(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    return np.vecdot(found, wanted) / (np.linalg.norm(found, axis=-1) * np.linalg.norm(wanted, axis=-1))


def _cut(model: onnx.ModelProto, tensors: Arrays) -> dict[str, str]:
    """Makes inputs of these tensors, and returns the new names of what their nodes compute."""
    renamed = {name: f"{name} (from the tile's values)" for name in tensors}
    for node in model.graph.node:
        node.output[:] = [renamed.get(name, name) for name in node.output]
    for name, values in tensors.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, values.shape))
    return renamed


def _relative(found: np.ndarray, wanted: np.ndarray) -> float:
    error = Error()
    error.add(np.atleast_1d(found), np.atleast_1d(wanted).astype(np.float64))
    return error.relative
