"""The form in which the compiler holds a program: basic blocks, in the order of the source.

A loop is a run of blocks that ends with a jump back to its first, the *header*. The only way into it is from the block
before the header.
"""

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bwgmma.model.tile.jobs import Op

Operand = str | int  # A variable's name, or a constant from 0 to 2^32 - 1.
HELD = "held"  # What `HOLD` writes. The compiler treats it as one more setting.
TURNS_OF_A_LOOP = 8
RARE = 1 / 8  # The odds of a rare branch.


class Pseudo(enum.Enum):
    """Operations that the sequencer lacks, so that they must fold away."""

    DIVIDE = enum.auto()
    REMAINDER = enum.auto()
    PROVE = enum.auto()


class Line(NamedTuple):
    op: Op | Pseudo
    written: str | None  # A variable, or for `ISSUE` and `HOLD` a setting.
    operands: tuple[Operand, ...]
    funct7: int = 0
    captured: tuple[str, ...] = ()  # The settings that it reads.

    @property
    def is_setting(self) -> bool:
        return self.written is not None and self.op in (Op.ISSUE, Op.HOLD)

    @property
    def is_move(self) -> bool:
        return self.op is Op.ADD and self.operands[1] == 0


def move(variable: str, value: Operand) -> Line:
    return Line(Op.ADD, variable, (value, 0))


@dataclass(eq=False)
class Block:
    """With two targets its last line is `IF_EQUAL` or `IF_LESS`, and it goes to the first target if that holds."""

    lines: list[Line] = field(default_factory=list)
    targets: tuple["Block", ...] = ()
    is_rare: bool = False


def loops(blocks: Sequence[Block]) -> dict[Block, slice]:
    """The places of each loop's blocks, by its header."""
    places = {block: place for place, block in enumerate(blocks)}
    return {
        target: slice(places[target], place + 1)
        for place, block in enumerate(blocks)
        for target in block.targets
        if places[target] <= place
    }


def frequencies(blocks: Sequence[Block]) -> dict[Block, float]:
    """A guess at how often each runs."""
    result, headers = dict.fromkeys(blocks, 0.0) | {blocks[0]: 1.0}, loops(blocks)
    passed = set[Block]()
    for block in blocks:
        passed.add(block)
        result[block] *= TURNS_OF_A_LOOP if block in headers else 1
        odds = {each: TURNS_OF_A_LOOP - 1 if each in passed else RARE if each.is_rare else 1 for each in block.targets}
        for target in odds.keys() - passed:
            result[target] += result[block] * odds[target] / sum(odds.values())
    return result


Liveness = Mapping[Block, set[str]]


def live_in(blocks: Sequence[Block]) -> Liveness:
    """For each block, the variables and settings whose values at its start can matter to an instruction."""
    live = {block: set[str]() for block in blocks}
    has_grown = True
    while has_grown:
        has_grown = False
        for block in reversed(blocks):
            needed = live_out(block, live)
            for _ in needed_lines(block, needed):
                pass
            has_grown |= len(needed) > len(live[block])
            live[block] = needed
    return live


def live_out(block: Block, live: Liveness) -> set[str]:
    return set[str]().union(*(live[target] for target in block.targets))


def needed_lines(block: Block, live: set[str]) -> Iterator[Line]:
    """The lines that matter, last first. It updates `live`, which holds what is live after the line at hand."""
    for line in reversed(block.lines):
        if line.written is None or line.written in live:
            yield line
            live.discard(line.written)
            live.update(line.captured, [each for each in line.operands if isinstance(each, str)])
