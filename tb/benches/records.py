"""The instructions' records worked out on numbers, and operands drawn from them.

So a new instruction is in the random programs as soon as it has a record.
"""

import random
from collections.abc import Callable

from bwgmma.model.tile.constants import FRAGMENT, SMEM_BASE, Fault
from bwgmma.model.tile.effects import Place
from bwgmma.model.tile.isa import Instruction
from bwgmma.model.timing import operands

REGISTERS = ("rs1", "rs2", "rd")


class Numbers(operands.Numbers):
    """`values` has the three registers and every setting."""

    def fault_of(self, instruction: Instruction) -> Fault:
        """What the record foretells. It cannot foretell a bus error."""
        found = {check.fault for check in instruction.checks if check.fails(self)}
        tmem, smem = range(self.config.tmem_bytes), range(SMEM_BASE, SMEM_BASE + self.config.smem_bytes)
        for access in self.used(instruction.accesses.values()):
            span, memories = self.span(access), {Place.SMEM: [smem], Place.EITHER: [tmem, smem]}.get(access.place)
            if span.start % access.alignment:
                found.add(Fault.MISALIGNED)
            if not any(span.start in each and span.stop <= each.stop for each in memories or [tmem]):
                found.add(Fault.RANGE)
        if (transfer := instruction.transfer) and transfer.stride:
            rows, row_bytes = divmod(self[transfer.shape], 1 << 16)
            if self["rs2"] + (rows - 1) * self[transfer.stride] + row_bytes > SMEM_BASE:
                found.add(Fault.RANGE)
        elif transfer and self["rs2"] + FRAGMENT > SMEM_BASE:
            found.add(Fault.RANGE)
        if instruction.destination:
            written = self.span(instruction.destination)
            for source in self.used(instruction.sources):
                read = self.span(source)
                is_in_place = source.may_be_destination and read.start == written.start
                if read.start < written.stop and written.start < read.stop and not is_in_place:
                    found.add(Fault.OVERLAP)
        return min(found, default=Fault.NONE)


def draw_operands(
    rng: random.Random, instruction: Instruction, address: Callable[[Place], int], global_address: Callable[[bool], int]
) -> dict[str, int]:
    """An address where the record has one. Elsewhere a count, a shape or any word, one of which should suit."""
    values = {
        name: rng.choice(
            [rng.randint(1, 3), rng.randint(1, 3) << 16 | FRAGMENT * rng.randint(1, 4), rng.getrandbits(32)]
        )
        for name in REGISTERS
    }
    for access in instruction.accesses.values():
        if access.at in REGISTERS:
            at = address(access.place) + access.alignment * rng.randrange(FRAGMENT // access.alignment)
            values[access.at] = at // FRAGMENT if access.place is Place.TMEM_FRAGMENT else at
    if instruction.transfer:
        values["rs2"] = global_address(instruction.transfer.writes)
    return values
