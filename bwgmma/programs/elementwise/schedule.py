"""The schedule of elementwise work. `model.elementwise` says what it computes, and `plan` has its words and its layout.

The job goes down one panel after another, so that the numbers for its columns stay in TMEM. A reduction goes along
one strip after another instead.
"""

# ruff: noqa: B020  The loops count in attributes, which the steps read.

from dataclasses import dataclass
from typing import ClassVar

from bwgmma.model.elementwise import REDUCED_AT_ONCE
from bwgmma.model.formats import E4M3
from bwgmma.model.tile.vector_modes import Operand
from bwgmma.model.vector_constants import Reduction
from bwgmma.programs.elementwise.plan import RING_ROWS, Instruction, Place, Transfer
from bwgmma.programs.job import STEP, STRIP, Address, piece, round_up, state
from bwgmma.programs.vector_job import NUMBER, PLUS_ROW, VectorJob

FEW_ROWS = 4  # Up to here, half of a chunk is too little work to hide the unit's latency.


@dataclass(kw_only=True)
class ElementwiseJob(VectorJob):
    """Each plan has a subclass, which gives it the tables, and an address for each load and each store."""

    loads: ClassVar[tuple[Transfer, ...]]
    instructions: ClassVar[tuple[Instruction, ...]]
    reductions: ClassVar[tuple[Instruction, ...]]
    stores: ClassVar[tuple[Transfer, ...]]

    reduced: Address = 0  # Gets a reduction's results.
    rows: int
    columns: int
    width: int
    reduction: int

    # The chunk that the job has reached.
    row: int = state()
    strip_rows: int = state()
    column: int = state()
    count: int = state()
    totals: int = state(0)  # The place of the strip's, in a reduction.
    turn: int = state(0)  # All ones in the second frame.

    def run(self) -> None:
        if self.reduction:
            for self.row in range(0, self.rows, STRIP):
                for self.column in range(0, self.columns, self.width):
                    self._chunk()
                self.store_numbers(self.totals, self.reduced + self.row * NUMBER, self.strip_rows)
        else:
            for self.column in range(0, self.columns, self.width):
                for self.row in range(0, self.rows, STRIP):
                    self._chunk()

    def _chunk(self) -> None:
        self.strip_rows = piece(self.rows, self.row, STRIP)
        self.count = piece(self.columns, self.column, self.width)
        for load in self.loads:
            self._load(load)
        self.tile.set_vector_rows(self.strip_rows)
        # Each instruction is issued in halves, so that one half's results drain while the unit works on the other.
        half = round_up(self.width // 2, STEP) if self.rows > FEW_ROWS else self.width
        for instruction in self.instructions:
            self._issue(instruction, 0, min(self.count, half))
            if half < self.width and self.count > half:
                self._issue(instruction, half, self.count - half)
        for instruction in self.reductions:
            self._reduce(instruction, 0, min(self.count, REDUCED_AT_ONCE))
            if self.count > REDUCED_AT_ONCE:
                self._reduce(instruction, REDUCED_AT_ONCE, self.count - REDUCED_AT_ONCE)
        for store in self.stores:
            self._store(store)
        self.turn = ~self.turn

    def _at(self, place: Place, column: int) -> int:
        return place.first + column * place.column_bytes + (self.turn & place.to_second)

    def _chunk_of(self, transfer: Transfer) -> int:
        return getattr(self, transfer.field) + transfer.stride * self.row + (self.column << transfer.size_log)

    def _load(self, load: Transfer) -> None:
        place = self._at(load.place, 0)
        size = self.count << load.size_log
        if load.kind == Operand.EACH:
            source = self._chunk_of(load)
            self.load_block(place, source, load.stride, self.strip_rows, size, width_log=load.size_log, keep=1)
        elif load.kind == Operand.ROW:
            self.load_numbers(place, getattr(self, load.field) + self.row * NUMBER, self.strip_rows)
        elif self.reduction or self.row < 2 * STRIP:  # Later strips find them in their frame.
            source = getattr(self, load.field) + (self.column << load.size_log)
            self.load_block(place, source, 0, 1, size, height_log=0)

    def _store(self, store: Transfer) -> None:
        place = self._at(store.place, 0)
        size = self.count << store.size_log
        width_log = max(store.size_log, 1)
        self.store_block(place, self._chunk_of(store), store.stride, self.strip_rows, size, width_log=width_log)

    def _issue(self, instruction: Instruction, column: int, count: int) -> None:
        x = self._at(instruction.x, column)
        y = self._at(instruction.y, column)
        self.tile.set_vector_columns(count)
        self.tile.set_factor(self._at(instruction.factor, column))
        self.tile.set_addend(self._at(instruction.addend, column))
        if instruction.converts:
            self.tile.set_convert_to(E4M3.port_code)
            self.tile.vector_convert(x, y, instruction.mode)
        else:
            self.tile.vector_map(x, y, instruction.mode)

    def _reduce(self, instruction: Instruction, column: int, count: int) -> None:
        x = self._at(instruction.x, column)
        self.totals = instruction.y.first + self.row % RING_ROWS * NUMBER
        mode = instruction.mode | PLUS_ROW if column or self.column else instruction.mode
        self.tile.set_vector_columns(count)
        self.tile.set_factor(self._at(instruction.factor, column))
        self.tile.set_addend(self.totals)
        if self.reduction == Reduction.SUM:
            self.tile.vector_sum(x, self.totals, mode)
        else:
            self.tile.vector_max(x, self.totals, mode, magnitude=self.reduction == Reduction.MAGNITUDE)
