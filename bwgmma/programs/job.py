"""What every schedule has."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from bwgmma.model.tile.constants import FRAGMENT
from bwgmma.model.tile.requests import shape

STRIP_LOG = 4
STRIP = 1 << STRIP_LOG  # The rows of a submatrix of A or C, and the columns of one of B or C.
STEP_LOG = 5
STEP = 1 << STEP_LOG  # The elements of K in a submatrix.

Address = Annotated[int, "in global memory"]


def state(initial: int | None = None) -> Any:
    """Declares an attribute that is not in the record. Without an initial value, it must be set before it is read."""
    if initial is None:
        return dataclasses.field(init=False, repr=False, compare=False)
    return dataclasses.field(init=False, repr=False, compare=False, default=initial)


@dataclass(kw_only=True)
class Job:
    """A subclass's fields are the words of its record, and `run` is its program, in the Python that `compiler` takes.

    `self.tile.NAME(rs1, rs2, rd, flag=1)` issues a tile instruction.
    """

    tile: ClassVar[Any]
    # `run_job`'s operands for the job that follows, or zeros.
    next_record: int = 0
    next_program: int = 0
    next_sizes: int = 0

    def run(self) -> None:
        raise NotImplementedError

    @classmethod
    def field_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.init]

    @classmethod
    def address_fields(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.init and field.type in (Address, "Address")]

    def load_block(
        self,
        place: int,
        address: int,
        stride: int,
        rows: int,
        row_bytes: int,
        *,
        height_log: int = STRIP_LOG,
        width_log: int = 0,
        keep: int = 0,
        block: int = 0,
    ) -> None:
        """Cuts global rows into submatrices of `1 << height_log` rows and `1 << width_log` fragments.

        Zeros fill them up to the shape `block`, or without one to whole submatrices.
        """
        self.tile.set_load_stride(stride)
        self._describe_block(rows, row_bytes, height_log, width_log)
        self.tile.load_tiles(place, address, _filled(block, rows, row_bytes, height_log, width_log), keep=keep)

    def store_block(
        self,
        place: int,
        address: int,
        stride: int,
        rows: int,
        row_bytes: int,
        *,
        height_log: int = STRIP_LOG,
        width_log: int = 0,
        block: int = 0,
    ) -> None:
        """The reverse of `load_block`."""
        self.tile.set_store_stride(stride)
        self._describe_block(rows, row_bytes, height_log, width_log)
        self.tile.store_tiles(place, address, _filled(block, rows, row_bytes, height_log, width_log))

    def _describe_block(self, rows: int, row_bytes: int, height_log: int, width_log: int) -> None:
        self.tile.set_tile_height(height_log)
        self.tile.set_tile_width(width_log)
        self.tile.set_extent(shape(rows, row_bytes))


LINKS = tuple(Job.field_names())


def rarely(condition: object) -> bool:
    """As the whole test of an `if` or a `while`, it moves the body aside, so that the usual case takes no jump."""
    return bool(condition)


def provably(condition: object) -> bool:
    """Guards a short cut, which a program takes only if the compiler knows that the condition holds."""
    return bool(condition)


def address_of(optional: int) -> int:
    """A record's 0 means that there is no such array, so it gives an array at address 0 as 1."""
    return optional & -2


def pieces(count: int, size_log: int) -> int:
    """How many pieces of `2 ** size_log` it takes to cover the count."""
    return (count + ((1 << size_log) - 1)) >> size_log


def round_up(count: int, size: int) -> int:
    """To a multiple of `size`, which is a power of two."""
    return (count + (size - 1)) & -size


def piece(total: int, start: int, size: int) -> int:
    """The length of the piece at `start`, which is a multiple of `size`. Only the last piece can be shorter."""
    if provably(total <= size):
        return total
    if provably(total % size == 0):
        return size
    return min(total - start, size)


def _filled(block: int, rows: int, row_bytes: int, height_log: int, width_log: int) -> int:
    if provably(not block):
        return shape(round_up(rows, 1 << height_log), round_up(row_bytes, FRAGMENT << width_log))
    return block
