"""What the schedules that use the vector unit share: parts of its mode word, and copies of a row of numbers."""

from dataclasses import dataclass

from bwgmma.model.tile.constants import FRAGMENT_SIZE
from bwgmma.model.tile.requests import shape
from bwgmma.model.tile.vector_modes import MODE, Operand, mode
from bwgmma.programs.job import Job, address_of, pieces

BY_CONSTANT, BY_BLOCK, BY_ROW, BY_COLUMN, BY_EACH, BY_X = (mode(factor=kind) for kind in Operand if kind)
PLUS_CONSTANT, PLUS_ROW, PLUS_COLUMN, PLUS_EACH = (
    mode(addend=kind) for kind in (Operand.CONSTANT, Operand.ROW, Operand.COLUMN, Operand.EACH)
)
X_BF16, FACTOR_BF16, ADDEND_BF16, Y_BF16, NEGATE = (
    mode(**{name: 1}) for name in ("x_bf16", "factor_bf16", "addend_bf16", "y_bf16", "negate")
)
WORD_PLACE = MODE["word"].start
ONE, TWO, SMALLEST_NORMAL, MINUS = 0x3F80_0000, 0x4000_0000, 0x0080_0000, 0x8000_0000  # As FP32, and its sign.
ROW_VALUES = 64  # Bytes: a number for each row of a strip.


@dataclass(kw_only=True)
class VectorJob(Job):
    def _describe_numbers(self, count: int) -> int:
        self.tile.set_tile_height(0)
        self.tile.set_tile_width(0)
        self.tile.set_extent(shape(1, count << 2))
        return shape(1, pieces(count, 2) << FRAGMENT_SIZE)

    def _load_numbers(self, place: int, address: int, count: int) -> None:
        self.tile.load_tiles(place, address_of(address), self._describe_numbers(count))

    def _store_numbers(self, place: int, address: int, count: int) -> None:
        self.tile.store_tiles(place, address, self._describe_numbers(count))
