"""From a configuration to its hardware."""

from bwgmma.model.builds import UnitConfig
from bwgmma.model.config import ConvertConfig, DotConfig, MmaConfig, SoftmaxConfig, VectorConfig
from bwgmma.model.tile.config import TileConfig
from bwgmma.rtl.convert.unit import Convert
from bwgmma.rtl.dot.unit import Dot
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.mma.unit import Mma
from bwgmma.rtl.softmax.unit import Softmax
from bwgmma.rtl.tile.unit import Tile
from bwgmma.rtl.vector.unit import Vector


def make_unit(config: UnitConfig) -> Block:
    match config:
        case DotConfig():
            return Dot(config)
        case MmaConfig():
            return Mma(config)
        case SoftmaxConfig():
            return Softmax(config)
        case ConvertConfig():
            return Convert(config)
        case VectorConfig():
            return Vector(config)
        case TileConfig():
            return Tile(config)
