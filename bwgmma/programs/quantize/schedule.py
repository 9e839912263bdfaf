"""The schedule of quantisation, which the sequencer runs. `model.quantization` says what it computes.

A row may be longer than TMEM, so a strip of 16 rows is swept several times, a chunk of columns at a time: for a norm's
sums, for the maxima, and for the codes. The chunks take turns in a ring of three quarters of TMEM.
"""

from dataclasses import dataclass

from bwgmma.model.formats import E4M3
from bwgmma.model.quantization import SUMMED_AT_ONCE
from bwgmma.model.tile.requests import shape
from bwgmma.model.vector_constants import MOST_COLUMNS, Function
from bwgmma.programs.gemm.schedule import STEP_LOG, STRIP, STRIP_LOG
from bwgmma.programs.job import address_of, pieces
from bwgmma.programs.vector_job import (
    BY_COLUMN,
    BY_CONSTANT,
    BY_EACH,
    BY_ROW,
    BY_X,
    MINUS,
    NEGATE,
    ONE,
    PLUS_COLUMN,
    PLUS_CONSTANT,
    PLUS_EACH,
    PLUS_ROW,
    ROW_VALUES,
    SMALLEST_NORMAL,
    TWO,
    X_BF16,
    VectorJob,
)

STEP, RECIPROCAL, RSQRT = Function.STEP, Function.RECIPROCAL, Function.RSQRT
FP32_CHUNK_LOG = 6  # Of the bytes for each column.


