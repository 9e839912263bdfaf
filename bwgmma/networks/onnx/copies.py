"""Moving a tensor's elements on the tile, where no view of them will do. Every tensor here is a matrix.

A copy moves only rows that start on fragments. What it cannot do takes a transposition, which makes rows of columns.
"""

import itertools

import numpy as np

from bwgmma.graph.buffers import new_buffer
from bwgmma.graph.graph import Graph
from bwgmma.graph.jobs import AnyJob, Transposition
from bwgmma.model.elementwise import copy_of
from bwgmma.networks.onnx.nodes import Refusal
from bwgmma.networks.onnx.values import Tensor

MAX_JOBS = 4096  # For one tensor.
MATRIX = 0, 1


class Copier:
    def __init__(self, graph: Graph, name: str) -> None:
        self._graph, self._name, self._jobs = graph, name, 0

    def copy(self, x: Tensor, target: Tensor) -> None:
        """Each of the target's rows must lie in one piece, which starts on a fragment."""
        steps = np.diff(x.places)
        firsts = np.flatnonzero(np.append(True, (steps != 1).any(axis=0)))
        if not (firsts % x.alignment).any() and not (x.places[:, firsts] % x.alignment).any():
            for start, stop in itertools.pairwise([*firsts, None]):
                self._copy_rows(x[:, start:stop], target[:, start:stop])
        elif (steps == steps[:1, :1]).all() and x.can_step(steps[:1, :1]).all():
            self._copy_columns(x, target)
        else:
            for rows in self._strips(x, target):
                turned = self._new(x[rows].shape[::-1], x)
                self._copy_columns(x[rows].moved(np.transpose), turned)
                self._add(Transposition(turned.rows(MATRIX)), target[rows])

    def _copy_rows(self, x: Tensor, target: Tensor) -> None:
        for rows in self._strips(x[:, :1], target):
            self._add(copy_of(x[rows].rows(MATRIX)), target[rows])

    def _copy_columns(self, x: Tensor, target: Tensor) -> None:
        """Each row of x is a column of its buffer. Those that start in the same row of it are transposed together."""
        starts = x.places[:, 0]
        for row in np.unique(starts // x.pitch):
            some = np.flatnonzero(starts // x.pitch == row)
            first = starts[some].min() // x.alignment * x.alignment
            wanted = starts[some] - first
            downwards = x.places[some[0]] - wanted[0]
            block = Tensor(np.add.outer(downwards, np.arange(wanted.max() + 1)), x.buffer).rows(MATRIX)
            if np.array_equal(wanted, np.arange(block.shape[1])) and target[some].rows(MATRIX) is not None:
                self._add(Transposition(block), target[some])
            else:
                self._add(Transposition(block), turned := self._new(block.shape[::-1], x))
                self._copy_rows(turned[wanted], target[some])

    def _strips(self, x: Tensor, target: Tensor) -> list[np.ndarray]:
        """Few sets of rows, through each of which both tensors step evenly. They follow each other, or take turns."""
        rows = np.arange(len(x.places))
        strips = _even_runs(x, target, rows)
        if 1 < (period := len(strips[0])) < len(strips):
            in_turns = [run for first in range(period) for run in _even_runs(x, target, rows[first::period])]
            return min(strips, in_turns, key=len)
        return strips

    def _new(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        return Tensor.of(new_buffer(self._name, shape, like.buffer.dtype), shape)

    def _add(self, job: AnyJob, target: Tensor) -> None:
        self._jobs += 1
        if self._jobs > MAX_JOBS:
            raise Refusal(f"bringing its input into the order that it needs would take more than {MAX_JOBS:,} jobs")
        self._graph.add(self._name, job, target.rows(MATRIX))


def _even_runs(x: Tensor, target: Tensor, rows: np.ndarray) -> list[np.ndarray]:
    reads, writes = np.diff(x.places[rows], axis=0), np.diff(target.places[rows, 0])
    is_even = (reads == reads[:, :1]).all(axis=1) & x.can_step(reads[:, 0]) & target.can_step(writes)
    starts, last = [0], None
    for row, (can_join, *step) in enumerate(
        zip(is_even.tolist(), reads[:, 0].tolist(), writes.tolist(), strict=True), 1
    ):
        if can_join and last in (None, step):
            last = step
        else:
            starts.append(row)
            last = None
    return np.split(rows, starts[1:])
