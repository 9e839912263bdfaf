"""What a host sends to a tile, whether that is the model or a simulator."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from bwgmma.model.tile.isa import INSTRUCTIONS, LANES, WORD

Answer = tuple[int, ...]


class Kind(enum.IntEnum):
    INSTRUCTION = 0
    WRITE = 1  # Over AXI4-Lite: `word` is the address, `mask` the strobes and `rs1` the data.
    READ = 2


class Request(NamedTuple):
    kind: int
    word: int
    mask: int = 1
    rs1: int = 0
    rd: int = 0
    rs2_0: int = 0
    rs2_1: int = 0
    rs2_2: int = 0
    rs2_3: int = 0

    @property
    def rs2(self) -> Answer:
        return self[-LANES:]


def issue(
    name: str, rs1: int = 0, rs2: int | Sequence[int] = 0, rd: int = 0, *, mask: int = 1, **flags: int
) -> Request:
    """An instruction with the values of its operands. One value for `rs2` goes to all four lanes."""
    if name not in INSTRUCTIONS:
        raise ValueError(f"the tile has no instruction {name!r}")
    word = INSTRUCTIONS[name].with_flags(flags) if flags else INSTRUCTIONS[name].bits
    return Request(
        Kind.INSTRUCTION, word, mask, rs1 & WORD, rd, *(rs2 if isinstance(rs2, Sequence) else (rs2,) * LANES)
    )


def shape(rows: int, row_bytes: int) -> int:
    """A copy's rd, and the setting `extent`."""
    return rows << 16 | row_bytes


def bus_write(address: int, value: int, strobes: int = 0xF) -> Request:
    return Request(Kind.WRITE, address, strobes, value)


def bus_read(address: int) -> Request:
    return Request(Kind.READ, address)


@dataclass
class Reply:
    answers: list[Answer] = field(default_factory=list)  # From the response port, in order.
    bus: list[int | None] = field(default_factory=list)  # The data of each read and 0 for a write; None for an error.
    cycles: int = 0
    interrupt: bool = False
    busy: bool = False


class Link(Protocol):
    def exchange(self, requests: Sequence[Request], *, answers: int = 0, cycles: int = 0, most: int = 0) -> Reply:
        """Runs until all requests are taken and this many answers have come; and while busy, for these cycles.

        With `most`, it is an error to take more cycles than that.
        """
        ...
