"""Variables whose values are never needed at the same time share a register."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Use(NamedTuple):
    """What one word does with the variables."""

    written: int | None
    read: set[int]
    successors: list[int]  # The words that can run next.


def allocate(uses: Sequence[Use], given: int) -> dict[int, int]:
    """The register of each variable. The variables from 0 up to `given` start with a value, in their own numbers."""
    rivals = defaultdict[int, set[int]](set)
    for use, needed in zip(uses, _needed_after(uses), strict=True):
        if use.written is not None:
            rivals[use.written] |= needed
    for variable, others in list(rivals.items()):
        for other in others:
            rivals[other].add(variable)
    registers = {variable: variable for variable in range(given)}
    for variable in sorted(rivals.keys() - registers.keys(), key=lambda each: (-len(rivals[each]), each)):
        taken = {registers.get(other) for other in rivals[variable]}
        registers[variable] = next(number for number in itertools.count() if number not in taken)
    return defaultdict(int, registers)  # One that is never written may be any.


def _needed_after(uses: Sequence[Use]) -> list[set[int]]:
    """For each word, the variables that a later one may read before they are written."""
    before, after = ([set[int]() for _ in uses] for _ in range(2))
    has_grown = True
    while has_grown:
        has_grown = False
        for place, use in reversed(list(enumerate(uses))):
            after[place] = set[int]().union(*(before[each] for each in use.successors))
            needed = after[place] - {use.written} | use.read
            has_grown |= len(needed) > len(before[place])
            before[place] = needed
    return after
