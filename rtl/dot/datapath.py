"""What the dot unit needs of each kind of rule."""

from abc import ABC, abstractmethod

from amaranth.hdl import Module, Value
from amaranth.lib import data

from bwgmma.model.config import DotConfig
from bwgmma.model.formats import FP16, FP32, Format
from bwgmma.rtl.dot.operands import FloatOperands
from bwgmma.rtl.lib.formats import field, float_layout
from bwgmma.rtl.lib.pipeline import Pipeline
from bwgmma.rtl.lib.style import Style

ADDEND = float_layout(FP32)
INFINITY = FP32.overflow_code
NAN = FP32.magnitude_mask


class Datapath(ABC):
    """The arithmetic for those of a build's formats that share a kind of rule."""

    cuts: int
    style = Style.ASIC  # A datapath without optional cuts keeps these stages and adders on any target.
    layout: data.Layout  # Of a decoded operand.

    def __init__(self, config: DotConfig, formats: tuple[Format, ...]) -> None:
        self.config, self.formats = config, formats

    @abstractmethod
    def decode(self, m: Module, name: str, packed: Value, code: Value) -> data.View: ...

    @abstractmethod
    def compute(self, pipe: Pipeline, a: data.View, b: data.View, request: data.View) -> Value:
        """The result's word after `cuts` cuts. An FP16 result is still FP32 here, rounded to odd."""


class FloatDatapath(Datapath):
    def __init__(self, config: DotConfig, formats: tuple[Format, ...]) -> None:
        super().__init__(config, formats)
        self.operands = FloatOperands({fmt: config.rules[fmt] for fmt in formats})
        self.layout = self.operands.layout

    def decode(self, m: Module, name: str, packed: Value, code: Value) -> data.View:
        return self.operands.decode(m, name, packed, code)


def accumulates_in_fp16(config: DotConfig, request: data.View) -> Value:
    return field(request, "c_format", config.accumulators[0].port_code) == FP16.port_code
