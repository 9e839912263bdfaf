"""A program with its data in global memory."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bwgmma.model.tile.isa import FRAGMENT
from bwgmma.model.tile.memory import PAGE, GlobalMemory
from bwgmma.model.tile.requests import Request
from bwgmma.programs.schedule import Schedule, Slots


class Matrix(NamedTuple):
    """A batch of row-major matrices, in tiles of `height` rows and `width` bytes."""

    address: int
    shape: tuple[int, ...]  # Batch, rows, bytes.
    height: int
    width: int

    def tile(self, batch: int, row: int, column: int) -> int:
        return self.address + (batch * self.shape[1] + row * self.height) * self.shape[2] + column * self.width

    def fetch(self, schedule: Schedule, slots: Slots, batch: int, row: int, column: int) -> int:
        """The local address of a tile, which is copied in unless it is still there."""
        address = self.tile(batch, row, column)
        local, is_new = slots.take(address)
        if is_new:
            schedule.copy_in(local, address, self.height, self.width, self.shape[2])
        return local

    def store(self, schedule: Schedule, local: int, batch: int, row: int, column: int) -> None:
        schedule.copy_out(local, self.tile(batch, row, column), self.height, self.width, self.shape[2])

    def read(self, memory: GlobalMemory) -> np.ndarray:
        return memory.read(self.address, int(np.prod(self.shape))).reshape(self.shape)


@dataclass
class Image:
    """What global memory holds before a program starts."""

    contents: dict[int, np.ndarray] = field(default_factory=dict)
    end: int = PAGE

    def reserve(self, shape: tuple[int, ...], height: int, width: int) -> Matrix:
        """Room for bytes [batch, rows, bytes], filled up to whole tiles."""
        assert width % FRAGMENT == 0
        padded = (shape[0], -(-shape[1] // height) * height, -(-shape[2] // width) * width)
        matrix = Matrix(self.end, padded, height, width)
        self.end += -(-int(np.prod(padded)) // PAGE) * PAGE
        return matrix

    def place(self, data: np.ndarray, height: int, width: int) -> Matrix:
        matrix = self.reserve(data.shape, height, width)
        self.contents[matrix.address] = np.pad(
            data, [(0, x - y) for x, y in zip(matrix.shape, data.shape, strict=True)]
        )
        return matrix

    def load(self) -> GlobalMemory:
        memory = GlobalMemory([range(PAGE, self.end)])
        for address, data in self.contents.items():
            memory.write(address, data)
        return memory


class Program(NamedTuple):
    requests: list[Request]
    image: Image
    result: Matrix
    shape: tuple[int, ...]
    dtype: np.dtype

    def read_result(self, memory: GlobalMemory) -> np.ndarray:
        return self.result.read(memory).view(self.dtype)[:, : self.shape[1], : self.shape[2]]
