"""Variables whose values are never needed at the same time share a register."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from bwgmma.programs.compiler.blocks import Block, Liveness, live_out, needed_lines


def allocate(blocks: Sequence[Block], live: Liveness, fields: Sequence[str]) -> dict[str, int]:
    """The register of each variable. The fields start in the first ones."""
    interference = _interference(blocks, live, fields)
    groups = {name: {name} for name in interference}
    for line in (line for block in blocks for line in block.lines if line.is_move):
        ours, theirs = groups[line.written or ""], groups.get(str(line.operands[0]))
        # A move between two variables of one group is no word at all.
        if theirs and ours is not theirs and all(interference[name].isdisjoint(theirs) for name in ours):
            ours |= theirs
            groups |= dict.fromkeys(theirs, ours)
    registers = {name: number for number, field in enumerate(fields) for name in groups[field]}
    for name in sorted(interference, key=lambda each: (-len(interference[each]), each)):
        if name not in registers:
            taken = {registers.get(other) for member in groups[name] for other in interference[member]}
            registers |= dict.fromkeys(groups[name], next(n for n in itertools.count() if n not in taken))
    return defaultdict(int, registers)  # One that is never written may be any.


def _interference(blocks: Sequence[Block], live: Liveness, fields: Sequence[str]) -> dict[str, set[str]]:
    """For each variable that gets a value, those that are live meanwhile."""
    others = defaultdict(set[str], {name: set(fields) for name in fields})
    for block in blocks:
        needed = live_out(block, live)
        for line in needed_lines(block, needed):
            if line.written and not line.is_setting:
                others[line.written] |= needed - {line.operands[0]} if line.is_move else needed
    for name, neighbours in others.items():
        for neighbour in others.keys() & neighbours:
            others[neighbour].add(name)
    return dict(others)
