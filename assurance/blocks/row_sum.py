"""The sum of a row's probabilities, up to the longest row of the largest weights, which softmax itself never gives."""

import random
from collections.abc import Iterator

from assurance.blocks.replay import Cycle
from assurance.blocks.stages import Stages
from assurance.faults import part
from bwgmma.model import softmax_constants as const
from bwgmma.model.tile.constants import MOST_KEYS
from bwgmma.rtl.export.design import Design
from bwgmma.rtl.softmax.layouts import MANTISSA_BITS, WEIGHT
from bwgmma.rtl.softmax.total import RowSum


def design(tile: Design) -> Design:
    return part(tile, f"{tile.top}_softmax_added")


def cycles(block: Design) -> Iterator[Cycle]:
    rng = random.Random(1)
    stages, lanes = Stages(rng, RowSum.latency), block.inputs["i_weights"] // WEIGHT.size
    yield Cycle({"rst": 1})
    lengths = [MOST_KEYS // lanes] * 8 + [round((MOST_KEYS // lanes) ** rng.random() ** 3) for _ in range(400)]
    for length in lengths:
        total, shift_bits = 0, rng.choice([0, 0, rng.randint(1, const.RIGHT_SHIFT_BITS)])
        for left in reversed(range(length)):
            weights = [(rng.getrandbits(MANTISSA_BITS), rng.getrandbits(shift_bits)) for _ in range(lanes)]
            total += sum(mantissa << const.SUM_BITS - const.CURVE_OUT_BITS >> shift for mantissa, shift in weights)
            packed = sum((m | shift << MANTISSA_BITS) << WEIGHT.size * n for n, (m, shift) in enumerate(weights))
            transfer = Cycle({"i_weights": packed, "i_last": not left}, {"o_total": total})
            if rng.random() < 0.1:
                yield from stages.offer(transfer, valid=False)
            yield from stages.offer(transfer, answered=not left)
