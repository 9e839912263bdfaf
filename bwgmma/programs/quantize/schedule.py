"""The schedule of quantisation. `model.quantization` says what it computes.

A row may be longer than TMEM, so the job *sweeps* a *band* of 128 rows several times: for a norm's sums, for the
maxima, and for the codes. A sweep takes each strip in *chunks* of columns. Between sweeps, the job works on a number
for each row. Those steps wait for each other, so they are done for many rows at once.

    TMEM: | seven numbers for each row | ring of chunks: x, a norm's weights, FP32 values, codes |
"""

# ruff: noqa: B020  The loops count in attributes, which the steps read.

from dataclasses import dataclass

from bwgmma.model.formats import E4M3
from bwgmma.model.quantization import SUMMED_AT_ONCE
from bwgmma.model.tile.constants import FRAGMENT
from bwgmma.model.tile.requests import shape
from bwgmma.model.vector_constants import Function
from bwgmma.programs.job import STEP, STEP_LOG, STRIP, STRIP_LOG, Address, address_of, piece, pieces, round_up, state
from bwgmma.programs.vector_job import (
    BY_COLUMN,
    BY_CONSTANT,
    BY_EACH,
    BY_ROW,
    BY_X,
    MINUS,
    NEGATE,
    NUMBER,
    ONE,
    PLUS_BLOCK,
    PLUS_COLUMN,
    PLUS_CONSTANT,
    PLUS_EACH,
    PLUS_ROW,
    ROW_NUMBERS,
    SMALLEST_NORMAL,
    TWO,
    X_BF16,
    VectorJob,
)

BAND = 128
MEANS, RESIDUES, ROOTS, LARGEST, SCALES, FACTORS, SPARE, RING = (n * BAND * NUMBER for n in range(8))
IS_ZERO = Function.STEP | NEGATE | PLUS_CONSTANT  # With the addend `ONE`, for numbers that are not negative.


