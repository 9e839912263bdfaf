"""What stands for an ONNX tensor during the import: a numpy array for a constant, or one of the classes here.

Each class has an array `places` in the tensor's shape, which says where every element lies. So an operator that only
moves elements applies numpy's own function to that array, and costs the tile nothing.

An *order* lists a tensor's axes from the outermost to the innermost. The last makes the columns of a matrix, and the
others its rows: (0, 2, 3, 1) is channels last.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from bwgmma.graph.buffers import Buffer, View
from bwgmma.model.formats import BF16
from bwgmma.model.tile.constants import FRAGMENT
from bwgmma.networks.onnx.nodes import Refusal, Shape

Order = tuple[int, ...]
APART = 1 << 40  # The distance in `places` between rows with a gap. No stride then seems to lead across one.


class Loops(NamedTuple):
    """The places `offset + sum(counter * stride)`, with the outermost loop first."""

    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Placed:
    places: np.ndarray

    @property
    def shape(self) -> Shape:
        return self.places.shape

    @property
    def ndim(self) -> int:
        return self.places.ndim

    def moved(self, move: Callable[[np.ndarray], Any]) -> Any:
        return dataclasses.replace(self, places=np.asarray(move(self.places)))


@dataclass(frozen=True, eq=False)
class Input(Placed):
    """Elements of the network's input number `port`. The host lays them out when an operator asks for their rows."""

    port: int
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Mask(Placed):
    """Each element is one of two constants, depending on whether its element of an input equals the `pivot`."""

    port: int
    pivot: int
    if_equal: np.ndarray
    otherwise: np.ndarray

    def moved(self, move: Callable[[np.ndarray], Any]) -> Any:
        places, if_equal, otherwise = (np.asarray(move(each)) for each in (self.places, self.if_equal, self.otherwise))
        return Mask(places, self.port, self.pivot, if_equal, otherwise)


@dataclass(frozen=True, eq=False)
class Tensor(Placed):
    """Elements of a buffer of the graph. A place is `row * pitch + column`."""

    buffer: Buffer

    @classmethod
    def of(cls, rows: View, shape: Shape, order: Order | None = None) -> "Tensor":
        """The tensor that lies in this matrix in this order, by default its own."""
        order, buffer = tuple(range(len(shape))) if order is None else order, rows.buffer
        first, stride = (_place(buffer, each) for each in (rows.offset, rows.strides[0]))
        places = grid(len(rows), rows.shape[1], stride)
        places = places + first if first else places
        return cls(places.reshape([shape[axis] for axis in order]).transpose(np.argsort(order)), buffer)

    def __getitem__(self, index: Any) -> "Tensor":
        return Tensor(self.places[index], self.buffer)

    @property
    def pitch(self) -> int:
        return _place(self.buffer, self.buffer.columns)

    @property
    def alignment(self) -> int:
        """The tile's rows start at multiples of so many elements."""
        return FRAGMENT // self.buffer.dtype.itemsize

    def can_step(self, strides: Any) -> Any:
        """Whether a job's rows can be so far apart."""
        return (strides >= 0) & (strides % self.alignment == 0) & (strides % self.pitch < self.buffer.columns)

    def view(self, loops: Loops) -> Any:
        offset, *strides = (
            each // self.pitch * self.buffer.columns + each % self.pitch for each in (loops.offset, *loops.strides)
        )
        return View(self.buffer, self.buffer.dtype, loops.sizes, tuple(strides), offset)

    def rows(self, order: Order) -> Any:
        """The matrix in this order, or None unless the tile can use it where it lies."""
        places = as_matrix(self.places, order)
        down, across = loops_of(places[:, 0]), loops_of(places[0])
        if not (down and across) or len(down.sizes) > 1 or across.strides not in ((), (1,)):
            return None
        [stride] = down.strides or [self.pitch]
        if not self.can_step(stride) or down.offset % self.alignment or (np.diff(places) != 1).any():
            return None
        return self.view(Loops(down.offset, places.shape, (stride, 1)))

    def elements(self) -> Any:
        """A view that has the elements in C order, or None if strides cannot lead to them. Only the host can use it."""
        loops = loops_of(self.places)
        if loops is None or any(stride < 0 or stride % self.pitch >= self.buffer.columns for stride in loops.strides):
            return None
        return self.view(loops if loops.sizes else Loops(loops.offset, (1,), (1,)))


