"""The cycles of a lone unit whose inputs come at the full rate, from reset to its last result."""

from bwgmma.model.config import ConvertConfig, DotConfig, SoftmaxConfig
from bwgmma.model.convert import Conversion
from bwgmma.model.formats import SCALE_BLOCK
from bwgmma.model.timing import latencies


def dot_cycles(config: DotConfig, results: int, groups: int) -> int:
    """One group of all results goes in after another, so a few results must wait for their own sums."""
    latency = latencies.dot(config)
    return (groups - 1) * max(results, latency + 1) + results + latency


def softmax_cycles(config: SoftmaxConfig, rows: int, length: int) -> int:
    transfers = -(-length // config.lanes)
    return rows * transfers + 2 * (transfers - 1) + latencies.softmax(config)


def convert_cycles(config: ConvertConfig, count: int, how: Conversion) -> int:
    skipped = 0 if how.seed is None else how.offset % config.lanes  # The generator starts at a multiple of the lanes.
    finding_scale = SCALE_BLOCK // config.lanes - 1 if how.blocks else 0
    return -(-(skipped + count) // config.lanes) + finding_scale + latencies.converter(config)
