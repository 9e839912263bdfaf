"""The schedule of a linear layer, which the sequencer runs. `model.linear` says what it computes.

Panels have 64 columns and chunks 128 or 192 of K. If a panel of B leaves room in SMEM, the strips go one at a time,
each finished by the vector unit while the array works on the next, and the next panel is loaded meanwhile. Otherwise
a group of strips shares a pass over the panel, of which as much stays as can.

The top of TMEM is a ring for A. Each quarter below has two *slots*, of a strip of a panel. One holds the scales and
such rows of numbers, and the rest are for sums and for scratch.
"""

from dataclasses import dataclass

from bwgmma.model.config import TILE_K
from bwgmma.model.formats import BF16, E4M3, FP32
from bwgmma.model.linear import BLOCK, HALF_PAIR, PAIR, Pairing
from bwgmma.model.tile.constants import SMEM_BASE
from bwgmma.model.tile.requests import shape
from bwgmma.programs.gemm.schedule import STEP_LOG, STRIP, STRIP_LOG
from bwgmma.programs.job import address_of, pieces, rarely
from bwgmma.programs.vector_job import (
    ADDEND_BF16,
    BY_BLOCK,
    BY_COLUMN,
    BY_CONSTANT,
    BY_EACH,
    BY_ROW,
    BY_X,
    FACTOR_BF16,
    NEGATE,
    ONE,
    PLUS_COLUMN,
    PLUS_EACH,
    PLUS_ROW,
    ROW_VALUES,
    WORD_PLACE,
    X_BF16,
    Y_BF16,
    VectorJob,
)

BLOCK_LOG, LONG_CHUNK = 7, 192
SLOT, HALF_SLOT = 4 * STRIP * PAIR, 4 * STRIP * HALF_PAIR  # Bytes.
MOST_ROWS_WITH_MAXIMA = 256
GATED, ROTARY = Pairing.GATED, Pairing.ROTARY
AS_FP32, AS_BF16 = FP32.port_code, BF16.port_code


