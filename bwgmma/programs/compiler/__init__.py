"""A schedule in plain Python, as a program for the sequencer. docs/reference/jobs.md describes the language.

`front_end` makes blocks of the source. `folding` specialises them, `pruning` drops what is then dead, and `settings`
moves settings out of loops. `allocation` gives the variables registers, and `assembly` writes the words.
"""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from bwgmma.model.tile import jobs
from bwgmma.model.tile.constants import WORD
from bwgmma.programs.compiler.allocation import allocate
from bwgmma.programs.compiler.assembly import Assembly
from bwgmma.programs.compiler.blocks import Block, Liveness, Pseudo, live_in, move
from bwgmma.programs.compiler.folding import folded
from bwgmma.programs.compiler.front_end import FrontEnd, attribute
from bwgmma.programs.compiler.pruning import drop_dead_lines, joined, skip_empty_blocks
from bwgmma.programs.compiler.settings import hoist_settings
from bwgmma.programs.job import Job

MAX_CACHED_PROGRAMS = 4096


@dataclass(frozen=True)
class Program:
    words: tuple[int, ...]
    fields: tuple[str, ...]  # Those of its record, in order.
    registers: int

    @property
    def sizes(self) -> int:
        """The third operand of `run_job`."""
        return jobs.job_sizes(max(len(self.fields), 1), len(self.words))

    def record(self, job: Job) -> list[int]:
        return [int(getattr(job, name)) & WORD for name in self.fields]


def program_of(kind: type[Job], known: Mapping[str, int] | None = None, nonzero: Collection[str] = ()) -> Program:
    """For the jobs whose fields have the `known` values, and whose `nonzero` addresses are present."""
    values = frozenset((name, int(value) & WORD) for name, value in (known or {}).items())
    return _specialised(kind, values, frozenset(nonzero))


@functools.cache
def _general(kind: type[Job]) -> tuple[list[Block], Liveness]:
    blocks = joined(FrontEnd(kind).blocks)
    return blocks, live_in(blocks)


@functools.lru_cache(MAX_CACHED_PROGRAMS)
def _specialised(kind: type[Job], values: frozenset[tuple[str, int]], nonzero: frozenset[str]) -> Program:
    known = dict(sorted(values))
    if strange := (known.keys() - kind.field_names()) | (nonzero - set(kind.address_fields())):
        raise ValueError(f"{kind.__name__} has no such field or address: {min(strange)}")
    fields = tuple(name for name in kind.field_names() if name not in known)
    given = {attribute(name): name in nonzero for name in fields}
    source, live = _general(kind)
    start = Block([move(attribute(name), value) for name, value in known.items()], (source[0],))
    blocks = folded([start, *source], live, given)
    live = drop_dead_lines(blocks)
    hoist_settings(blocks, live)
    blocks = folded(blocks, live, given)
    while True:  # A branch that goes with its empty blocks may leave more lines dead.
        live, count = drop_dead_lines(blocks), len(blocks)
        if len(blocks := skip_empty_blocks(blocks)) == count:
            break
    if any(isinstance(line.op, Pseudo) for block in blocks for line in block.lines):
        raise ValueError(f"{kind.__name__} divides at run time, which the sequencer can do only by a power of two")
    assembly = Assembly(blocks, allocate(blocks, live, list(given)))
    if len(assembly) > jobs.PROGRAM_WORDS:
        raise ValueError(f"the program has {len(assembly):,} words, past the limit of {jobs.PROGRAM_WORDS:,}")
    if assembly.registers > jobs.SEQUENCER_REGISTERS:
        raise ValueError(
            f"the program needs {assembly.registers} registers, past the limit of {jobs.SEQUENCER_REGISTERS}"
        )
    return Program(assembly.words(), fields, assembly.registers)
