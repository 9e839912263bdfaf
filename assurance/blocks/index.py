"""The count of instructions that a fault is named by. No simulation lasts until its upper bits change."""

import random
from collections.abc import Iterator

from assurance.blocks.replay import Cycle
from assurance.faults import part, preset
from bwgmma.model.tile.isa import Fault
from bwgmma.rtl.export.design import Design


def design(tile: Design) -> Design:
    """Dispatch, with a count that starts from the input `value`."""
    return preset(part(tile, f"{tile.top}_dispatch"), "count", "value")


def cycles(_: Design) -> Iterator[Cycle]:
    rng, refused = random.Random(1), {"i_valid": 1, "i_fault": Fault.RANGE, "refusal_ready": 1}
    for ones in list(range(33)) * 30:
        start = rng.getrandbits(32) | (1 << ones) - 1
        yield Cycle({"rst": 1, "value": start})
        for n in range(3):
            yield Cycle(refused, {"refusal_valid": 1, "refusal_fault_info": start + n << 32})
