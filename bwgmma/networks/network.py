"""What users call to run a network of their own."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bwgmma.backends import Backend, backend_of
from bwgmma.backends.backend import Run, RunTime
from bwgmma.graph.graph import Graph
from bwgmma.graph.host import Interface, Port
from bwgmma.model.formats import E4M3, FP32
from bwgmma.model.profiles import Product, Profile
from bwgmma.networks.onnx.importer import Survivor, imported


class Inference(NamedTuple):
    outputs: dict[str, np.ndarray]
    timing: RunTime | None  # Unless it ran on the golden model.


class Network:
    """A network with its weights in FP8 and its shapes fixed. `load_network` makes one."""

    def __init__(self, graph: Graph, interface: Interface, tensors: Mapping[str, Survivor]) -> None:
        self.graph, self.interface, self.tensors = graph, interface, tensors

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self.interface.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self.interface.outputs

    @property
    def macs(self) -> int:
        """The network's own products in one run, without padding."""
        return sum(operation.macs for operation in self.graph.operations)

    def run(self, inputs: Mapping[str, Any], backend: str | Backend = "model") -> dict[str, np.ndarray]:
        """The outputs, with the file's own names, layouts and dtypes."""
        return self.infer(inputs, backend).outputs

    def infer(self, inputs: Mapping[str, Any], backend: str | Backend = "model") -> Inference:
        """Like `run`, with the cycles of each job."""
        outputs, timing = self._run(self.graph, inputs, backend)
        return Inference(self.interface.named(outputs), timing)

    def trace(self, inputs: Mapping[str, Any], backend: str | Backend = "model") -> dict[str, np.ndarray]:
        """Each of the file's tensors that the tile writes to memory, in float32 and in the order of the run."""
        graph = dataclasses.replace(self.graph, outputs=[each.view for each in self.tensors.values()])
        found = zip(self.tensors.items(), self._run(graph, inputs, backend).outputs, strict=True)
        return {name: values.astype(np.float32).reshape(each.shape) for (name, each), values in found}

    def _run(self, graph: Graph, inputs: Mapping[str, Any], backend: str | Backend) -> Run:
        backend, values = backend_of(backend), self.interface.fed(graph, inputs)
        with backend.load(graph) as session, backend.progress(graph.name) as progress:
            return session.run(graph, progress, values)


def load_network(
    path: str | os.PathLike, *, shapes: Mapping[str, Sequence[int]] | None = None, profile: str | Profile = "exact"
) -> Network:
    """Reads an ONNX file. `shapes` gives those of the inputs that it leaves open, such as `{"input_ids": (1, 128)}`.

    A network that the tile cannot run raises ValueError, which names every node at fault.
    """
    if not isinstance(shapes, Mapping | None):
        raise TypeError(f"shapes must be a dict from the names of inputs to their shapes, not {shapes!r}")
    product = Product.of(profile, E4M3, E4M3, FP32)
    try:
        from bwgmma.networks.onnx.reading import read
    except ImportError as error:
        raise ImportError(f"an ONNX file needs the Python package {error.name}, which is in the extra `onnx`") from None
    return Network(*imported(read(Path(path), shapes or {}), product))
