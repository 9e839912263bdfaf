"""An ONNX graph as plain records, with its constants folded and its shapes fixed."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bwgmma.graph.host import Port
from bwgmma.model.formats import BF16

Shape = tuple[int, ...]
MAX_ELEMENTS = 1 << 28  # Of a tensor that is computed.


class Refusal(Exception):
    """An operator cannot run its node. The importer puts the node's name and operator before the message."""


@dataclass(frozen=True, eq=False)
class Node:
    operator: str
    name: str
    inputs: tuple[str, ...]  # An empty name stands for one that is left out.
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Source:
    """Each node comes after those that it reads. `shapes` and `dtypes` lack the tensors that ONNX cannot infer."""

    opset: int
    nodes: list[Node]
    inputs: list[Port]
    outputs: list[str]
    constants: dict[str, np.ndarray]
    shapes: dict[str, Shape]
    dtypes: dict[str, np.dtype]
    added: set[str] = field(default_factory=set)  # The tensors that are not the file's own.

    @cached_property
    def writers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        """A node is listed as often as it reads the tensor."""
        found = defaultdict(list)
        for node in self.nodes:
            for name in filter(None, node.inputs):
                found[name].append(node)
        return found

    @cached_property
    def attention_masks(self) -> set[str]:
        """Those tensors, and all from which they come."""
        found: set[str] = set()
        for node in reversed(self.nodes):
            if node.operator == "Attention":
                found.update(node.inputs[3:4])
            elif node.outputs[0] in found:
                found.update(node.inputs)
        return found

    def only_reader(self, name: str) -> Node | None:
        """Of a tensor that nothing else needs."""
        return self.readers[name][0] if len(self.readers[name]) == 1 and name not in self.outputs else None


def is_float(dtype: np.dtype | None) -> bool:
    return dtype in (np.float64, np.float32, np.float16, BF16.dtype) and dtype is not None


def live(nodes: list[Node], outputs: list[str]) -> list[Node]:
    """Those on which the outputs depend."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            needed.update(filter(None, node.inputs))
            kept.append(node)
    return kept[::-1]
