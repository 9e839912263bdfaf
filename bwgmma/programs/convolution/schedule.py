"""The schedule of a convolution: a linear layer whose A is gathered from the image, as `windows` describes."""

from dataclasses import dataclass

from bwgmma.programs.convolution.windows import WindowJob, quotient
from bwgmma.programs.job import STEP, STRIP, STRIP_LOG, Address, pieces, provably, rarely, round_up
from bwgmma.programs.linear.schedule import LinearJob
from bwgmma.programs.vector_job import BY_BLOCK, BY_COLUMN, following

SPILL = STRIP * STEP  # What a load may claim past a chunk.


@dataclass(kw_only=True)
class ConvolutionJob(WindowJob, LinearJob):
    """B is not transposed, and its panels lie one after another, so that its loads are as long as they can be."""

    image_scale: Address
    channels: int

    def run(self) -> None:
        self.begin()
        self.begin_windows()
        self.load_numbers(self.scales_first, self.image_scale, 1)
        self.run_panels()

    def panel_offset(self, column: int) -> int:
        return column * self.k

    def find_a(self) -> int:
        """A chunk may have parts of several taps."""
        self.a_passing = following(self.a_passing, self.chunk * STRIP + SPILL, self.a_first, self.tmem_bytes)
        self.turn_to_strip(self.strip)
        tap_k = round_up(self.channels, STEP)
        down = 0 if self.taps_down == 1 else quotient(self.depth, tap_k * self.taps_across)
        channel = self.depth - tap_k * self.taps_across * down
        across = 0 if self.taps_across == 1 else quotient(channel, tap_k)
        channel -= tap_k * across
        done = 0
        while True:
            size = self._part_of_tap(channel, self.chunk_k - done)
            self.load_tap(self.a_passing + done * STRIP, self.strip, self.strip_rows, down, across, channel, size, 1)
            done += round_up(size, STEP)
            if provably(tap_k % self.chunk == 0 or tap_k == self.k) or done == self.chunk_k:
                return self.a_passing
            channel = 0
            across += 1
            if across == self.taps_across:
                across = 0
                down += 1

    def _part_of_tap(self, channel: int, room: int) -> int:
        """How many of its channels from this one on go into the chunk."""
        if provably(self.channels % self.chunk == 0):
            return self.chunk
        if provably(self.channels % STEP == 0 and self.chunk % self.channels == 0):
            return self.channels
        return min(self.channels - channel, room)

    def scale_and_add(self) -> None:
        """The image's scale joins the panel's, which saves each strip a pass."""
        if rarely(not self.row):
            self.set_size(pieces(self.columns, STRIP_LOG), STRIP)
            self.compute(self.lines, self.lines, BY_BLOCK, factor=self.scales_first)
            self.set_size(self.rows, self.columns)
        addend = self.lines + self.line if self.bias else self.scratch
        self.compute(self.sums, self.sums, BY_COLUMN | self.row_pass, factor=self.lines, addend=addend)
        if self.c_pass:
            self.compute(self.sums, self.sums, self.c_pass, addend=self.scratch)
