"""What the vector unit does to a strip's sums, in place, on their way to the result."""

from dataclasses import dataclass

from bwgmma.model.linear import HALF_PAIR, PAIR, Pairing
from bwgmma.model.tile.requests import shape
from bwgmma.programs.job import STRIP, address_of, piece, rarely, round_up, state
from bwgmma.programs.linear.plan import LINES, MAX_SLOT, LinearPlan
from bwgmma.programs.vector_job import (
    ADDEND_BF16,
    BY_COLUMN,
    BY_CONSTANT,
    BY_EACH,
    BY_ROW,
    BY_X,
    FACTOR_BF16,
    NEGATE,
    NUMBER,
    ONE,
    PLUS_COLUMN,
    PLUS_EACH,
    PLUS_ROW,
    ROW_NUMBERS,
    X_BF16,
    Y_BF16,
    following,
)

HALF_SLOT = MAX_SLOT // 2
BY_ANGLES = BY_EACH | FACTOR_BF16


@dataclass(kw_only=True)
class LinearFinish(LinearPlan):
    # The modes of the passes that vary, or 0 for one that is left out.
    row_pass: int = state()
    c_pass: int = state(0)
    activation_pass: int = state(0)
    narrows: int = state()
    # The next strip to finish, and its panel.
    row: int = state(0)
    rows: int = state()
    column: int = state(0)
    columns: int = state(0)
    c_column: int = state(0)
    d_at: int = state()
    d_at_stride: int = state()
    # Its places in TMEM.
    sums: int = state(0)
    scratch: int = state()
    lines: int = state(0)
    scales: int = state()

    def begin_finishing(self) -> None:
        self.scratch = self.scratch_first
        self.scales = self.scales_first
        self.d_at = self.d
        self.d_at_stride = self.d_stride
        self.tile.set_convert_to(self.d_format)
        self._plan_passes()

    def _plan_passes(self) -> None:
        """A pass takes one addend, so c needs its own beside a bias. The last pass narrows the result."""
        self.narrows = Y_BF16 if self.d_log == 1 else 0
        self.row_pass = BY_ROW if self.a_scales and not self.is_blocked else 0
        if self.c and self.pairing != Pairing.ROTARY:
            self.c_pass = PLUS_EACH | self.c_bf16 * ADDEND_BF16
        if self.bias:
            self.row_pass |= PLUS_COLUMN
        else:
            self.row_pass |= self.c_pass
            self.c_pass = 0
        narrows = 0 if self.pairing else self.narrows
        if self.activation:
            self.activation_pass = self.activation | BY_X | narrows
        elif self.c_pass:
            self.c_pass |= narrows
        else:
            self.row_pass |= narrows

    def finish_next_strip(self) -> None:
        """Strips are finished in the order of their rows, one panel after another."""
        self.begin_strip()
        self.compute_result()
        self.end_strip()

    def begin_strip(self) -> None:
        self.rows = piece(self.m, self.row, STRIP)
        if rarely(not self.row):
            self._begin_panel()
        self._load_sides()

    def end_strip(self) -> None:
        self._store()
        self.sums = following(self.sums, self.slot, 0, self.scratch_first)
        self.row += STRIP
        if rarely(self.row >= self.m):
            self._end_panel()

    def load_strip(self, place: int, address: int, stride: int, rows: int, columns: int, size_log: int) -> None:
        block = shape(STRIP, round_up(columns, STRIP) << size_log)
        self.load_block(place, address, stride, rows, columns << size_log, width_log=size_log, keep=1, block=block)

    def take_scratch(self) -> None:
        self.scratch = following(self.scratch, self.scratch_size, self.scratch_first, self.numbers_first)

    @property
    def _scales_stay(self) -> bool:
        """Whether all rows' scales fit in their ring, so that the first panel's loads serve the others."""
        return self.m * NUMBER <= self.maxima_first - self.scales_first

    def _begin_panel(self) -> None:
        """Loads the numbers that it has for each of its columns."""
        self.columns = piece(self.n, self.column, self.width)
        self.lines = self.numbers_first + (self.line * LINES if self.column & self.width else 0)
        offset = self.column * NUMBER
        if self.b_scales and not self.is_blocked:
            self.load_numbers(self.lines, address_of(self.b_scales) + offset, self.columns)
        if self.bias:
            self.load_numbers(self.lines + self.line, address_of(self.bias) + offset, self.columns)
        if self.maxima_weights:
            self.load_numbers(self.lines + 2 * self.line, address_of(self.maxima_weights) + offset, self.columns)
        if self.row_pass & BY_ROW and self._scales_stay:
            self.scales = self.maxima_first

    def _end_panel(self) -> None:
        self.row = 0
        self.column += self.width
        self.d_at += self._d_bytes
        if self.split and self.column == self.split:
            self.d_at = self.second_d
            self.d_at_stride = self.second_stride
        self.c_column += self.width
        if self.angle_columns and self.c_column == self.angle_columns:
            self.c_column = 0

    @property
    def _d_bytes(self) -> int:
        """Of a row of the panel's result."""
        return (HALF_PAIR if self.pairing == Pairing.GATED else self.columns) << self.d_log

    def _load_sides(self) -> None:
        """What the strip needs besides its sums."""
        if self.row_pass & BY_ROW:
            self.scales = following(self.scales, ROW_NUMBERS, self.scales_first, self.maxima_first)
            if not (self.column and self._scales_stay):
                self.load_numbers(self.scales, address_of(self.a_scales) + self.row * NUMBER, self.rows)
        if self.c or not self.d_log:
            self.take_scratch()
        if self.c and (self.pairing != Pairing.ROTARY or self.column < self.rotated):
            size_log = 2 - self.c_bf16
            source = address_of(self.c) + self.c_stride * self.row + (self.c_column << size_log)
            self.load_strip(self.scratch, source, self.c_stride, self.rows, self.columns, size_log)

    def compute_result(self) -> None:
        sums = self.sums
        self.set_size(self.rows, self.columns)
        self.scale_and_add()
        if rarely(self.pairing == Pairing.GATED):
            self.tile.set_vector_columns(HALF_PAIR)
        if self.activation:
            self.compute(sums, sums, self.activation_pass)
        if rarely(self.pairing == Pairing.GATED):
            self.compute(sums, sums, BY_EACH | self.narrows, factor=sums + HALF_SLOT)
        if rarely(self.pairing == Pairing.ROTARY):
            self._rotate()
        if rarely(self.maxima):
            self.note_maxima()

    def scale_and_add(self) -> None:
        """The sums go through the vector unit at least once, which flushes subnormals as `model.linear` does."""
        sums = self.sums
        if self.b_scales and not self.is_blocked:
            if rarely(not self.a_scales and self.scale == ONE):
                self.scale_columns_and_add()
                return
            self.compute(sums, sums, BY_COLUMN, factor=self.lines)
        if rarely(self.scale != ONE):
            self.compute(sums, sums, BY_CONSTANT, factor=self.scale)
        if self.row_pass or not (self.b_scales or self.scale != ONE):
            addend = self.lines + self.line if self.bias else self.scratch
            self.compute(sums, sums, self.row_pass, factor=self.scales, addend=addend)
        self._add_c()

    def scale_columns_and_add(self) -> None:
        """Where the columns' scales are the only factor, their pass adds as well."""
        addend = self.lines + self.line if self.bias else self.scratch
        self.compute(self.sums, self.sums, BY_COLUMN | self.row_pass, factor=self.lines, addend=addend)
        self._add_c()

    def _add_c(self) -> None:
        if rarely(self.c_pass):
            self.compute(self.sums, self.sums, self.c_pass, addend=self.scratch)

    def _rotate(self) -> None:
        p = self.sums
        q = p + HALF_SLOT
        cosines = self.scratch
        sines = cosines + HALF_SLOT // 2
        spare = self.scratch + HALF_SLOT
        if self.column < self.rotated:
            self.tile.set_vector_columns(HALF_PAIR)
            self.compute(spare, q, BY_ANGLES | NEGATE, factor=sines)
            self.compute(q, q, BY_ANGLES, factor=cosines)
            self.compute(q, p, BY_ANGLES | PLUS_EACH, factor=sines, addend=q)
            self.compute(p, p, BY_ANGLES | PLUS_EACH, factor=cosines, addend=spare)
            self.tile.set_vector_columns(PAIR)
        if self.narrows:
            self.compute(p, p, Y_BF16)

    def note_maxima(self) -> None:
        mode = (X_BF16 if self.narrows else 0) | (BY_COLUMN if self.maxima_weights else 0)
        place = self.maxima_first + self.row * NUMBER
        self.tile.set_factor(self.lines + 2 * self.line)
        self.tile.set_addend(place)
        self.tile.vector_max(self.sums, place, mode | PLUS_ROW if self.column else mode, magnitude=1)

    def store_maxima(self) -> None:
        self.store_numbers(self.maxima_first, address_of(self.maxima), self.m)

    def _store(self) -> None:
        place = self.sums
        if rarely(not self.d_log):
            place = self.scratch + HALF_SLOT
            self.tile.vector_convert(self.sums, place, 0)
        target = self.d_at + self.d_at_stride * self.row
        self.store_block(place, target, self.d_at_stride, self.rows, self._d_bytes, width_log=max(1, self.d_log))
