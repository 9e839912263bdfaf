"""Named buffers, and views of them that stand in a job where the golden model takes an array."""

import dataclasses
import enum
import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Buffer:
    """Rows of elements. Each backend decides where it lies, and how far apart its rows are."""

    name: str
    rows: int
    columns: int
    dtype: np.dtype
    is_lasting: bool = False  # It keeps its contents from one run to the next, as a cache does.
    values: np.ndarray | None = None  # Of a table.

    @property
    def row_bytes(self) -> int:
        return self.columns * self.dtype.itemsize

    def whole(self) -> Any:
        return View(self, self.dtype, (self.rows, self.columns), (self.columns, 1))


class Follows(enum.Enum):
    """What the position of a run does to a view's rows."""

    NOTHING = enum.auto()
    START = enum.auto()  # They begin that many rows later.
    END = enum.auto()  # There are that many more.


@dataclass(frozen=True)
class View:
    """Part of a buffer, which slices as an array does. The offset and the strides count elements of dense rows."""

    buffer: Buffer
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    follows: Follows = Follows.NOTHING

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        parts, axes = index if isinstance(index, tuple) else (index,), list(zip(self.shape, self.strides, strict=True))
        offset, kept = self.offset, []
        for part in parts:
            if part is None:
                kept.append((1, 0))
                continue
            size, stride = axes.pop(0)
            chosen = range(size)[part]
            offset += stride * (chosen if isinstance(chosen, int) else chosen.start)
            kept += [] if isinstance(chosen, int) else [(len(chosen), stride * chosen.step)]
        shape, strides = zip(*kept, *axes, strict=True)
        return dataclasses.replace(self, shape=shape, strides=strides, offset=offset)

    @property
    def mT(self) -> Any:
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return dataclasses.replace(self, shape=shape, strides=strides)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, dtype: Any) -> Any:
        """The same bits as another type of the same size."""
        return dataclasses.replace(self, dtype=np.dtype(dtype))

    def rows(self) -> Any:
        """A whole batch of matrices as one, with their rows below each other."""
        return dataclasses.replace(self, shape=(self.shape[0] * self.shape[1], self.shape[2]), strides=self.strides[1:])

    def in_batches(self, *sizes: int) -> Any:
        """A matrix with its rows spread over axes of these sizes."""
        strides = (self.strides[0] * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
        return dataclasses.replace(self, shape=(*sizes, self.shape[1]), strides=(*strides, self.strides[1]))

    def by_head(self, heads: int, size: int) -> Any:
        """[heads, rows, size], from rows in which the heads lie side by side."""
        return dataclasses.replace(self, shape=(heads, len(self), size), strides=(size, *self.strides))

    def following(self, follows: Follows) -> Any:
        return dataclasses.replace(self, follows=follows)

    def at(self, position: int) -> "View":
        shape, offset = list(self.shape), self.offset
        if self.follows is Follows.START:
            offset += position * self.buffer.columns
        elif self.follows is Follows.END:
            shape[-2] += position
        return View(self.buffer, self.dtype, tuple(shape), self.strides, offset)

    def in_bytes(self, pitch: int) -> tuple[int, list[int]]:
        """The offset and the strides, where one row of the buffer starts `pitch` bytes after the last."""
        steps = (divmod(each, max(self.buffer.columns, 1)) for each in (self.offset, *self.strides))
        offset, *strides = (rows * pitch + columns * self.dtype.itemsize for rows, columns in steps)
        return offset, strides

    def within(self, storage: np.ndarray, pitch: int) -> np.ndarray:
        """The array that shares these bytes of the buffer."""
        offset, strides = self.in_bytes(pitch)
        return np.ndarray(self.shape, self.dtype, storage, offset, strides)


def new_buffer(name: str, shape: tuple[int, ...], dtype: Any, **details: Any) -> Any:
    """A view of all of it. The leading axes become its rows."""
    buffer = Buffer(name, math.prod(shape[:-1]), shape[-1], np.dtype(dtype), **details)
    return View(buffer, buffer.dtype, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


def table(name: str, values: np.ndarray) -> Any:
    """A constant, of which a run may use the rows at its position."""
    return new_buffer(name, values.shape, values.dtype, is_lasting=True, values=values)
