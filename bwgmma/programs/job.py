"""What every schedule has."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar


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
        return [field.name for field in dataclasses.fields(cls)]

    def record(self) -> list[int]:
        return [getattr(self, name) % 2**32 for name in self.field_names()]


def rarely(condition: object) -> bool:
    """As the whole test of an `if` or a `while`, it moves the body aside, so that the usual case takes no jump."""
    return bool(condition)


def address_of(optional: int) -> int:
    """A record's 0 means that there is no such array, so it gives an array at address 0 as 1."""
    return optional & -2


def pieces(count: int, size_log: int) -> int:
    """How many pieces of `2 ** size_log` it takes to cover the count."""
    return (count + ((1 << size_log) - 1)) >> size_log
