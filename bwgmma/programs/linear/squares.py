"""A linear layer that also sums the squares of its result's rows, which saves the RMSNorm behind it a sweep."""

from dataclasses import dataclass

from bwgmma.graph.graph import Maxima
from bwgmma.programs.job import Address
from bwgmma.programs.linear.schedule import LinearJob
from bwgmma.programs.vector_job import BY_X, NUMBER, PLUS_ROW, X_BF16

MAX_ROWS_WITH_SQUARES = 160  # They share the room of the maxima.


def has_squares(maxima: Maxima | None) -> bool:
    """Whether the layer fills the second row of their view, as the norm would like."""
    return bool(maxima and len(maxima.view) > 1 and maxima.view.shape[1] <= MAX_ROWS_WITH_SQUARES)


@dataclass(kw_only=True)
class LinearWithSquaresJob(LinearJob):
    """It needs `maxima` too. Each panel's sum starts from that of the panel before."""

    squares: Address

    def run(self) -> None:
        self.begin()
        self.run_panels()
        self.store_numbers(self._squares_first, self.squares, self.m)

    def finish_next_strip(self) -> None:
        self.begin_strip()
        self.compute_result()
        place = self._squares_first + self.row * NUMBER
        mode = BY_X | X_BF16 if self.narrows else BY_X
        self.tile.set_addend(place)
        self.tile.vector_sum(self.sums, place, mode | PLUS_ROW if self.column else mode)
        self.end_strip()

    @property
    def _squares_first(self) -> int:
        return self.maxima_first + MAX_ROWS_WITH_SQUARES * NUMBER
