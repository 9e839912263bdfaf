"""What the host does around a network's graph. It moves and picks elements, and does no arithmetic on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bwgmma import arguments
from bwgmma.graph.graph import Graph
from bwgmma.model.formats import format_of


class Port(NamedTuple):
    """An input or an output as the network's file declares it. Its elements lie in C order."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    limits: tuple[int, int] | None = None  # The least and the largest value that an input may hold.


class Bound(NamedTuple):
    """An element of a feed is 0 unless `0 <= start + sum(counter * step) < size`, with a step for each loop."""

    start: int
    steps: tuple[int, ...]
    size: int


@dataclass(frozen=True, eq=False)
class Feed:
    """How the host fills one of a graph's inputs, in C order, from the port with the number `port`.

    Nested loops, the outermost first, visit the port's elements x at `offset + sum(counter * stride)`. Each gives:

    - without a `table`, x itself, rounded to FP32 and then to the view's type, both to nearest even;
    - with a `table` and no `pivot`, the table's row x, counted from the end if x is negative;
    - with both, an element of the table's row 0 if x equals the pivot, and otherwise of row 1. The n-th visit takes the
      column n modulo the table's width.
    """

    port: int
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    bounds: tuple[Bound, ...] = ()  # Only without a table, like the next.
    gap: tuple[int, int] = (1, 0)  # After each so many elements come so many zeros.
    table: np.ndarray | None = None  # In the view's type.
    pivot: int | None = None

    def values(self, array: np.ndarray) -> np.ndarray:
        x = array.ravel().take(walk(self.offset, self.sizes, self.strides).ravel(), mode="clip")
        if self.table is None:
            x[~self.is_inside().ravel()] = 0
            with np.errstate(over="ignore"):
                return np.pad(x.astype(np.float32).reshape(-1, self.gap[0]), [(0, 0), (0, self.gap[1])])
        if self.pivot is None:
            return self.table[x]
        return np.where(x.reshape(-1, self.table.shape[1]) == self.pivot, *self.table)

    def is_inside(self) -> np.ndarray:
        """For each visit, whether all bounds hold."""
        inside = np.ones(self.sizes or 1, bool)
        for start, steps, size in self.bounds:
            places = walk(start, self.sizes, steps)
            inside &= (places >= 0) & (places < size)
        return inside


def walk(start: int, sizes: Sequence[int], steps: Sequence[int]) -> np.ndarray:
    """`start + sum(counter * step)` in nested loops of these sizes. It has at least one axis."""
    places = np.array(start)
    for size, step in zip(sizes, steps, strict=True):
        places = np.add.outer(places, np.arange(size) * step)
    return np.atleast_1d(places)


@dataclass(frozen=True)
class Interface:
    """It has a feed for each of the graph's inputs, and an output for each of the graph's.

    The view of an output, read in C order whatever its own shape, gives the port's elements in BF16 or FP32.
    """

    inputs: tuple[Port, ...]
    feeds: tuple[Feed, ...]
    outputs: tuple[Port, ...]

    def checked(self, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        """An array for each input, in its port's type."""
        names = [port.name for port in self.inputs]
        if not isinstance(inputs, Mapping):
            raise TypeError(f"the inputs must be a dict from their names to arrays: {', '.join(map(repr, names))}")
        if unknown := [name for name in inputs if name not in names]:
            raise ValueError(f"the network has no input {unknown[0]!r}, only {', '.join(map(repr, names))}")
        if missing := [name for name in names if name not in inputs]:
            raise ValueError(f"the network also needs the input {', '.join(map(repr, missing))}")
        return [_checked(port, inputs[port.name]) for port in self.inputs]

    def fed(self, graph: Graph, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        """The values of the graph's inputs."""
        arrays = self.checked(inputs)
        return [
            feed.values(arrays[feed.port]).astype(view.dtype, copy=False).reshape(view.shape)
            for feed, view in zip(self.feeds, graph.inputs, strict=True)
        ]

    def named(self, outputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """The network's outputs, from the graph's."""
        with np.errstate(over="ignore"):
            return {
                port.name: values.astype(port.dtype, order="C").reshape(port.shape)
                for port, values in zip(self.outputs, outputs, strict=True)
            }


def _checked(port: Port, value: Any) -> np.ndarray:
    name = f"the input {port.name!r}"
    array = arguments.array(name, value)
    if array.shape != port.shape:
        raise ValueError(f"{name} must have the shape {port.shape}, not {array.shape}")
    if port.dtype.kind not in "iub":
        if array.dtype.kind != "f" and (array.dtype.kind in "iub" or not format_of(array.dtype)):
            raise TypeError(f"{name} must hold floating-point numbers, not {array.dtype}")
        with np.errstate(over="ignore"):
            return array.astype(port.dtype, copy=False)
    if array.dtype.kind not in "iub":
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    low, high = (
        (0, 1) if port.dtype.kind == "b" else port.limits or (np.iinfo(port.dtype).min, np.iinfo(port.dtype).max)
    )
    for extreme in map(int, (array.min(), array.max())):
        if not low <= extreme <= high:
            raise ValueError(f"{name} must hold values from {low} to {high}, not {extreme}")
    return array.astype(port.dtype, copy=False)
