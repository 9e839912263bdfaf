"""What a build's parameters and the instruction set mean for the widths in the tile."""

import enum
from dataclasses import dataclass
from typing import Any

from amaranth.hdl import Cat, Const, Value
from amaranth.lib import data

from bwgmma.model.formats import FP16
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.constants import FRAGMENT_SIZE, LANES, MOST_ROWS, fragments, log2
from bwgmma.model.tile.isa import INSTRUCTIONS, Instruction
from bwgmma.rtl.tile.memory.banks import FRAGMENT_BITS

GLOBAL_BITS = 32 - FRAGMENT_SIZE
COUNT_BITS = (MOST_ROWS - 1).bit_length()
OPERANDS = {"word": 32, "mask": LANES, "rs1": 32, "rs2": FRAGMENT_BITS, "rd": 32}
FAULT_INFO = data.StructLayout({"word": 32, "index": 32})  # What the status would say of an instruction.
JOB_PHASE = data.StructLayout({"in_job": 1, "begins": 1, "ends": 1})  # Each job of a chain begins; the chain ends.


class Origin(enum.IntEnum):
    """Where a request came from, and so where its answer goes."""

    PORT = 0
    WINDOW = 1
    BUS_READ = 2
    BUS_WRITE = 3


def instructions_of(engine: str) -> list[Instruction]:
    return [each for each in INSTRUCTIONS.values() if each.engine == engine]


@dataclass(frozen=True)
class Plan:
    """Local addresses count fragments. SMEM lies above TMEM: the top bit tells them apart."""

    config: TileConfig

    @property
    def local_bits(self) -> int:
        return log2(fragments(max(self.config.tmem_bytes, self.config.smem_bytes))) + 1

    @property
    def tmem_bits(self) -> int:
        return log2(fragments(self.config.tmem_bytes))

    @property
    def smem_bits(self) -> int:
        return log2(fragments(self.config.smem_bytes))

    @property
    def operand_fragments(self) -> int:
        return fragments(self.config.dot.operand_bits // 8)

    def most_sources(self, engine: str | None = None) -> int:
        """Of an instruction of this engine, or of any."""
        instructions = instructions_of(engine) if engine else INSTRUCTIONS.values()
        return max(len(each.sources_in(self.config)) for each in instructions)

    @property
    def footprint(self) -> Any:
        """What an instruction touches, each from `start` up to `end`. An unused span ends at 0, and so meets none."""
        local = data.StructLayout({"start": self.local_bits, "end": self.local_bits + 1})
        in_global = data.StructLayout({"start": GLOBAL_BITS, "end": GLOBAL_BITS})
        return data.StructLayout(
            {
                "write": local,
                "reads": data.ArrayLayout(local, self.most_sources()),
                "transfer": in_global,
                "has_half_c": int(FP16 in self.config.accumulators),
            }
        )


def overlap(x: data.View, y: data.View) -> Value:
    return (x.start < y.end) & (y.start < x.end)


def in_bytes(fragment: Value) -> Value:
    return Cat(Const(0, FRAGMENT_SIZE), fragment)
