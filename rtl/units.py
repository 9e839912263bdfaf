"""From a configuration to its hardware."""

from bwgmma.model.config import ConvertConfig, DotConfig, MmaConfig, SoftmaxConfig, UnitConfig
from bwgmma.rtl.block import Block
from bwgmma.rtl.convert import Convert
from bwgmma.rtl.dot import Dot
from bwgmma.rtl.mma import Mma
from bwgmma.rtl.softmax.unit import Softmax


def make_unit(config: UnitConfig) -> Block:
    match config:
        case DotConfig():
            return Dot()
        case MmaConfig():
            return Mma(config)
        case SoftmaxConfig():
            return Softmax(config)
        case ConvertConfig():
            return Convert(config)