@dataclass(kw_only=True)
class Quantize(VectorJob):
    """Strides count bytes. All numbers but x are FP32. For an optional array, address 0 means none, and 1 one at 0.

    One scale for all rows takes two jobs: one without `codes`, and one with the first one's scales as `shared`.
    It needs 8 KiB of TMEM; with a norm, 32.
    """

    x: int
    codes: int
    scales: int  # [groups][rows]
    x_stride: int
    codes_stride: int
    scales_stride: int = 0
    rows: int
    columns: int
    group: int  # The columns that share a scale.
    x_bf16: int = 0
    format: int = E4M3.port_code
    inverse_largest: int  # 1 over the format's largest number.
    rounding: int = 0
    seed: int = 0
    random_row: int = 0  # The offset of the random bits, over 32.
    weight: int = 0  # A norm's.
    bias: int = 0  # With it the norm is a LayerNorm.
    epsilon: int = 0
    inverse_columns: int = 0
    shared: int = 0
    maxima: int = 0  # Of x times any weight, if `Linear` has found them. It takes whole rows, and no bias.
    tmem_bytes: int

    def run(self) -> None:
        self._plan()
        self.row = 0
        while self.row < self.rows:
            self.height = min(self.rows - self.row, STRIP)
            self.x_strip = self.x + self.x_stride * self.row
            if self.weight:
                if self.bias:
                    self._find_means()
                self._find_roots()
            self.first = 0
            self.scales_at = self.scales + (self.row << 2)
            while self.first < self.columns:
                self.end = min(self.first + self.group, self.columns)
                self._find_scales()
                if self.codes:
                    self._find_factors()
                    self._convert()
                self.first = self.end
                self.scales_at += self.scales_stride
            self.row += STRIP

    def _plan(self) -> None:
        """The last quarter has two buffers each of codes and of a norm's weights and biases, and the rows' numbers."""
        quarter = min(self.tmem_bytes >> 2, SUMMED_AT_ONCE << FP32_CHUNK_LOG)
        self.width = quarter >> FP32_CHUNK_LOG
        self.ring_at = 0
        self.ring_end = self.codes_at = quarter * 3
        self.codes_toggle = quarter >> 2
        self.lines_at = self.codes_at + (quarter >> 1)
        self.lines_toggle = quarter >> 3
        self.means = self.lines_at + (quarter >> 2)
        self.residues = self.means + ROW_VALUES
        self.roots = self.residues + ROW_VALUES
        self.largest = self.roots + ROW_VALUES
        self.found = self.largest + ROW_VALUES
        self.factors = self.found + ROW_VALUES
        self.spare = self.factors + ROW_VALUES
        self.x_mode = X_BF16 if self.x_bf16 else 0
        self.pitch = pieces(self.columns, STEP_LOG)
        self.tile.set_convert_to(self.format)
        self.tile.set_rounding(self.rounding)
        self.tile.set_seed(self.seed)

    def _take(self, size: int) -> int:
        if self.ring_at + size > self.ring_end:
            self.ring_at = 0
        self.ring_at += size
        return self.ring_at - size

    def _load(self, address: int, stride: int, size_log: int) -> None:
        """The `count` columns from `column` on. `chunk` then says where they are."""
        row_bytes = pieces(self.count, STEP_LOG) << STEP_LOG + size_log
        self.chunk = self._take(row_bytes << STRIP_LOG)
        self.tile.set_load_stride(stride)
        self.tile.set_tile_height(STRIP_LOG)
        self.tile.set_tile_width(size_log)
        self.tile.set_extent(shape(self.height, self.count << size_log))
        self.tile.load_tiles(self.chunk, address + (self.column << size_log), shape(STRIP, row_bytes), keep=1)
        self.tile.set_vector_rows(self.height)
        self.tile.set_vector_columns(self.count)

    def _load_x(self) -> None:
        self._load(self.x_strip, self.x_stride, 2 - self.x_bf16)
        self.mode = self.x_mode

    def _widen(self, mode: int) -> None:
        """Into a chunk of FP32. Neither has more than a third of the ring, so they never overlap."""
        result = self._take(pieces(self.count, STEP_LOG) << STEP_LOG + FP32_CHUNK_LOG)
        self.tile.vector_map(self.chunk, result, self.mode | mode)
        self.chunk = result
        self.mode = 0

    def _add_to_rows(self, numbers: int) -> None:
        self.tile.set_addend(numbers)
        self._widen(PLUS_ROW)

    def _turn_to_rows(self) -> None:
        """What follows works on a number for each row."""
        self.tile.set_vector_rows(1)
        self.tile.set_vector_columns(self.height)

    def _load_for_sum(self) -> None:
        self.count = min(self.columns - self.column, SUMMED_AT_ONCE)
        self._load_x()

    def _add_to_sums(self, sums: int, mode: int) -> None:
        self.tile.set_addend(sums)
        self.tile.vector_sum(self.chunk, sums, mode | PLUS_ROW if self.column else mode)
        self.column += self.count

    def _find_means(self) -> None:
        """`means` and `residues` add up to minus each row's mean. `spare` has minus its first element meanwhile."""
        self.column = 0
        while self.column < self.columns:
            self._load_for_sum()
            if not self.column:
                self.tile.set_vector_columns(1)
                self.tile.vector_sum(self.chunk, self.spare, self.mode | NEGATE)
                self.tile.set_vector_columns(self.count)
            self._add_to_rows(self.spare)
            self._add_to_sums(self.residues, 0)
        self._turn_to_rows()
        self.tile.set_factor(self.inverse_columns | MINUS)
        self.tile.vector_map(self.residues, self.residues, BY_CONSTANT)
        self.tile.set_addend(self.spare)
        self.tile.vector_map(self.residues, self.means, PLUS_EACH)
        self.tile.vector_map(self.means, self.spare, NEGATE | PLUS_EACH)
        self.tile.vector_map(self.residues, self.residues, PLUS_EACH)

    def _find_roots(self) -> None:
        """`roots` gets the factors that bring the rows' mean squares to 1, and `residues` are multiplied by them."""
        self.column = 0
        while self.column < self.columns:
            self._load_for_sum()
            if self.bias:
                self._add_to_rows(self.means)
            self._add_to_sums(self.roots, self.mode | BY_X)
        self._turn_to_rows()
        self.tile.set_factor(self.inverse_columns)
        self.tile.set_addend(self.epsilon)
        self.tile.vector_map(self.roots, self.roots, BY_CONSTANT | PLUS_CONSTANT)
        if self.bias:
            self.tile.set_addend(self.roots)
            self.tile.vector_map(self.residues, self.roots, BY_X | NEGATE | PLUS_EACH)
        self.tile.vector_map(self.roots, self.roots, RSQRT)
        if self.bias:
            self.tile.set_factor(self.roots)
            self.tile.vector_map(self.residues, self.residues, BY_EACH)

    def _load_normed(self) -> None:
        """With a bias the norm is done here. Otherwise `mode` asks for the weights, and the scales get `roots`."""
        self._load_x()
        if not self.weight:
            return
        self.lines_at ^= self.lines_toggle
        self._load_numbers(self.lines_at, self.weight + (self.column << 2), self.count)
        if self.bias:
            biases = self.lines_at + (self.lines_toggle >> 1)
            self._load_numbers(biases, self.bias + (self.column << 2), self.count)
            self._add_to_rows(self.means)
            self.tile.set_factor(self.roots)
            self.tile.set_addend(self.residues)
            self.tile.vector_map(self.chunk, self.chunk, BY_ROW | PLUS_ROW)
            self.tile.set_factor(self.lines_at)
            self.tile.set_addend(biases)
            self.tile.vector_map(self.chunk, self.chunk, BY_COLUMN | PLUS_COLUMN)
        else:
            self.tile.set_factor(self.lines_at)
            self.mode |= BY_COLUMN

    def _gather_maxima(self, is_first: int) -> None:
        self.tile.set_addend(self.largest)
        self.tile.vector_max(self.chunk, self.largest, self.mode if is_first else self.mode | PLUS_ROW, magnitude=1)
        self.column += self.count

    def _find_maxima(self) -> None:
        """Longer chunks wait less often for the maxima before them."""
        width = self.width if self.bias else min(self.width << self.x_bf16, MOST_COLUMNS)
        self.column = self.first
        while self.column < self.end:
            self.count = min(self.end - self.column, width)
            self._load_normed()
            self._gather_maxima(0 if self.column - self.first else 1)

    def _find_shared(self) -> None:
        """Each row of the strip gets all the rows' scales, and so their maximum."""
        self.column = self.mode = 0
        while self.column < self.rows:
            self.count = min(self.rows - self.column, self.width)
            self._load(address_of(self.shared), 0, 2)
            self._gather_maxima(0 if self.column else 1)

    def _find_scales(self) -> None:
        if self.shared:
            if not self.row:
                self._find_shared()
            self._turn_to_rows()
            self.tile.vector_map(self.largest, self.found, 0)
        else:
            if self.maxima:
                self._load_numbers(self.largest, self.maxima + (self.row << 2), self.height)
            else:
                self._find_maxima()
            self._scale_maxima()
        if self.codes:  # A group of zeros gets 1.
            self.tile.set_addend(ONE)
            self.tile.vector_map(self.largest, self.spare, STEP | NEGATE | PLUS_CONSTANT)
            self.tile.set_addend(self.spare)
            self.tile.vector_map(self.found, self.found, PLUS_EACH)
        self._store_numbers(self.found, self.scales_at, self.height)

    def _scale_maxima(self) -> None:
        """`spare` gets the scale that takes the place of one that underflows, and `factors` is 1 where one did."""
        self._turn_to_rows()
        self.tile.set_factor(self.inverse_largest)
        self.tile.vector_map(self.largest, self.found, BY_CONSTANT)
        self.tile.set_factor(SMALLEST_NORMAL)
        self.tile.vector_map(self.largest, self.spare, STEP | BY_CONSTANT)
        if self.weight and not self.bias:
            self.tile.set_factor(self.roots)
            self.tile.vector_map(self.found, self.found, BY_EACH)
            self.tile.set_addend(self.spare)
            self.tile.vector_map(self.spare, self.spare, BY_EACH | PLUS_EACH)
        self.tile.set_addend(ONE)
        self.tile.vector_map(self.found, self.factors, STEP | NEGATE | PLUS_CONSTANT)
        self.tile.set_factor(self.factors)
        self.tile.set_addend(self.found)
        self.tile.vector_map(self.spare, self.found, BY_EACH | PLUS_EACH)

    def _find_factors(self) -> None:
        """The table's reciprocal, and a step of Newton's method."""
        self.tile.set_addend(TWO)
        self.tile.vector_map(self.found, self.spare, RECIPROCAL | BY_X | NEGATE | PLUS_CONSTANT)
        self.tile.set_factor(self.spare)
        self.tile.vector_map(self.found, self.factors, RECIPROCAL | BY_EACH)
        if self.weight and not self.bias:
            self.tile.set_factor(self.roots)
            self.tile.vector_map(self.factors, self.factors, BY_EACH)

    def _convert(self) -> None:
        codes = address_of(self.codes) + self.codes_stride * self.row
        self.column = self.first
        while self.column < self.end:
            self.count = min(self.end - self.column, self.width)
            self._load_normed()
            if self.mode & BY_COLUMN:
                self._widen(0)
            self.codes_at ^= self.codes_toggle
            if self.rounding:
                self.tile.set_random_row(self.random_row + self.pitch * self.row + (self.column >> STEP_LOG))
                self.tile.set_random_pitch(self.pitch)
            self.tile.set_factor(self.factors)
            self.tile.vector_convert(self.chunk, self.codes_at, self.mode | BY_ROW)
            self.tile.set_store_stride(self.codes_stride)
            self.tile.set_tile_height(STRIP_LOG)
            self.tile.set_tile_width(1)
            self.tile.set_extent(shape(self.height, self.count))
            block = shape(STRIP, pieces(self.count, STEP_LOG) << STEP_LOG)
            self.tile.store_tiles(self.codes_at, codes + self.column, block)
            self.column += self.count
