"""What convolutions and pools share: windows that move over an image, and a linear layer's finish.

An image has *lines* of pixels, with each pixel's channels side by side. The result has a row for each window, and a
strip of it runs on from one line into the next. What a tap sees for a strip is loaded where it lies, with one strided
load for each of those lines. The rows for which it sees padding are loaded from a constant.

    TMEM: | sums | scratch | two sets of lines | ring of scales | maxima | ring of taps |
"""

from dataclasses import dataclass

from bwgmma.model.tile.constants import FRAGMENT
from bwgmma.model.tile.requests import shape
from bwgmma.programs.job import STRIP, STRIP_LOG, Address, provably, rarely, round_up, state
from bwgmma.programs.linear.finish import LinearFinish
from bwgmma.programs.linear.plan import LINES
from bwgmma.programs.vector_job import PLUS_ROW, ROW_NUMBERS, X_BF16


def quotient(number: int, divisor: int) -> int:
    """Rounded down. It counts, unless the divisor is a power of two."""
    if provably(divisor & divisor - 1 == 0):
        return number // divisor
    count = 0
    while number >= divisor:
        number -= divisor
        count += 1
    return count


@dataclass(kw_only=True)
class WindowJob(LinearFinish):
    """`a` is the image, and `a_stride` leads from a pixel to the next. `maxima` gets at most 16 numbers.

    The largest of them is the result's largest finite magnitude. The job needs 32 KiB of TMEM and 8 of SMEM.
    """

    padding: Address = 0  # A row of it, if any tap sees some.
    pads_with_zeros: int = 1  # Then a byte of it is enough, since a load fills its rows up with zeros.
    line_stride: int
    image_height: int
    image_width: int
    result_width: int
    # As a `model.convolution.Axis` has them.
    taps_down: int
    stride_down: int
    dilation_down: int
    before_down: int
    taps_across: int
    stride_across: int
    dilation_across: int
    before_across: int

    # The line of the result in which the strip starts: its first row, and where its first window lies in the image.
    line_row: int = state(0)
    line_top: int = state()
    line_at: int = state()

    def plan_rest_of_tmem(self) -> None:
        self.scales_first = self.numbers_first + self.line * (2 * LINES)
        self.maxima_first = self.scales_first + 3 * ROW_NUMBERS
        self.a_first = self.a_ring_first = self.maxima_first + ROW_NUMBERS

    def begin_windows(self) -> None:
        self.line_top = -self.before_down
        self.line_at = self.a - self.before_down * self.line_stride - self.before_across * self.a_stride

    def turn_to_strip(self, strip: int) -> None:
        while rarely(strip < self.line_row):
            self._move_lines(-1)
        while strip >= self.line_row + self.result_width:
            self._move_lines(1)

    def _move_lines(self, count: int) -> None:
        self.line_row += count * self.result_width
        self.line_top += count * self.stride_down
        self.line_at += count * self.stride_down * self.line_stride

    def load_tap(
        self, place: int, strip: int, rows: int, down: int, across: int, offset: int, size: int, width_log: int
    ) -> None:
        """Loads `size` bytes from `offset` on, of each pixel that the tap sees, into submatrices at `place`.

        A load that starts at a lower row claims as many rows past the last submatrix, though it leaves them alone.
        """
        below = down * self.dilation_down
        beside = across * self.dilation_across
        first = self._windows_in(self.before_across - beside)  # In a line, the first window whose tap is in the image.
        end = self.result_width - self._windows_in(self._overhang + beside)
        step = self.a_stride * self.stride_across
        row = self.line_row - strip  # Of the line's first window.
        line = self.line_top + below
        at = self.line_at + (self.line_stride * below + self.a_stride * beside + offset)
        self.tile.set_tile_height(STRIP_LOG)
        self.tile.set_tile_width(width_log)
        block = shape(STRIP, round_up(size, FRAGMENT << width_log))
        filled = 0
        while True:
            start = max(0, row + first)
            stop = min(rows, row + end)
            if start < stop and self._is_in_image(line):
                if self.padding and filled < start:
                    self._load_padding(place, filled, start, size, width_log, block)
                self._load_rows(place, start, stop, at + step * (start - row), step, size, width_log, block)
                filled = stop
            row += self.result_width
            if row >= rows:
                break
            line += self.stride_down
            at += self.line_stride * self.stride_down
        if self.padding and filled < rows:
            self._load_padding(place, filled, rows, size, width_log, block)

    @property
    def _overhang(self) -> int:
        """By how many pixels the first tap of a line's last window lies past the image."""
        return (self.result_width - 1) * self.stride_across - self.before_across - (self.image_width - 1)

    def _windows_in(self, pixels: int) -> int:
        """How many steps across it takes to pass so many pixels of padding."""
        if not self.padding:
            return 0
        return quotient(max(0, pixels) + (self.stride_across - 1), self.stride_across)

    def _is_in_image(self, line: int) -> bool:
        return not self.padding or 0 <= line < self.image_height

    def _load_padding(self, place: int, start: int, stop: int, size: int, width_log: int, block: int) -> None:
        self._load_rows(place, start, stop, self.padding, 0, 1 if self.pads_with_zeros else size, width_log, block)

    def _load_rows(
        self, place: int, start: int, stop: int, address: int, stride: int, size: int, width_log: int, block: int
    ) -> None:
        self.tile.set_load_stride(stride)
        self.tile.set_extent(shape(stop - start, size))
        self.tile.load_tiles(place + start * (FRAGMENT << width_log), address, block, keep=1)

    def note_maxima(self) -> None:
        mode = X_BF16 if self.narrows else 0
        self.tile.set_addend(self.maxima_first)
        is_first = not (self.row or self.column)
        self.tile.vector_max(self.sums, self.maxima_first, mode if is_first else mode | PLUS_ROW, magnitude=1)

    def store_maxima(self) -> None:
        self.store_numbers(self.maxima_first, self.maxima, min(self.m, STRIP))
