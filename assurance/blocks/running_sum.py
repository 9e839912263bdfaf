"""Online softmax's running sum, on operands of all sizes. In the tile, its top bits take a row of thousands of keys."""

import random
from collections.abc import Iterator

from assurance.blocks.replay import Cycle
from assurance.blocks.stages import Stages
from assurance.faults import part
from bwgmma.model import softmax_constants as const
from bwgmma.rtl.export.design import Design
from bwgmma.rtl.softmax.unit import CARRIED

LATENCY = 4


def design(tile: Design) -> Design:
    return part(tile, f"{tile.top}_next_state")


def cycles(block: Design) -> Iterator[Cycle]:
    rng = random.Random(1)
    stages = Stages(rng, LATENCY)
    yield Cycle({"rst": 1})
    for _ in range(20_000):
        given = {name: _runs(rng, block.inputs[name]) for name in ("i_carried", "i_total", "i_added", "i_boost")}
        carried = CARRIED.from_bits(given["i_carried"])
        mantissa = 0 if carried.nan else carried.correction.mantissa
        kept = given["i_total"] * mantissa >> const.CURVE_OUT_BITS + carried.correction.right_shift
        total = kept + (given["i_added"] >> const.SUM_BITS - const.RUNNING_SUM_FRACTION_BITS + carried.boost)
        yield from stages.offer(Cycle(given, {"o_total": total, "o_boost": carried.boost}), valid=rng.random() > 0.1)


def _runs(rng: random.Random, bits: int) -> int:
    """Often with long runs of ones or of zeros, for the carries."""
    first, second, third = (rng.getrandbits(bits) for _ in range(3))
    return rng.choice([first, first | second | third, first & second & third])