Value = np.ndarray | Input | Mask | Tensor


def moved(x: Value, move: Callable[[np.ndarray], Any]) -> Any:
    """`move` may rearrange, repeat and drop the elements of an array, whatever they are."""
    return np.asarray(move(x)) if isinstance(x, np.ndarray) else x.moved(move)


def broadcast(x: Value, shape: Shape) -> Any:
    return x if x.shape == shape else moved(x, lambda array: np.broadcast_to(array, shape))


def fits(shape: Shape, full: Shape) -> bool:
    """Whether the one broadcasts to the other."""
    return len(shape) <= len(full) and all(a in (1, b) for a, b in zip(shape[::-1], full[::-1], strict=False))


def narrowed(values: np.ndarray, dtype: Any = BF16.dtype) -> np.ndarray:
    """A constant as BF16 or FP32. What is finite stays so, as does the lowest number that masks add."""
    largest, wide = float(ml_dtypes.finfo(dtype).max), values.astype(np.float32)
    return np.where(np.isfinite(values), wide.clip(-largest, largest), wide).astype(dtype, order="C")


def order_of(x: Value, last: int | None = None) -> Order:
    """The order in which it lies, but with the axis `last` innermost if that is given."""
    axes = list(range(x.ndim))
    if isinstance(x, Tensor):
        steps = steps_of(x.places)
        axes.sort(key=lambda axis: -abs(steps[axis] or math.inf))
        if x.buffer.columns == 1 and 1 in x.shape:  # The only column is an axis of one element.
            axes.sort(key=lambda axis: x.shape[axis] == 1)
    return tuple(axes if last is None else sorted(axes, key=lambda axis: axis == last % x.ndim))


def steps_of(places: np.ndarray) -> list[int]:
    """From the first element to the next along each axis, or 0 if the axis has no other."""
    return [int(places[(0,) * n + (1 % size, ...)].flat[0] - places.flat[0]) for n, size in enumerate(places.shape)]


def as_matrix(array: np.ndarray, order: Order) -> np.ndarray:
    return array.transpose(order).reshape(-1, array.shape[order[-1]] if order else 1)


def constant(name: str, x: Value) -> np.ndarray:
    if not isinstance(x, np.ndarray):
        raise Refusal(f"its {name} must be a constant")
    return x


def along(x: Value, shape: Shape, axis: int) -> np.ndarray | None:
    """A float32 number for each index of the axis, if x is a constant that varies along no other axis of the shape."""
    if not isinstance(x, np.ndarray) or x.ndim > len(shape):
        return None
    sizes, axis = (1,) * (len(shape) - x.ndim) + x.shape, axis % len(shape)
    return (
        np.broadcast_to(x.ravel(), shape[axis]).astype(np.float32)
        if x.size == sizes[axis] in (1, shape[axis])
        else None
    )


def loops_of(places: np.ndarray) -> Loops | None:
    """The fewest that visit these places in C order, if any do."""
    starts, sizes, strides = places.ravel(), [], []
    while len(starts) > 1:
        steps = np.diff(starts, append=starts[-1] + starts[1] - starts[0] + 1)
        size = int(np.argmax(steps != steps[0])) + 1
        if len(starts) % size or (steps.reshape(-1, size)[:, :-1] != steps[0]).any():
            return None
        sizes.insert(0, size)
        strides.insert(0, int(steps[0]))
        starts = starts[::size]
    return Loops(int(starts[0]), tuple(sizes), tuple(strides))


@functools.lru_cache(maxsize=8)  # The layers of a network repeat a few shapes.
def grid(rows: int, columns: int, stride: int) -> np.ndarray:
    places = np.add.outer(np.arange(rows) * stride, np.arange(columns))
    places.flags.writeable = False
    return places


def _place(buffer: Buffer, offset: int) -> int:
    row, column = divmod(offset, buffer.columns)
    return row * (APART if buffer.row_bytes % FRAGMENT else buffer.columns) + column
