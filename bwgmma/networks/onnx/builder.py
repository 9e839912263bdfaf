"""What an operator's function works with: the graph so far, and the ways from a value to rows for the tile."""

import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bwgmma.graph.buffers import Buffer, View, new_buffer, table
from bwgmma.graph.graph import Graph
from bwgmma.graph.host import Bound, Feed
from bwgmma.graph.jobs import AnyJob
from bwgmma.model.convert import Conversion
from bwgmma.model.formats import BF16, E4M3
from bwgmma.model.profiles import Product
from bwgmma.model.quantization import Norm, Quantization
from bwgmma.networks.onnx.copies import Copier
from bwgmma.networks.onnx.nodes import Node, Refusal, Source
from bwgmma.networks.onnx.values import Input, Loops, Mask, Order, Tensor, Value, as_matrix, grid, loops_of, narrowed


class Codes(NamedTuple):
    """Rows in E4M3, which stand for `codes * scales.T * units`."""

    codes: Any  # A view [rows, columns].
    scales: Any = None  # A view [1, rows].
    units: np.ndarray | None = None  # A number for each column, fixed at load.


class Operator(NamedTuple):
    """`function(builder, node, *inputs, **attributes)` returns the node's value or values, or raises `Refusal`."""

    function: Callable[..., Any]
    attributes: str  # The names of those that it takes, between spaces.
    summary: str  # For the list in the docs.


class Builder:
    def __init__(self, source: Source, operators: dict[str, Operator], product: Product) -> None:
        self.source, self.product, self._operators = source, product, operators
        self.graph = Graph("network")
        self.node = ""  # The name of the one that is being translated.
        self.values: dict[str, Value] = dict(source.constants)
        for number, port in enumerate(source.inputs):
            self.values[port.name] = Input(grid(1, math.prod(port.shape), 0).reshape(port.shape), number, port.dtype)
        self.feeds: list[Feed] = []  # One for each of the graph's inputs.
        self.limits: dict[int, tuple[int, int]] = {}  # Of the values of an input, by its number.
        self.passing: dict[Node, str] = {}  # Nodes whose work a product has done, and the input that they pass on.
        self.unfinished: set[str] = set()  # Tensors whose value already has the work of such later nodes in it.
        # What is known of a buffer: the norm or the product that wrote it.
        self.norms: dict[Buffer, Norm] = {}
        self.projections: dict[Buffer, Any] = {}
        # Rows in E4M3: those with fixed units that their writer offers as well, and those that have been quantised.
        self.offered_codes: dict[View, Codes] = {}  # Whichever form nothing reads in the end is dropped.
        self.known_codes: dict[View, Codes] = {}
        self._rows: dict[Hashable, View] = {}

    def add(self, name: str, job: AnyJob, *results: View, **details: Any) -> tuple[Any, ...]:
        return self.graph.add(name, job, *results, **details)

    def apply(self, node: Node, operator: str, *inputs: Value | None, **attributes: Any) -> Any:
        """Another operator's value, as a step of this node."""
        step = Node(operator, node.name, ("",) * len(inputs), ("",), attributes)
        return self._operators[operator].function(self, step, *inputs, **attributes)

    def rows(self, x: Value, order: Order, dtype: Any = BF16.dtype) -> Any:
        """A view [rows, columns] of x in this order. Its rows start on fragments, at any stride, even 0.

        A constant or a value of the host gets the `dtype`. A tensor keeps its own, and is copied if it lies otherwise.
        """
        if isinstance(x, np.ndarray):
            return table("constant", narrowed(as_matrix(x, order), dtype))
        if isinstance(x, Tensor) and (found := x.rows(order)) is not None:
            return found
        if (key := (_identity(x, order), np.dtype(dtype))) not in self._rows:
            self._rows[key] = self._laid_out(x, order, dtype)
        return self._rows[key]

    def copy(self, x: Value, order: Order, target: Tensor) -> None:
        """Writes x into a tensor of its shape, whose rows in this order start on fragments."""
        if not isinstance(x, Tensor):
            x = Tensor.of(self.rows(x, order), x.shape, order)
        matrices = (each.moved(lambda places: as_matrix(places, order)) for each in (x, target))
        Copier(self.graph, f"copy for {self.node}").copy(*matrices)

    def codes(self, name: str, rows: Any) -> Codes:
        """The rows as a product's operand. Each has a scale of its own."""
        if rows not in self.known_codes:
            self.known_codes[rows] = Codes(*self.add(f"quantize for {name}", Quantization(rows, Conversion(E4M3))))
        return self.known_codes[rows]

    def feed(
        self, port: int, loops: Loops, shape: tuple[int, int], dtype: Any, bounds: Sequence[Bound] = (), **how: Any
    ) -> Any:
        """A new matrix, which the host fills as `Feed` says."""
        self.feeds.append(Feed(port, *loops, tuple(bounds), **how))
        self.graph.inputs.append(new_buffer(self.source.inputs[port].name, shape, dtype))
        return self.graph.inputs[-1]

    def limit(self, port: int, low: int, high: int) -> None:
        """A run is refused unless the input's values lie in this range."""
        earlier = self.limits.get(port, (low, high))
        self.limits[port] = max(low, earlier[0]), min(high, earlier[1])

    def pass_on(self, node: Node, name: str, unfinished: Sequence[str]) -> None:
        self.passing[node] = name
        self.unfinished.update(unfinished)

    def _laid_out(self, x: Input | Mask | Tensor, order: Order, dtype: Any) -> View:
        places = as_matrix(x.places, order)
        shape = len(places), places.shape[1]
        if isinstance(x, Tensor):
            target = new_buffer(f"copy for {self.node}", shape, x.buffer.dtype)
            self.copy(x, order, Tensor.of(target, x.shape, order))
            return target
        if isinstance(x, Input) and x.dtype.kind in "iub":
            raise Refusal("it computes with integers, which serve only as indices and masks: cast them to float first")
        if (loops := loops_of(places)) is None:
            if isinstance(x, Mask):
                raise Refusal("its mask takes the input's elements in an irregular order")
            whole = self.values[self.source.inputs[x.port].name]
            fed = Tensor.of(self.rows(whole, tuple(range(whole.ndim))), whole.shape)
            return self.rows(fed.moved(lambda all_places: all_places.ravel()[x.places]), order)
        if isinstance(x, Input):
            return self.feed(x.port, loops, shape, dtype)
        choices = np.stack([as_matrix(each, order).ravel().astype(np.float32) for each in (x.if_equal, x.otherwise)])
        choices = choices[:, :1] if (choices == choices[:, :1]).all() else choices
        return self.feed(x.port, loops, shape, dtype, table=narrowed(choices, dtype), pivot=x.pivot)


def _identity(x: Input | Mask | Tensor, order: Order) -> Hashable:
    """It is the same for the same matrix, such as the mask that each layer reshapes anew."""
    arrays = [x.places, x.if_equal, x.otherwise] if isinstance(x, Mask) else [x.places]
    matrices = [as_matrix(each, order) for each in arrays]
    owner = x.buffer if isinstance(x, Tensor) else (x.port, x.pivot if isinstance(x, Mask) else x.dtype)
    return owner, matrices[0].shape, *(hashlib.sha256(each.tobytes()).digest() for each in matrices)
