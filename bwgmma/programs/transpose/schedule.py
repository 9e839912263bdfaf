"""The schedule of a transposition, in submatrices of 16 x 16.

No engine moves single elements. But a reduction writes a number for each row side by side, which is a row of the
transpose if it has summed just one column. A *selector* has ones in that column, and as the argument of the step
function its zeros cancel even an Inf or a NaN.

    TMEM: | 16 selectors | x, x | y, y |
"""

from dataclasses import dataclass

from bwgmma.model.tile.requests import shape
from bwgmma.model.vector_constants import Function
from bwgmma.programs.job import STRIP, Address, piece
from bwgmma.programs.vector_job import BY_EACH, FACTOR_BF16, ROW_NUMBERS, X_BF16, Y_BF16, VectorJob

ROW_BYTES = 2 * STRIP  # Of a submatrix in BF16.
SUBMATRIX = STRIP * ROW_BYTES
X_AT = STRIP * SUBMATRIX
Y_AT = X_AT + 2 * SUBMATRIX
SELECT = Function.STEP | X_BF16 | BY_EACH | FACTOR_BF16


@dataclass(kw_only=True)
class TransposeJob(VectorJob):
    """x and y are BF16, and strides count bytes. It needs 16 KiB of TMEM."""

    x: Address
    y: Address
    selectors: Address  # The identity matrix of 16 x 16, as one row.
    x_stride: int
    y_stride: int
    rows: int
    columns: int

    def run(self) -> None:
        self.load_block(0, self.selectors, 0, STRIP, SUBMATRIX, width_log=1)
        turn = 0
        for row in range(0, self.rows, STRIP):
            for column in range(0, self.columns, STRIP):
                self._transpose(row, column, X_AT + turn, Y_AT + turn * 2)
                turn ^= SUBMATRIX

    def _transpose(self, row: int, column: int, x_at: int, y_at: int) -> None:
        rows = piece(self.rows, row, STRIP)
        columns = piece(self.columns, column, STRIP)
        block = shape(STRIP, ROW_BYTES)
        source = self.x + self.x_stride * row + column * 2
        self.load_block(x_at, source, self.x_stride, rows, columns * 2, width_log=1, block=block)
        self.set_size(rows, columns)
        self.tile.set_factor(x_at)
        for chosen in range(columns):
            self.tile.vector_sum(chosen * SUBMATRIX, y_at + chosen * ROW_NUMBERS, SELECT)
        self.set_size(columns, rows)
        self.compute(y_at, y_at, Y_BF16)
        target = self.y + self.y_stride * column + row * 2
        self.store_block(y_at, target, self.y_stride, columns, rows * 2, width_log=1, block=block)