@dataclass(kw_only=True)
class QuantizeJob(VectorJob):
    """Strides count bytes. All numbers but x are FP32. For an optional array, address 0 means none, and 1 one at 0.

    One scale for all rows takes two jobs: one without `codes`, and one with the first one's scales as `shared`.
    It needs 8 KiB of TMEM; with a norm, 32.
    """

    x: Address
    codes: Address
    scales: Address  # [groups][rows]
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
    weight: Address = 0  # A norm's.
    bias: Address = 0  # With it the norm is a LayerNorm.
    epsilon: int = 0
    inverse_columns: int = 0
    shared: Address = 0
    maxima: Address = 0  # Of x times any weight, if a `LinearJob` has found them. It takes whole rows, and no bias.
    # Unless it is 0, `shared` has so many magnitudes in place of scales, of which the largest is x's. It takes no norm.
    shared_maxima: int = 0
    squared_at_once: int = SUMMED_AT_ONCE
    squares: Address = 0  # An RMSNorm's sums, if a `LinearJob` has found them too.
    tmem_bytes: int

    width: int = state()  # The columns of a whole chunk.
    ring_next: int = state(RING)
    # The band, the group and the strip that the job has reached.
    top: int = state()
    band_rows: int = state()
    first: int = state()
    end: int = state()
    row: int = state()  # Within the band.
    strip_rows: int = state()
    # The chunk: its columns, its place, and the part of a mode that reads it.
    column: int = state()
    count: int = state()
    chunk: int = state()
    mode: int = state()

    def run(self) -> None:
        # No chunk has more than a quarter of TMEM, so those that one instruction needs never overlap in the ring.
        self.width = min(self.tmem_bytes // (4 * STRIP * NUMBER), SUMMED_AT_ONCE)
        self.tile.set_convert_to(self.format)
        self.tile.set_rounding(self.rounding)
        self.tile.set_seed(self.seed)
        for self.top in range(0, self.rows, BAND):
            self.band_rows = piece(self.rows, self.top, BAND)
            if self.bias:
                self._find_means()
            if self.weight:
                self._find_roots()
            scales = self.scales + self.top * NUMBER
            for self.first in range(0, self.columns, self.group):
                self.end = self.first + piece(self.columns, self.first, self.group)
                if not (self.shared and self.top) or self._is_rms:  # Or the first band's factors serve.
                    self._find_scales()
                    if self.codes:
                        self._find_factors()
                self.store_numbers(SCALES, scales, self.band_rows)
                scales += self.scales_stride
                if self.codes:
                    self._convert()

    @property
    def _is_rms(self) -> bool:
        return bool(self.weight and not self.bias)

    def _of_strip(self, numbers: int) -> int:
        return numbers + self.row * NUMBER

    def _turn_to_rows(self) -> None:
        """What follows works on a number for each row of the band, which make one submatrix."""
        self.set_size(pieces(self.band_rows, STRIP_LOG), min(self.band_rows, STRIP))

    def _take(self, column_bytes: int) -> int:
        """A place in the ring, with so many bytes for each column of a chunk."""
        size = self.width * column_bytes
        if self.ring_next + size > self.tmem_bytes:
            self.ring_next = RING
        self.ring_next += size
        return self.ring_next - size

    def _load_x(self, end: int) -> None:
        """Makes the strip's columns from `column` on, up to `end` at most, the chunk."""
        size_log = 2 - self.x_bf16
        stride = self.x_stride
        self.strip_rows = piece(self.band_rows, self.row, STRIP)
        self.count = min(end - self.column, self.width)
        self.chunk = self._take(STRIP << size_log)
        self.mode = self.x_bf16 * X_BF16
        source = self.x + stride * (self.top + self.row) + (self.column << size_log)
        block = shape(STRIP, round_up(self.count, STEP) << size_log)
        row_bytes = self.count << size_log
        self.load_block(self.chunk, source, stride, self.strip_rows, row_bytes, width_log=size_log, keep=1, block=block)
        self.set_size(self.strip_rows, self.count)

    def _widen(self, mode: int) -> None:
        """Replaces the chunk by one of FP32 values."""
        values = self._take(STRIP * NUMBER)
        self.compute(values, self.chunk, self.mode | mode)
        self.chunk = values
        self.mode = 0

    def _add_to_rows(self, numbers: int) -> None:
        self.tile.set_addend(self._of_strip(numbers))
        self._widen(PLUS_ROW)

    def _add_to_sums(self, numbers: int, mode: int) -> None:
        sums = self._of_strip(numbers)
        self.tile.set_addend(sums)
        self.tile.vector_sum(self.chunk, sums, mode | PLUS_ROW if self.column else mode)

    def _add_to_maxima(self) -> None:
        maxima = self._of_strip(LARGEST)
        mode = self.mode | PLUS_ROW if self.column > self.first else self.mode
        self.tile.set_addend(maxima)
        self.tile.vector_max(self.chunk, maxima, mode, magnitude=1)

    def _find_means(self) -> None:
        """`MEANS` and `RESIDUES` add up to minus each row's mean. `SPARE` has minus its first element meanwhile."""
        for self.row in range(0, self.band_rows, STRIP):
            for self.column in range(0, self.columns, self.width):
                self._load_x(self.columns)
                if not self.column:
                    self.tile.set_vector_columns(1)
                    self.tile.vector_sum(self.chunk, self._of_strip(SPARE), self.mode | NEGATE)
                    self.tile.set_vector_columns(self.count)
                self._add_to_rows(SPARE)
                self._add_to_sums(RESIDUES, 0)
        self._turn_to_rows()
        self.compute(RESIDUES, RESIDUES, BY_CONSTANT, factor=self.inverse_columns | MINUS)
        self.compute(MEANS, RESIDUES, PLUS_EACH, addend=SPARE)
        self.compute(SPARE, MEANS, NEGATE | PLUS_EACH, addend=SPARE)
        self.compute(RESIDUES, RESIDUES, PLUS_EACH, addend=SPARE)

    def _sum_squares(self) -> None:
        for self.row in range(0, self.band_rows, STRIP):
            for self.column in range(0, self.columns, self.squared_at_once):
                self._load_x(min(self.column + self.squared_at_once, self.columns))
                if self.bias:
                    self._add_to_rows(MEANS)
                self._add_to_sums(ROOTS, self.mode | BY_X)

    def _find_roots(self) -> None:
        """`ROOTS` gets the factors that bring the rows' mean squares to 1, and `RESIDUES` are multiplied by them."""
        if self.squares:
            self.load_numbers(ROOTS, self.squares + self.top * NUMBER, self.band_rows)
        else:
            self._sum_squares()
        self._turn_to_rows()
        self.compute(ROOTS, ROOTS, BY_CONSTANT | PLUS_CONSTANT, factor=self.inverse_columns, addend=self.epsilon)
        if self.bias:
            self.compute(ROOTS, RESIDUES, BY_X | NEGATE | PLUS_EACH, addend=ROOTS)
        self.compute(ROOTS, ROOTS, Function.RSQRT)
        if self.bias:
            self.compute(RESIDUES, RESIDUES, BY_EACH, factor=ROOTS)

    def _apply_norm(self) -> None:
        """A LayerNorm is done here. For an RMSNorm `mode` asks for the weights, and the scales get `ROOTS` later."""
        weights = self._take(2 * NUMBER)
        if not self.bias:
            weights += FRAGMENT  # Out of step with x, they meet it less often at a bank.
        self.load_numbers(weights, address_of(self.weight) + self.column * NUMBER, self.count)
        if self.bias:
            biases = weights + self.width * NUMBER
            self.load_numbers(biases, address_of(self.bias) + self.column * NUMBER, self.count)
            self._add_to_rows(MEANS)
            x = self.chunk
            self.compute(x, x, BY_ROW | PLUS_ROW, factor=self._of_strip(ROOTS), addend=self._of_strip(RESIDUES))
            self.compute(x, x, BY_COLUMN | PLUS_COLUMN, factor=weights, addend=biases)
        else:
            self.tile.set_factor(weights)
            self.mode |= BY_COLUMN

    def _find_maxima(self) -> None:
        for self.row in range(0, self.band_rows, STRIP):
            for self.column in range(self.first, self.end, self.width):
                self._load_x(self.end)
                if self.weight:
                    self._apply_norm()
                self._add_to_maxima()

    def _find_shared(self) -> None:
        """Finds the maximum of those numbers, which are one row, and gives it to each row of the band."""
        count = self.shared_maxima or self.rows
        for column in range(0, count, self.width):
            columns = min(count - column, self.width)
            chunk = self._take(STRIP * NUMBER)
            source = address_of(self.shared) + column * NUMBER
            self.load_block(chunk, source, 0, 1, columns * NUMBER, width_log=2, keep=1)
            self.set_size(1, columns)
            self.tile.set_addend(SPARE)
            self.tile.vector_max(chunk, SPARE, PLUS_ROW if column else 0, magnitude=1)
        filled = self._take(STRIP * NUMBER)  # All rows but its first become zeros.
        self.load_block(filled, address_of(self.shared), 0, 1, NUMBER, width_log=2)
        self._turn_to_rows()
        self.compute(LARGEST, filled + ROW_NUMBERS, PLUS_BLOCK, addend=SPARE)

    def _find_scales(self) -> None:
        if self.shared:
            if not self.top:
                self._find_shared()
        elif self.maxima:
            self.load_numbers(LARGEST, address_of(self.maxima) + self.top * NUMBER, self.band_rows)
        else:
            self._find_maxima()
        self._turn_to_rows()
        if self.shared and not self.shared_maxima:
            self.compute(SCALES, LARGEST, 0)
        else:
            self._scale_maxima()
        if self.codes:  # A group of zeros gets 1.
            self.compute(SPARE, LARGEST, IS_ZERO, addend=ONE)
            self.compute(SCALES, SCALES, PLUS_EACH, addend=SPARE)

    def _scale_maxima(self) -> None:
        """`SPARE` gets the scale that takes the place of one that underflows, and `FACTORS` is 1 where one did."""
        self.compute(SCALES, LARGEST, BY_CONSTANT, factor=self.inverse_largest)
        self.compute(SPARE, LARGEST, Function.STEP | BY_CONSTANT, factor=SMALLEST_NORMAL)
        if self._is_rms:
            self.compute(SCALES, SCALES, BY_EACH, factor=ROOTS)
            self.compute(SPARE, SPARE, BY_EACH | PLUS_EACH, factor=ROOTS, addend=SPARE)
        self.compute(FACTORS, SCALES, IS_ZERO, addend=ONE)
        self.compute(SCALES, SPARE, BY_EACH | PLUS_EACH, factor=FACTORS, addend=SCALES)

    def _find_factors(self) -> None:
        """The table's reciprocal, and a step of Newton's method."""
        self.compute(SPARE, SCALES, Function.RECIPROCAL | BY_X | NEGATE | PLUS_CONSTANT, addend=TWO)
        self.compute(FACTORS, SCALES, Function.RECIPROCAL | BY_EACH, factor=SPARE)
        if self._is_rms:
            self.compute(FACTORS, FACTORS, BY_EACH, factor=ROOTS)

    def _convert(self) -> None:
        for self.row in range(0, self.band_rows, STRIP):
            for self.column in range(self.first, self.end, self.width):
                self._load_x(self.end)
                if self.weight:
                    self._apply_norm()
                if self._is_rms:
                    self._widen(0)
                self._store_codes(self.top + self.row)

    def _store_codes(self, row: int) -> None:
        if self.rounding:
            pitch = pieces(self.columns, STEP_LOG)
            self.tile.set_random_row(self.random_row + pitch * row + self.column // STEP)
            self.tile.set_random_pitch(pitch)
        codes = self._take(STRIP)
        self.tile.set_factor(self._of_strip(FACTORS))
        self.tile.vector_convert(self.chunk, codes, self.mode | BY_ROW)
        target = address_of(self.codes) + self.codes_stride * row + self.column
        self.store_block(codes, target, self.codes_stride, self.strip_rows, self.count, width_log=1)
