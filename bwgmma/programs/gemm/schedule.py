"""The schedule of GEMM, which the sequencer runs.

A *strip* is 16 rows of A or of C, and a *panel* some columns of B and C. A *group* of strips keeps its part of a panel
of C in TMEM while K passes by in *chunks*. Buffers are reused in turn, and the scoreboard makes that safe. The
engines' queues let the loads run a few chunks ahead, so nothing here prefetches. Whatever B's load does not need is
worked out after it, while the bus is busy.
"""

from dataclasses import dataclass

from bwgmma.model.config import TILE_K
from bwgmma.model.tile.constants import FRAGMENT_SIZE, MOST_TILES, SMEM_BASE
from bwgmma.model.tile.requests import shape
from bwgmma.programs.job import Address, Job, address_of, pieces, rarely

STRIP_LOG, STEP_LOG = 4, 5  # Of a tile's 16 rows or columns, and of its 32 of K.
STRIP = 1 << STRIP_LOG
LONG_ROW = 128  # Bytes. Sixteen such bursts in flight cover a latency of over 100 cycles.
POSITIONS_LOG = 7  # Of a tile's bytes.


def share(left: int, most: int) -> int:
    """The size of the next piece. The last two share what is left, so that neither is tiny."""
    size = most
    if rarely(left < most << 1):
        size = left if left <= most else (left + 1) >> 1
    return size


def share_first(left: int, most: int) -> int:
    """The same, but the first two are the small ones. `most` is a power of two."""
    size = most
    if rarely(left & most - 1):
        size = left & most - 1
        if size << 1 < most and left > most:
            size = (size + most) >> 1
    return size