@dataclass(kw_only=True)
class Linear(VectorJob):
    """Strides count bytes. Scales and biases are FP32. For those and c, address 0 means none, and 1 an array at 0.

    It needs 8 KiB of TMEM and 2 of SMEM; with `pairing`, `maxima` or a result in FP8, 32 and 8.
    """

    # The C driver relies on the order of the addresses and strides.
    a: int  # With a `k` of 0, the FP32 sums [m][n] themselves.
    b: int
    c: int = 0  # For ROTARY the angles.
    d: int
    a_stride: int
    b_stride: int
    c_stride: int = 0
    d_stride: int
    m: int
    n: int
    k: int
    a_format: int = E4M3.port_code
    b_format: int = E4M3.port_code
    d_format: int = AS_FP32
    b_transposed: int = 0
    c_bf16: int = 0
    a_scales: int = 0  # [blocks][m]
    b_scales: int = 0  # [blocks][n], or one for each 128 of n if `is_coarse`.
    a_scales_stride: int = 0
    b_scales_stride: int = 0
    is_blocked: int = 0
    is_coarse: int = 0
    scale: int = ONE
    bias: int = 0
    activation: int = 0
    pairing: int = 0
    rotated: int = 0
    # Unless it is 0, c has only so many columns, a multiple of 64, which repeat along n. It needs what `pairing` does.
    angle_columns: int = 0
    split: int = 0  # Unless it is 0, the columns from this multiple of 64 on go to the start of `second_d`.
    second_d: int = 0
    second_stride: int = 0
    # Gets each row's largest finite magnitude in d, times any `maxima_weights` [n], for a `Quantize` that follows.
    # It takes at most 256 rows, and no result in FP8.
    maxima: int = 0
    maxima_weights: int = 0
    tmem_bytes: int
    smem_bytes: int

    def run(self) -> None:
        self._plan_b()
        self.column = self.prefetched = self.b_first = self.is_planned = 0
        while self.column < self.n:
            self.panel_n = min(self.n - self.column, self.width)
            self.columns = pieces(self.panel_n, STRIP_LOG)
            self.at_hand = self.prefetched
            self.top = self.prefetched = 0
            while self.top < self.m:
                self._group()
                self.top = self.bottom
                self.at_hand = self.kept
            self._pass_panel()
        if self.maxima:
            self._store_numbers(self.maxima_at, self.maxima, self.m)

    def _plan_b(self) -> None:
        """SMEM is a ring of chunks. Where a panel is longer than that, all but three places keep its first chunks."""
        self.quarter = self.tmem_bytes >> 2
        self.slot = min(min(self.quarter, self.smem_bytes) >> 1, SLOT)
        self.width = self.slot >> STRIP_LOG + 2
        self.b_start = SMEM_BASE
        self.height = STRIP
        self.chunk = BLOCK
        if rarely(self.k & BLOCK - 1 and self.slot == SLOT and self.smem_bytes > SLOT << 2 and not self.is_blocked):
            self._lengthen_chunks()
        while True:
            self.chunk_bytes = self.chunk * self.width if self.chunk > BLOCK else self.slot << 1
            self.kept = self.panel_bytes = pieces(self.k, BLOCK_LOG) * self.width << BLOCK_LOG
            self.b_room = self.smem_bytes
            if self.chunk > BLOCK:
                self._measure_ring()
            self.prefetch_room = min(self.b_room - self.panel_bytes, self.panel_bytes)
            if self.m <= STRIP or self.prefetch_room << 1 >= self.panel_bytes:
                return
            if self.chunk == BLOCK:
                break
            self.chunk = BLOCK
        self.height = (4 - self.is_blocked) << STRIP_LOG
        self.prefetch_room = 0
        if self.panel_bytes > self.smem_bytes:
            self.kept = self.passing_at = max(self.smem_bytes - self.chunk_bytes * 3, 0)

    def _lengthen_chunks(self) -> None:
        """A short last chunk has short bursts, too few of which are in flight to cover the memory's latency."""
        rest = self.k
        while rest > LONG_CHUNK:
            rest -= LONG_CHUNK
        if rest >= BLOCK:
            self.chunk = LONG_CHUNK

    def _measure_ring(self) -> None:
        self.kept = self.b_room = 0
        while self.kept < self.k << STRIP_LOG + 2:
            self.kept += self.chunk_bytes
        self.panel_bytes = self.kept
        while self.b_room + self.chunk_bytes <= self.smem_bytes:
            self.b_room += self.chunk_bytes

    def _plan(self) -> None:
        """The rest, once the first load is under way.

        A ring goes from its `first` slot up to its `end`.
        """
        self.is_planned = 1
        self.a_first = self.sums_end = self.tmem_bytes - self.quarter
        self.sums_first = self.sums_at = self.scratch_first = self.spare = 0
        self.scratch_step = self.quarter
        self.lines_at = self.scratch_end = self.quarter << 1
        if self.height == STRIP and self.is_blocked:  # The array must not wait for a part, so those get three slots.
            self.sums_end = self.scratch_end
            self.scratch_first = self.slot
            self.scratch_end = self.a_first
        elif not self.is_blocked:
            self.scratch_first = self.quarter
            self.scratch_step = self.slot if self.pairing or self.d_format < AS_BF16 else self.slot >> self.c_bf16
            if self.height == STRIP:
                self.scratch_first = self.lines_at
                self.scratch_step = self.slot >> self.c_bf16
                self.lines_at = self.slot
                self.spare = self.quarter + self.slot
                if self.c or self.chunk > BLOCK:
                    self.sums_end = self.scratch_first
                    self.a_first -= self.slot
            self.scratch_end = self.scratch_first + self.slot
        self.a_at = self.a_first
        self.a_piece = self.chunk << STRIP_LOG
        self.scratch = self.scratch_first
        # Two panels' scales, biases and weights; four strips' or chunks' scales; and the maxima.
        self.line = self.width << 2
        self.lines_toggle = self.line * 3
        self.sides_first = self.sides_at = self.lines_at + (self.lines_toggle << 1)
        self.maxima_at = self.sides_first + (self.line + ROW_VALUES << 2)
        self.angle = 0
        self.tile.set_a_format(self.a_format)
        self.tile.set_b_format(self.b_format)
        self.tile.set_c_format(AS_FP32)
        self.tile.set_b_transposed(self.b_transposed)
        self.tile.set_convert_to(self.d_format)
        self._plan_passes()

    def _plan_passes(self) -> None:
        """The modes of those that vary. The last one narrows the result."""
        self.d_log = 2 if self.d_format == AS_FP32 else 1 if self.d_format == AS_BF16 else 0
        self.narrows = Y_BF16 if self.d_log == 1 else 0
        self.row_pass = BY_ROW if self.a_scales and not self.is_blocked else 0
        self.c_pass = self.activation_pass = 0
        if self.c and self.pairing != ROTARY:
            self.c_pass = PLUS_EACH | ADDEND_BF16 if self.c_bf16 else PLUS_EACH
        if self.bias:
            self.row_pass |= PLUS_COLUMN
        else:
            self.row_pass |= self.c_pass
            self.c_pass = 0
        if self.activation:
            self.activation_pass = self.activation | BY_X
        if self.pairing:
            return
        if self.activation:
            self.activation_pass |= self.narrows
        elif self.c_pass:
            self.c_pass |= self.narrows
        else:
            self.row_pass |= self.narrows

    def _pass_panel(self) -> None:
        self.column += self.panel_n
        self.d += self.result_n << self.d_log
        if self.column == self.split:
            self.d = self.second_d
            self.d_stride = self.second_stride
        self.angle += PAIR
        if self.angle == self.angle_columns:
            self.angle = 0
        self.lines_at ^= self.lines_toggle
        if self.height == STRIP:
            self.b_first = self.b_next

    def _group(self) -> None:
        left = self.m - self.top
        if rarely(left > self.height and left < self.height << 1):  # The last two share what is left.
            left = pieces(left, STRIP_LOG + 1) << STRIP_LOG
        self.bottom = self.top + min(left, self.height)
        self.depth = self.b_offset = 0
        self.b_next = self.b_first
        while True:
            self.chunk_k = min(self.k - self.depth, self.chunk)
            self._chunk()
            self.depth += self.chunk_k
            self.b_offset += self.chunk_bytes
            if rarely(self.depth == self.k):
                break

    def _chunk(self) -> None:
        self.b_at = self.b_next
        self.b_next = self._after(self.b_next)
        if rarely(self.b_offset >= self.kept and self.k):
            self.b_at = self.passing_at
            self.passing_at += self.chunk_bytes
            if self.passing_at == self.smem_bytes:
                self.passing_at = self.kept
        self.b_at += self.b_start
        if rarely(self.b_offset >= self.at_hand and self.k):
            self._load_b(self.b_at, self.column, self.depth)
        if rarely(not self.is_planned):
            self._plan()
        self.steps = pieces(self.chunk_k, STEP_LOG)
        if rarely(self.height > STRIP):
            self.sums_at = self.slot
        self.row = self.top
        while True:
            self.rows = min(self.m - self.row, STRIP)
            if rarely(not self.k):
                self._load_strip(self.sums_at, self.a + self.a_stride * self.row + (self.column << 2), self.a_stride, 2)
            else:
                self._multiply()
            if rarely(not self.depth | self.row):
                self._load_lines()
            if rarely(self.depth + self.chunk_k == self.k):
                self._finish_strip()
                self._pass_sums()
            elif rarely(self.height > STRIP):
                self._pass_sums()
            self.row += STRIP
            if self.row >= self.bottom:
                break

    def _after(self, place: int) -> int:
        place += self.chunk_bytes
        return place if place < self.b_room else 0

    def _pass_sums(self) -> None:
        self.sums_at += self.quarter
        if self.sums_at >= self.sums_end:
            self.sums_at = self.sums_first

    def _pass_scratch(self) -> None:
        self.scratch += self.scratch_step
        if self.scratch >= self.scratch_end:
            self.scratch = self.scratch_first

    def _prefetch(self) -> None:
        """One more chunk of the next panel, after every other one of the last strips, so that A can catch up."""
        column = self.column + self.width
        left = self.m - self.row - 1 >> STRIP_LOG
        if self.m > STRIP and not (self.prefetched < self.prefetch_room and left & 1 and left < 8 and self.row):
            return
        if column < self.n and self.k:
            if not self.prefetched:
                self.ahead_at = self.b_next
                self.ahead_k = 0
            self._load_b(self.b_start + self.ahead_at, column, self.ahead_k)
            self.ahead_at = self._after(self.ahead_at)
            self.ahead_k += self.chunk
            self.prefetched += self.chunk_bytes

    def _load_b(self, place: int, column: int, depth: int) -> None:
        n = min(self.n - column, self.width)
        k = min(self.k - depth, self.chunk)
        whole_n = pieces(n, STRIP_LOG) << STRIP_LOG
        whole_k = pieces(k, STEP_LOG) << STEP_LOG
        self.tile.set_load_stride(self.b_stride)
        self.tile.set_tile_height(STEP_LOG - self.b_transposed)
        self.tile.set_tile_width(self.b_transposed)
        if self.b_transposed:
            self.tile.set_extent(shape(n, k))
            self.tile.load_tiles(place, self.b + self.b_stride * column + depth, shape(whole_n, whole_k))
        else:
            self.tile.set_extent(shape(k, n))
            self.tile.load_tiles(place, self.b + self.b_stride * depth + column, shape(whole_k, whole_n))

    def _multiply(self) -> None:
        """Rows past M are neither loaded nor used, so whatever lies in their place does no harm."""
        self.tile.set_load_stride(self.a_stride)
        self.tile.set_tile_height(STRIP_LOG)
        self.tile.set_tile_width(1)
        self.tile.set_extent(shape(self.rows, self.chunk_k))
        address = self.a + self.a_stride * self.row + self.depth
        self.tile.load_tiles(self.a_at, address, shape(STRIP, self.steps << STEP_LOG), keep=1)
        self.tile.set_steps(self.steps)
        self.tile.set_columns(self.columns)
        self.tile.set_pitch(self.steps if self.b_transposed else self.columns)
        self.tile.set_depth((self.chunk_k - 1 & TILE_K - 1) + 1)
        if self.is_blocked:
            self._add_block()
        elif self.depth:
            self.tile.multiply_tiles(self.a_at, self.b_at, self.sums_at)
        else:
            self.tile.multiply_tiles(self.a_at, self.b_at, self.sums_at, zero=1)
        self.a_at += self.a_piece
        if self.a_at + self.a_piece > self.tmem_bytes:
            self.a_at = self.a_first

    def _load_row_scales(self, scales: int) -> None:
        self.sides_at += self.line + ROW_VALUES
        if self.sides_at == self.maxima_at:
            self.sides_at = self.sides_first
        self._load_numbers(self.sides_at, scales + (self.row << 2), self.rows)

    def _add_block(self) -> None:
        self._pass_scratch()
        self.tile.multiply_tiles(self.a_at, self.b_at, self.scratch, zero=1)
        block = self.depth >> BLOCK_LOG
        self._load_row_scales(self.a_scales + self.a_scales_stride * block)
        b_scales = self.b_scales + self.b_scales_stride * block
        place = self.sides_at + ROW_VALUES
        self.tile.set_factor(place)
        if self.is_coarse:
            word = self.column >> BLOCK_LOG & 3
            self._load_numbers(place, b_scales + (self.column >> BLOCK_LOG + 2 << 4), word + 1)
            self.tile.set_vector_rows(1)
            self.tile.set_vector_columns(self.rows)
            self.tile.vector_map(self.sides_at, self.sides_at, word << WORD_PLACE | BY_BLOCK)
        self.tile.set_vector_rows(self.rows)
        self.tile.set_vector_columns(self.panel_n)
        if rarely(not self.is_coarse):
            self._load_numbers(place, b_scales + (self.column << 2), self.panel_n)
            self.tile.vector_map(self.scratch, self.scratch, BY_COLUMN)
        self.tile.set_factor(self.sides_at)
        self.tile.set_addend(self.sums_at)
        self.tile.vector_map(self.scratch, self.sums_at, BY_ROW | PLUS_EACH if self.depth else BY_ROW)

    def _load_strip(self, place: int, address: int, stride: int, size_log: int) -> None:
        self.tile.set_load_stride(stride)
        self.tile.set_tile_height(STRIP_LOG)
        self.tile.set_tile_width(size_log)
        self.tile.set_extent(shape(self.rows, self.panel_n << size_log))
        self.tile.load_tiles(place, address, shape(STRIP, self.columns << size_log + STRIP_LOG), keep=1)

    def _load_lines(self) -> None:
        offset = self.column << 2
        if self.b_scales and not self.is_blocked:
            self._load_numbers(self.lines_at, self.b_scales + offset, self.panel_n)
        if self.bias:
            self._load_numbers(self.lines_at + self.line, self.bias + offset, self.panel_n)
        if self.maxima_weights:
            self._load_numbers(self.lines_at + (self.line << 1), self.maxima_weights + offset, self.panel_n)

    def _load_sides(self) -> None:
        if self.row_pass & BY_ROW and (self.m > STRIP or not self.column):
            self._load_row_scales(self.a_scales)
        column = self.angle if self.angle_columns else self.column
        if self.c and (self.pairing != ROTARY or self.column < self.rotated):
            size_log = 2 - self.c_bf16
            self._pass_scratch()
            source = address_of(self.c) + self.c_stride * self.row + (column << size_log)
            self._load_strip(self.scratch, source, self.c_stride, size_log)
        elif not self.d_log:
            self._pass_scratch()

    def _finish_strip(self) -> None:
        self._load_sides()
        self._prefetch()
        x = self.sums_at
        self.tile.set_vector_rows(self.rows)
        self.tile.set_vector_columns(self.panel_n)
        if self.b_scales and not self.is_blocked:
            self.tile.set_factor(self.lines_at)
            self.tile.vector_map(x, x, BY_COLUMN)
        if rarely(self.scale != ONE):
            self.tile.set_factor(self.scale)
            self.tile.vector_map(x, x, BY_CONSTANT)
        if self.row_pass or not (self.is_blocked or self.b_scales or self.scale != ONE):
            self.tile.set_factor(self.sides_at)
            self.tile.set_addend(self.lines_at + self.line if self.bias else self.scratch)
            self.tile.vector_map(x, x, self.row_pass)
        if self.c_pass:
            self.tile.set_addend(self.scratch)
            self.tile.vector_map(x, x, self.c_pass)
        self.result_n = self.panel_n
        if self.pairing == GATED:
            self.result_n = HALF_PAIR
            self.tile.set_vector_columns(HALF_PAIR)
        if self.activation:
            self.tile.vector_map(x, x, self.activation_pass)
        if self.pairing == GATED:
            self.tile.set_factor(x + HALF_SLOT)
            self.tile.vector_map(x, x, self.narrows | BY_EACH)
        elif self.pairing:
            self._rotate(x)
        if self.maxima:
            self._note_maxima(x)
        self._store(x)

    def _spare(self) -> int:
        return self.spare if self.spare else self.scratch + HALF_SLOT

    def _rotate(self, p: int) -> None:
        if self.column < self.rotated:
            q = p + HALF_SLOT
            sines = self.scratch + (HALF_SLOT >> 1)
            spare = self._spare()
            self.tile.set_vector_columns(HALF_PAIR)
            self.tile.set_factor(sines)
            self.tile.vector_map(q, spare, BY_EACH | FACTOR_BF16 | NEGATE)
            self.tile.set_factor(self.scratch)
            self.tile.vector_map(q, q, BY_EACH | FACTOR_BF16)
            self.tile.set_factor(sines)
            self.tile.set_addend(q)
            self.tile.vector_map(p, q, BY_EACH | FACTOR_BF16 | PLUS_EACH)
            self.tile.set_factor(self.scratch)
            self.tile.set_addend(spare)
            self.tile.vector_map(p, p, BY_EACH | FACTOR_BF16 | PLUS_EACH)
            self.tile.set_vector_columns(PAIR)
        if self.narrows:
            self.tile.vector_map(p, p, Y_BF16)

    def _note_maxima(self, x: int) -> None:
        mode = X_BF16 if self.narrows else 0
        if self.maxima_weights:
            mode |= BY_COLUMN
        if self.column:
            mode |= PLUS_ROW
        place = self.maxima_at + (self.row << 2)
        self.tile.set_factor(self.lines_at + (self.line << 1))
        self.tile.set_addend(place)
        self.tile.vector_max(x, place, mode, magnitude=1)

    def _store(self, x: int) -> None:
        width_log = self.d_log
        if not self.d_log:
            self.tile.vector_convert(x, self._spare(), 0)
            x = self._spare()
            width_log = 1
        row_bytes = self.result_n << self.d_log
        whole = row_bytes + (STRIP << width_log) - 1 & -(STRIP << width_log)
        self.tile.set_store_stride(self.d_stride)
        self.tile.set_tile_height(STRIP_LOG)
        self.tile.set_tile_width(width_log)
        self.tile.set_extent(shape(self.rows, row_bytes))
        self.tile.store_tiles(x, self.d + self.d_stride * self.row, shape(STRIP, whole))
