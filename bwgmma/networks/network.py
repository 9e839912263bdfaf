"""What users call to run a network of their own."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bwgmma.backends import Backend, backend_of
from bwgmma.backends.backend import Run, RunTime
from bwgmma.backends.tile import tile_of
from bwgmma.files.atomic import write_file
from bwgmma.graph.graph import Graph
from bwgmma.graph.host import Interface, Port
from bwgmma.images.format import is_image
from bwgmma.images.graphs import graphs_of
from bwgmma.images.reading import StoredImage, read_image
from bwgmma.images.writing import network_image
from bwgmma.model.formats import E4M3, FP32
from bwgmma.model.profiles import Product, Profile
from bwgmma.model.tile.config import TileConfig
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

    def save(self, path: str | os.PathLike[str], *, tile: TileConfig | str | None = None) -> None:
        """Writes an image for `tile`, which is a `TileConfig` or a preset's name."""
        write_file(path, self.image(tile).content)

    def image(self, tile: TileConfig | str | None = None) -> StoredImage:
        return StoredImage(network_image(self.graph, self.interface, tile_of(tile)))

    def _run(self, graph: Graph, inputs: Mapping[str, Any], backend: str | Backend) -> Run:
        backend, values = backend_of(backend), self._fed(graph, inputs)
        with backend.load(graph) as session, backend.progress(graph.name) as progress:
            return session.run(graph, progress, values)

    def _fed(self, graph: Graph, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        return self.interface.fed(graph, inputs)


class StoredNetwork(Network):
    """One from an image. It runs the jobs that are stored there."""

    def __init__(self, image: StoredImage) -> None:
        if image.text:
            raise ValueError(f"{image.name} is a language model's image, for `load_model` and `bwgmma generate`")
        super().__init__(graphs_of(image)[0], Interface(image.inputs, (), image.outputs), {})
        self._image = image

    def infer(self, inputs: Mapping[str, Any], backend: str | Backend = "model") -> Inference:
        results, timing = self._run(self.graph, inputs, backend)
        return Inference(self._image.named(results), timing)

    def trace(self, inputs: Mapping[str, Any], backend: str | Backend = "model") -> dict[str, np.ndarray]:
        raise ValueError(f"{self._image.name} is an image, and only the ONNX file names the tensors within a network")

    def image(self, tile: TileConfig | str | None = None) -> StoredImage:
        if tile is not None:
            self._image.check_tile(tile_of(tile))
        return self._image

    def _fed(self, graph: Graph, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        return self._image.fed(self.interface.checked(inputs))


def _from_image(path: str | os.PathLike, shapes: Mapping[str, Sequence[int]], product: Product) -> Network:
    if product != Product():
        raise ValueError(f"{path} is an image, and so runs under the profile exact")
    network = StoredNetwork(read_image(path))
    fixed = {port.name: port.shape for port in network.inputs}
    for name, shape in shapes.items():
        if name not in fixed:
            raise ValueError(f"the network has no input {name!r}, only {', '.join(map(repr, fixed))}")
        if not np.array_equal(shape, fixed[name]):
            raise ValueError(f"{path} was built for the shape {fixed[name]} of the input {name!r}, not {shape}")
    return network


def load_network(
    path: str | os.PathLike, *, shapes: Mapping[str, Sequence[int]] | None = None, profile: str | Profile = "exact"
) -> Network:
    """Reads an ONNX file or an image. `shapes` gives those that the file leaves open, as `{"input_ids": (1, 128)}`.

    A network that the tile cannot run raises ValueError, which names every node at fault.
    """
    if not isinstance(shapes, Mapping | None):
        raise TypeError(f"shapes must be a dict from the names of inputs to their shapes, not {shapes!r}")
    product = Product.of(profile, E4M3, E4M3, FP32)
    if is_image(path):
        return _from_image(path, shapes or {}, product)
    try:
        from bwgmma.networks.onnx.reading import read
    except ModuleNotFoundError as error:
        from bwgmma.tb.errors import ToolError  # The model backend loads nothing of the testbenches.
        from bwgmma.tb.toolchain.process import install_command

        raise ToolError(f"an ONNX file needs {error.name}: {install_command('onnx')}") from None
    return Network(*imported(read(Path(path), shapes or {}), product))
