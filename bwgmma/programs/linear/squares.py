"""Linear layers that also sum their result's rows, or their squares, which saves the norm behind them a sweep."""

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
class _SummingJob(LinearJob):
    def add_to_sums(self, first: int, mode: int) -> None:
        """Each panel's sum starts from that of the panel before."""
        place = first + self.row * NUMBER
        mode |= X_BF16 if self.narrows else 0
        self.tile.set_addend(place)
        self.tile.vector_sum(self.sums, place, mode | PLUS_ROW if self.column else mode)


@dataclass(kw_only=True)
class LinearWithSumsJob(_SummingJob):
    """`maxima` gets the rows' sums instead."""

    def note_maxima(self) -> None:
        self.add_to_sums(self.maxima_first, 0)


@dataclass(kw_only=True)
class LinearWithSquaresJob(_SummingJob):
    """It needs `maxima` too."""

    squares: Address

    def run(self) -> None:
        self.begin()
        self.run_panels()
        self.store_numbers(self._squares_first, self.squares, self.m)

    def finish_next_strip(self) -> None:
        self.begin_strip()
        self.compute_result()
        self.add_to_sums(self._squares_first, BY_X)
        self.end_strip()

    @property
    def _squares_first(self) -> int:
        return self.maxima_first + MAX_ROWS_WITH_SQUARES * NUMBER