@dataclass(kw_only=True)
class Gemm(Job):
    """`d = a @ b + c` for each member of a batch. Sizes are at least 1, and strides count bytes."""

    # The C driver relies on the order of the addresses and strides.
    a: Address
    b: Address
    c: Address  # 0 starts from +0.
    d: Address
    a_stride: int
    b_stride: int
    c_stride: int
    d_stride: int
    a_batch_stride: int
    b_batch_stride: int
    c_batch_stride: int
    d_batch_stride: int
    batch: int
    m: int
    n: int
    k: int
    a_format: int
    b_format: int
    c_format: int
    # The logarithm of an element's bits.
    a_bits_log: int
    b_bits_log: int
    c_bits_log: int
    b_transposed: int
    saturate: int
    tmem_bytes: int
    smem_bytes: int
    short_bursts: int  # 1 if memory serves those as fast as long ones. Smaller pieces then start and end sooner.
    # Each 0, or dense: [batch, blocks of K, M or N up to whole tiles], and [batch, strips, tiles of K, 128 bytes].
    a_scales: Address = 0
    b_scales: Address = 0
    positions: Address = 0

    def run(self) -> None:
        self._measure()
        self._plan()
        self._fit()
        self._batch(0, POSITIONS_LOG)

    def _batch(self, scales_log: int, positions_log: int) -> None:
        """The logarithms are those of a row's scales in one step, and of the bytes of a tile's positions."""
        while self.batch:
            self._product()
            self.batch -= 1
            self.a += self.a_batch_stride
            self.b += self.b_batch_stride
            self.d += self.d_batch_stride
            if self.c:
                self.c += self.c_batch_stride
            if self.a_scales:
                self.a_scales += self.a_tiles << STRIP_LOG + scales_log
                self.b_scales += self.tiles * self.steps << STRIP_LOG + scales_log
            if rarely(self.positions):
                self.positions += self.a_tiles << positions_log

    def _measure(self) -> None:
        self.strips = pieces(self.m, STRIP_LOG)
        self.tiles = pieces(self.n, STRIP_LOG)
        self.steps = pieces(self.k, STEP_LOG)
        self.sparse = 0
        if rarely(self.positions):
            self.sparse = 1
        self.has_sides = self.a_scales | self.positions
        # The logarithm of a tile's bytes.
        self.a_log = self.a_bits_log + (STRIP_LOG + STEP_LOG - 3)
        self.b_log = self.b_bits_log + (STRIP_LOG + STEP_LOG - 3) + self.sparse
        self.c_log = self.c_bits_log + (2 * STRIP_LOG - 3)
        self.quarter = self.tmem_bytes >> 2
        self.a_tiles = self.steps * self.strips

    def _plan(self) -> None:
        """The tiles in a panel's `width` and a chunk's `depth`, and the bytes of TMEM that C would like.

        A tile takes the bus as long as two products take the array. So what is loaded must be used at least four
        times, by staying or by a group of 4 x 4 or 3 x 8 tiles.
        """
        self.depth = (LONG_ROW << STRIP_LOG) >> self.a_log
        self.width = 8
        self.c_room = self.tmem_bytes - self.quarter
        if self.strips <= 2:
            self._plan_few_rows()
        elif self.short_bursts:
            self.width = 4
            if self.steps <= self.depth and self.a_tiles <= self.quarter << 1 >> self.a_log:
                # The stores take as long as the products, so the first one must start early.
                self.width = 2
                self.c_room -= self.quarter
        elif self.steps <= self.smem_bytes >> self.b_log + 2:
            while self.steps * self.width << self.b_log > self.smem_bytes:  # So that the panel of B can stay.
                self.width -= 1

    def _plan_few_rows(self) -> None:
        """B is used once or twice, so the bus is the limit: B gets long rows, and A is loaded once if it can be."""
        if (self.b_transposed or self.short_bursts) and self.a_tiles <= self.c_room >> self.a_log:
            self.width = 2
            self.c_room = self.quarter
        elif self.strips == 2:
            self.width = 12  # Both strips fill the room of C.
            return
        elif not self.b_transposed:
            self.width = MOST_TILES
            self.depth = pieces(self.depth, 1)
            return
        if not self.short_bursts:
            self.depth <<= 1

    def _fit(self) -> None:
        """Cuts the plan down to the memories. Strips of C take TMEM's quarters in turn."""
        self.c_turn = self.quarter
        if rarely(self.has_sides):
            self.depth = min(self.depth, 4)
        elif rarely(self.width > 8):
            self.c_turn = (self.quarter >> 3) * self.width
        self.width = min(self.tiles, self.width)
        while rarely(self.width << self.c_log > self.c_turn or self.width << self.b_log > self.smem_bytes):
            if self.width == 1:
                self.c_turn = max(self.c_turn, 1 << self.c_log)
                break
            self.width >>= 1
        while rarely(
            self.depth << self.a_log + 1 > self.quarter or self.depth * self.width << self.b_log + 1 > self.smem_bytes
        ):
            if self.depth == 1:
                break
            self.depth >>= 1
        self.height = self.b_stays = 0
        self.b_at = self.b_start = SMEM_BASE
        self.b_end = self.b_start + self.smem_bytes

    def _lay_out(self) -> None:
        """C lies at the bottom of TMEM, then A, and in the last quarter any scales and positions."""
        self.a_end = self.tmem_bytes
        if self.has_sides:
            self.a_end -= self.quarter
            self.row_side = self.column_side = self.a_end
        self.c_bytes = self.width << self.c_log
        strips_a_turn = 2 if self.c_bytes << 1 <= self.c_turn else 1
        room = min(self.c_room, self.a_end - max(1 << self.a_log, self.quarter))
        self.c_room = self.c_turn
        self.height = strips_a_turn
        while self.c_room + self.c_turn <= room:
            self.c_room += self.c_turn
            self.height += strips_a_turn
        self.height = min(self.height, 4)
        self.a_stays = self.c_at = 0
        if self.a_tiles <= self.a_end - self.c_room >> self.a_log:
            self.a_stays = 1
        if self.steps * self.width <= self.smem_bytes >> self.b_log:
            self.b_stays = 1
        self.a_at = self.c_room

    def _set_formats(self) -> None:
        self.tile.set_a_format(self.a_format)
        self.tile.set_b_format(self.b_format)
        self.tile.set_c_format(self.c_format)
        self.tile.set_b_transposed(self.b_transposed)
        self.tile.set_integer_saturate(self.saturate)
        self.tile.set_store_stride(self.d_stride)
        if rarely(self.has_sides):
            self.tile.set_sparse(self.sparse)
            self.tile.set_scaled(1 if self.a_scales else 0)

    def _product(self) -> None:
        self.column = 0
        self.loads_a = 1
        self.b_panel = self.b
        while self.column < self.n:
            self.columns = share(self.tiles - (self.column >> STRIP_LOG), self.width)
            self.panel_n = min(self.n - self.column, self.columns << STRIP_LOG)
            if rarely(self.b_stays and self.b_at + (self.steps * self.columns << self.b_log) > self.b_end):
                self.b_at = self.b_start
            self._panel()
            self.column += self.panel_n
            if self.b_transposed:
                self.b_panel += self.b_stride * self.columns << STRIP_LOG
            else:
                self.b_panel += self.columns << self.b_bits_log + (STRIP_LOG - 3)
            self.loads_a = self.a_stays ^ 1

    def _panel(self) -> None:
        b_first = self.b_at
        self.loads_b = 1
        self.top = 0
        while True:
            self._group()
            self.top = self.bottom
            if self.top == self.m:
                break
            self.a_top += self.a_stride * self.group_strips << STRIP_LOG
            if self.b_stays:
                self.b_at = b_first
                self.loads_b = 0

    def _group(self) -> None:
        """The first and last chunks are full ones, so that each store has other strips' products to hide behind."""
        self.step = 0
        self.b_chunk = self.b_panel
        self.chunk_steps = min(self.steps, self.depth)
        while True:
            self.chunk_k = self.chunk_steps << STEP_LOG
            self.next_step = self.step + self.chunk_steps
            if rarely(self.next_step == self.steps):
                self.chunk_k = self.k - (self.step << STEP_LOG)
            self._chunk()
            self.step = self.next_step
            if rarely(self.step == self.steps):
                break
            self.chunk_steps = share_first(self.steps - self.step, self.depth)

    def _begin_group(self) -> None:
        if not self.top:
            if not self.height:
                self._lay_out()
                self._set_formats()
            self.tile.set_columns(self.columns)
            if self.a_stays:
                self.a_at = self.c_room
            self.a_top = self.a
            self.d_strip = self.d + (self.column << self.c_bits_log - 3)
            self.c_strip = address_of(self.c) + (self.column << self.c_bits_log - 3)
        self.group_strips = share(self.strips - (self.top >> STRIP_LOG), self.height)
        self.bottom = min(self.m, self.top + (self.group_strips << STRIP_LOG))
        self.c_first = self.c_at

    def _chunk(self) -> None:
        b_bytes = self.chunk_steps * self.columns << self.b_log
        if rarely(self.b_at + b_bytes > self.b_end):
            self.b_at = self.b_start
        if self.loads_b:
            self._load_b()
        if rarely(not self.step):
            self._begin_group()
        self.tile.set_steps(self.chunk_steps)
        self.tile.set_pitch(self.chunk_steps if self.b_transposed else self.columns)
        self.tile.set_depth((self.chunk_k - 1 & TILE_K - 1) + 1)
        self.a_piece = self.chunk_steps << self.a_log
        self.a_strip = self.a_top + (self.step << self.a_log - STRIP_LOG)
        self.c_at = self.c_first
        self.row = self.top
        while self.row < self.bottom:
            self._strip()
            self.row += STRIP
        self.b_at += b_bytes

    def _load_b(self) -> None:
        self.tile.set_load_stride(self.b_stride)
        if self.b_transposed:
            row_bytes = self.chunk_steps << self.b_log - STRIP_LOG
            self.tile.set_tile_height(STRIP_LOG)
            self.tile.set_tile_width(self.b_log - (STRIP_LOG + FRAGMENT_SIZE))
            self.tile.set_extent(shape(self.panel_n, pieces(self.chunk_k << self.b_bits_log + self.sparse, 3)))
            self.tile.load_tiles(self.b_at, self.b_chunk, shape(self.columns << STRIP_LOG, row_bytes))
            self.b_chunk += row_bytes
        else:
            rows_log = self.sparse + STEP_LOG
            row_bytes = self.columns << self.b_log - rows_log
            self.tile.set_tile_height(rows_log)
            self.tile.set_tile_width(self.b_bits_log - 3)
            self.tile.set_extent(shape(self.chunk_k << self.sparse, self.panel_n << self.b_bits_log - 3))
            self.tile.load_tiles(self.b_at, self.b_chunk, shape(self.chunk_steps << rows_log, row_bytes))
            self.b_chunk += self.b_stride * self.chunk_steps << rows_log

    def _strip(self) -> None:
        """Rows past M are neither loaded nor stored, so whatever lies in their place does no harm."""
        self.rows = min(self.m - self.row, STRIP)
        self.tile.set_tile_height(STRIP_LOG)
        if rarely(self.a_at + self.a_piece > self.a_end):
            self.a_at = self.c_room
        if self.loads_a:
            self.tile.set_load_stride(self.a_stride)
            self.tile.set_tile_width(self.a_log - (STRIP_LOG + FRAGMENT_SIZE))
            self.tile.set_extent(shape(self.rows, pieces(self.chunk_k << self.a_bits_log, 3)))
            self.tile.load_tiles(self.a_at, self.a_strip, shape(STRIP, self.a_piece >> STRIP_LOG), keep=1)
            self.a_strip += self.a_stride << STRIP_LOG
        if rarely(self.has_sides):
            self._load_sides()
        if rarely(self.c and not self.step):
            self.tile.set_load_stride(self.c_stride)
            self.tile.load_tiles(self.c_at, self.c_strip, self._describe_c(), keep=1)
            self.c_strip += self.c_stride << STRIP_LOG
        if self.step | self.c:
            self.tile.multiply_tiles(self.a_at, self.b_at, self.c_at)
        else:
            self.tile.multiply_tiles(self.a_at, self.b_at, self.c_at, zero=1)
        if self.next_step == self.steps:
            self.tile.store_tiles(self.c_at, self.d_strip, self._describe_c())
            self.d_strip += self.d_stride << STRIP_LOG
        self.a_at += self.a_piece
        self.c_at += self.c_turn
        if self.c_at >= self.c_room:
            self.c_at += self.c_bytes - self.c_room
            if self.c_at + self.c_bytes > self.c_turn:
                self.c_at = 0

    def _describe_c(self) -> int:
        self.tile.set_tile_width(self.c_bits_log - 3)
        self.tile.set_extent(shape(self.rows, self.panel_n << self.c_bits_log - 3))
        return shape(STRIP, self.columns << self.c_log - STRIP_LOG)

    def _load_sides(self) -> None:
        self._copy_sides(0, POSITIONS_LOG)

    def _copy_sides(self, scales_log: int, positions_log: int) -> None:
        """Each has two buffers in the last quarter."""
        self.row_side ^= self.quarter >> 1
        if self.positions:
            place = self.row_side + (self.quarter >> 2)
            tile = self.steps * (self.row >> STRIP_LOG) + self.step
            self.tile.copy_in(
                place, self.positions + (tile << positions_log), shape(1, self.chunk_steps << positions_log)
            )
            self.tile.set_positions(place)
        if self.a_scales:
            stride = self.strips << STRIP_LOG + scales_log
            self.tile.set_load_stride(stride)
            block = shape(self.chunk_steps, STRIP << scales_log)
            self.tile.copy_in(self.row_side, self.a_scales + stride * self.step + (self.row << scales_log), block)
            self.tile.set_a_scales(self.row_side)
            if self.row == self.top:
                self.column_side ^= self.quarter >> 1
                place = self.column_side + (self.quarter >> 3)
                stride = self.tiles << STRIP_LOG + scales_log
                self.tile.set_load_stride(stride)
                block = shape(self.chunk_steps, self.columns << STRIP_LOG + scales_log)
                self.tile.copy_in(place, self.b_scales + stride * self.step + (self.column << scales_log), block)
                self.tile.set_b_scales(place)


@dataclass(kw_only=True)
class GemmOfRuns(Gemm):
    """With a scale for each 16 elements. It is a program of its own, so that the plain one stays short.

    A row's or a column's scales of one step lie side by side. Under the rule fp4 a step has 64 elements, and so `k`
    and the bits of A and B describe pairs of them.
    """

    scale_format: int
    scales_log: int
    positions_log: int

    def run(self) -> None:
        self._measure()
        self._plan()
        self._fit()
        if self.positions:  # They take the room that the scales of a deeper chunk's columns need.
            self.depth = min(self.depth, 2)
        self.tile.set_scale_format(self.scale_format)
        self._batch(self.scales_log, self.positions_log)

    def _load_sides(self) -> None:
        self._copy_sides(self.scales_log, self.positions_log)
