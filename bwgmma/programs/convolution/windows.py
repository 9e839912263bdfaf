"""What convolutions and pools share: windows that move over an image, and a linear layer's finish.

An image has *lines* of pixels, with each pixel's channels side by side. The result has a row for each window, and a
strip of it runs on from one line into the next. What a tap sees for a strip is loaded where it lies, with one strided
load, or one for each of those lines. The rows for which it sees padding are loaded from a constant.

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
    """Rounded down, for a divisor that the compiler knows. The guess is never too large, even if it overflows."""
    if provably(divisor & divisor - 1 == 0):
        return number // divisor
    count = 0xFFFF // divisor * (number + 1) >> 16
    while rarely(divisor * count + divisor <= number):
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

    # The strip whose taps are being loaded, and the line of the result in which it starts.
    tap_strip: int = state()
    tap_rows: int = state()
    tap_line: int = state()
    tap_log: int = state()  # Of the fragments in a row of a submatrix.
    tap_place: int = state()
    tap_bytes: int = state()

    def plan_rest_of_tmem(self) -> None:
        self.scales_first = self.numbers_first + self.line * (2 * LINES)
        self.maxima_first = self.scales_first + 3 * ROW_NUMBERS
        self.a_first = self.a_ring_first = self.maxima_first + ROW_NUMBERS

    def aim_taps(self, strip: int, rows: int, width_log: int) -> None:
        self.tap_strip = strip
        self.tap_rows = rows
        self.tap_log = width_log
        self.tap_line = quotient(strip, self.result_width)

    def load_tap(self, place: int, down: int, across: int, offset: int, size: int) -> None:
        """Loads `size` bytes from `offset` on, of each pixel that the tap sees, into submatrices at `place`.

        A load that starts at a lower row claims as many rows past the last submatrix, though it leaves them alone.
        """
        self.tap_place = place
        self.tap_bytes = size
        self.tile.set_tile_height(STRIP_LOG)
        self.tile.set_tile_width(self.tap_log)
        beside = self.dilation_across * across - self.before_across
        if self._keeps_lines:
            self._load_at_once(down, beside, self.a + offset)
        else:
            self._load_by_line(down, beside, self.a + offset)

    @property
    def _keeps_lines(self) -> bool:
        """Whether the result's lines are as long as the image's, so that a tap sees one pixel after another."""
        is_dense = self.line_stride == self.a_stride * self.image_width
        return is_dense and self.stride_down == self.stride_across == 1 and self.result_width == self.image_width

    @property
    def _line_start(self) -> int:
        """The row of the first window in the strip's first line, counted from the strip's own first row."""
        return self.result_width * self.tap_line - self.tap_strip

    def _load_at_once(self, down: int, beside: int, image: int) -> None:
        """Where the tap lies beside the image, that gives it pixels of another line, which padding then replaces."""
        rows = self.tap_rows
        width = self.image_width
        pixel = self.tap_strip + width * self.dilation_down * down - width * self.before_down + beside
        if rarely(self.padding and not 0 <= pixel <= self.image_height * width - rows):
            start = min(max(0, -pixel), rows)
            stop = max(start, min(rows, self.image_height * width - pixel))
            self._pad(0, start)
            self._pad(stop, rows)
            if start < stop:
                self._load_rows(start, stop, image + self.a_stride * (pixel + start), self.a_stride)
        else:
            self._load_rows(0, rows, image + self.a_stride * pixel, self.a_stride)
        if self.padding and beside:
            start = self._line_start
            stop = start - beside
            if beside > 0:
                start = stop + width
                stop = start + beside
            while start < rows:
                if stop > 0:
                    self._load_padding(max(0, start), min(rows, stop))
                start += width
                stop += width

    def _load_by_line(self, down: int, beside: int, image: int) -> None:
        """In each line, the tap lies in the image for the windows from `first` up to `end`."""
        overhang = beside + (self.result_width - 1) * self.stride_across - (self.image_width - 1)
        first = self._windows_in(-beside)
        end = self.result_width - self._windows_in(overhang)
        step = self.a_stride * self.stride_across
        line = self.stride_down * self.tap_line + self.dilation_down * down - self.before_down
        row = self._line_start
        filled = 0
        while True:
            start = max(0, row + first)
            stop = min(self.tap_rows, row + end)
            if start < stop and (not self.padding or 0 <= line < self.image_height):
                self._pad(filled, start)
                pixel = self.stride_across * (start - row) + beside
                self._load_rows(start, stop, image + self.line_stride * line + self.a_stride * pixel, step)
                filled = stop
            row += self.result_width
            if row >= self.tap_rows:
                break
            line += self.stride_down
        self._pad(filled, self.tap_rows)

    def _windows_in(self, pixels: int) -> int:
        """How many steps across it takes to pass so many pixels of padding."""
        if not self.padding:
            return 0
        return quotient(max(0, pixels) + (self.stride_across - 1), self.stride_across)

    def _pad(self, start: int, stop: int) -> None:
        if self.padding and start < stop:
            self._load_padding(start, stop)

    def _load_padding(self, start: int, stop: int) -> None:
        self._load(start, stop, self.padding, 0, 1 if self.pads_with_zeros else self.tap_bytes)

    def _load_rows(self, start: int, stop: int, address: int, stride: int) -> None:
        self._load(start, stop, address, stride, self.tap_bytes)

    def _load(self, start: int, stop: int, address: int, stride: int, size: int) -> None:
        width = FRAGMENT << self.tap_log
        self.tile.set_load_stride(stride)
        self.tile.set_extent(shape(stop - start, size))
        block = shape(STRIP, round_up(self.tap_bytes, width))
        self.tile.load_tiles(self.tap_place + start * width, address, block, keep=1)

    def note_maxima(self) -> None:
        mode = X_BF16 if self.narrows else 0
        self.tile.set_addend(self.maxima_first)
        is_first = not (self.row or self.column)
        self.tile.vector_max(self.sums, self.maxima_first, mode if is_first else mode | PLUS_ROW, magnitude=1)

    def store_maxima(self) -> None:
        self.store_numbers(self.maxima_first, self.maxima, min(self.m, STRIP))
