"""The count of instructions that a fault is named by. No simulation lasts until its upper bits change."""

import dataclasses
import random
from collections.abc import Iterator

from assurance.blocks.replay import Cycle
from assurance.faults import part
from bwgmma.model.tile.isa import Fault
from bwgmma.rtl.export.design import Design

CLEARED = "if (rst) count <= 32'd0;"


def design(tile: Design) -> Design:
    """Dispatch, with a count that starts from the input `value`."""
    dispatch = part(tile, f"{tile.top}_dispatch")
    assert dispatch.text.count(CLEARED) == 1
    return dataclasses.replace(dispatch, text=dispatch.text.replace(CLEARED, "if (rst) count <= value;"))


def cycles(_: Design) -> Iterator[Cycle]:
    rng, refused = random.Random(1), {"i_valid": 1, "i_fault": Fault.RANGE, "refusal_ready": 1}
    for ones in list(range(33)) * 30:
        start = rng.getrandbits(32) | (1 << ones) - 1
        yield Cycle({"rst": 1, "value": start})
        for n in range(3):
            yield Cycle(refused, {"refusal_valid": 1, "refusal_fault_info": start + n << 32})
