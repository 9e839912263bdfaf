"""A job with its data in global memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from bwgmma.model.matrices import pad
from bwgmma.model.tile.isa import FRAGMENT
from bwgmma.model.tile.memory import PAGE, GlobalMemory
from bwgmma.model.tile.requests import Request, issue
from bwgmma.programs.compiler import program_of
from bwgmma.programs.job import Job


def fp32_bits(value: float) -> int:
    """As a word of a record."""
    return int(np.float32(value).view(np.uint32))


class Matrix(NamedTuple):
    """A batch of row-major matrices, each row of which starts on a fragment."""

    address: int
    shape: tuple[int, ...]  # Batch, rows, and bytes from one row to the next.

    @property
    def stride(self) -> int:
        return self.shape[2]

    @property
    def batch_stride(self) -> int:
        return self.shape[1] * self.shape[2]

    def read(self, memory: GlobalMemory) -> np.ndarray:
        return memory.read(self.address, int(np.prod(self.shape))).reshape(self.shape)


@dataclass
class Image:
    """What global memory holds before a job starts."""

    contents: dict[int, np.ndarray] = field(default_factory=dict)
    end: int = PAGE
    programs: dict[type[Job], int] = field(default_factory=dict)

    def reserve(self, shape: tuple[int, ...]) -> Matrix:
        """Room for bytes [batch, rows, bytes]."""
        matrix = Matrix(self.end, (*shape[:2], -(-shape[2] // FRAGMENT) * FRAGMENT))
        self.end += -(-int(np.prod(matrix.shape)) // PAGE) * PAGE
        return matrix

    def place(self, data: np.ndarray) -> Matrix:
        matrix = self.reserve(data.shape)
        self.contents[matrix.address] = pad(data, FRAGMENT, fill=0xFF)  # NaNs, which the tile must not read.
        return matrix

    def place_numbers(self, values: np.ndarray) -> Matrix:
        """One row of any dtype, or one matrix."""
        return self.place(np.ascontiguousarray(values).reshape(1, -1, values.shape[-1]).view(np.uint8))

    def place_job(self, job: Job) -> Request:
        """Its record and its program. Returns the instruction that starts it."""
        program = program_of(type(job))
        at = self.place_numbers(np.array(program.record(job), "<u4")).address
        return issue("run_job", at, self.place_program(type(job)), program.sizes)

    def place_program(self, kind: type[Job]) -> int:
        if kind not in self.programs:
            self.programs[kind] = self.place_numbers(np.array(program_of(kind).words, "<u4")).address
        return self.programs[kind]

    def place_chain(self, jobs: Sequence[Job]) -> Request:
        """Each goes on to the next by itself."""
        start = self.place_job(jobs[-1])
        for job in reversed(jobs[:-1]):
            start = self.place_job(replace(job, next_record=start.rs1, next_program=start.rs2_0, next_sizes=start.rd))
        return start

    def load(self) -> GlobalMemory:
        memory = GlobalMemory([range(PAGE, self.end)])
        for address, data in self.contents.items():
            memory.write(address, data)
        return memory


class Program(NamedTuple):
    start: Request
    image: Image
    result: Matrix
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def requests(self) -> list[Request]:
        """With a wait, which answers when the job has ended."""
        return [self.start, issue("tcgen05_cp_wait")]

    def read_result(self, memory: GlobalMemory) -> np.ndarray:
        return self.result.read(memory).view(self.dtype)[:, :, : self.shape[2]]
