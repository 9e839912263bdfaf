"""An issued instruction as the decoder leaves it: its engine, its work, and what it touches."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.constants import FRAGMENT, SMEM_BASE, fragments
from bwgmma.model.tile.isa import instruction_of
from bwgmma.model.timing.operands import Numbers
from bwgmma.model.timing.program import PLACES, SIZES
from bwgmma.model.timing.work import Work, work_of


class Command(NamedTuple):
    engine: str
    work: Work
    touches: int  # A bit for each fragment of TMEM and then of SMEM, like the next.
    writes: int
    c_format: int | None  # Of a product.


@functools.lru_cache(maxsize=8)
def commands_of(config: TileConfig) -> Callable[[tuple[int, ...], tuple[int, ...]], Command]:
    """A function from an `Issue`'s kind and places to its command. A job has few different ones."""
    return functools.lru_cache(maxsize=1 << 14)(functools.partial(_command, config))


def _command(config: TileConfig, kind: tuple[int, ...], places: tuple[int, ...]) -> Command:
    word, *sizes = kind
    instruction = instruction_of(word)
    assert instruction
    engine = instruction.engine
    values = dict(zip((*SIZES[engine], *PLACES[engine]), (*sizes, *places), strict=True))
    x, touches, writes = Numbers(config, values), 0, 0
    for access in x.used(instruction.accesses.values()):
        span = x.span(access)
        start = span.start - SMEM_BASE + config.tmem_bytes if span.start >= SMEM_BASE else span.start
        bits = (2 ** fragments(len(span)) - 1) << (start // FRAGMENT)
        touches |= bits
        if access is instruction.destination:
            writes = bits
    return Command(engine, work_of(instruction, word, x), touches, writes, values.get("c_format"))
