"""What a build's parameters mean for the parts of the tile: widths, queue depths and the engines' commands."""

import enum
import functools
from dataclasses import dataclass
from typing import Any

from amaranth.hdl import Cat, Const, Signal, Value, signed
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.config import TILE_K
from bwgmma.model.formats import PORT_CODE_BITS, SCALE_BITS
from bwgmma.model.softmax_constants import OUT_SCALE_BITS
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.isa import FRAGMENT, LANES, MOST_KEYS, MOST_ROWS
from bwgmma.rtl.block import Block
from bwgmma.rtl.tile.banks import FRAGMENT_BITS, read_port, write_port
from bwgmma.rtl.tile.walker import FRAGMENT_SIZE, walk

GLOBAL_BITS = 32 - FRAGMENT_SIZE
COUNT_BITS = (MOST_ROWS - 1).bit_length()
OPERANDS = {"word": 32, "mask": LANES, "rs1": 32, "rs2": FRAGMENT_BITS, "rd": 32}
CULPRIT = data.StructLayout({"word": 32, "index": 32})


class Origin(enum.IntEnum):
    """Where a request came from, and so where its answer goes."""

    PORT = 0
    WINDOW = 1
    BUS_READ = 2
    BUS_WRITE = 3


class Chore(enum.IntEnum):
    """What the scalar engine does before it answers."""

    NOTHING = 0
    READ = 1
    WRITE = 2
    CONVERT = 3


def log2(value: int) -> int:
    return value.bit_length() - 1


def fragments(size: int) -> int:
    return -(-size // FRAGMENT)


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
    def entries(self) -> dict[str, int]:
        """How many instructions each engine holds, waiting or under way."""
        deep = {"array": 6, "load": 4, "store": 4, "softmax": 2, "vector": 4, "scalar": 2}
        # A B that is kept in a RAM takes a whole operation to load.
        return deep if self.config.dot_units >= 4 else dict.fromkeys(deep, 2) | {"array": 2 + self.config.is_narrow}

    @property
    def read_spans(self) -> dict[str, tuple[int, ...]]:
        """Which of a footprint's read spans each engine can have."""
        array = (0, 1, *(2, 3) * self.config.dot.scales, *(4,) * self.config.sparse)
        return {"array": array, "load": (), "store": (0,), "softmax": (0, 1, 2), "vector": (0, 1), "scalar": (0,)}

    @property
    def footprint(self) -> Any:
        """What an instruction touches, each from `start` up to `end`. An unused span ends at 0."""
        local = data.StructLayout({"start": self.local_bits, "end": self.local_bits + 1})
        reads = data.ArrayLayout(local, max(n for spans in self.read_spans.values() for n in spans) + 1)
        return data.StructLayout(
            {"write": local, "reads": reads, "far": data.StructLayout({"start": GLOBAL_BITS, "end": GLOBAL_BITS})}
        )

    @property
    def commands(self) -> dict[str, data.StructLayout]:
        config, tmem, code = self.config, self.tmem_bits, PORT_CODE_BITS
        scaled, sparse, rich = int(config.dot.scales), int(config.sparse), int(config.converter.scales)
        copy = {
            "local": self.local_bits,
            "far": GLOBAL_BITS,
            "stride": GLOBAL_BITS,
            "last_row": COUNT_BITS,
            "last_fragment": COUNT_BITS,
            "culprit": CULPRIT,
        }
        fields: dict[str, dict[str, Any]] = {
            "array": {
                "a": tmem,
                "b": self.smem_bits,
                "c": tmem,
                "a_format": code,
                "b_format": code,
                "c_format": code,
                "last_group": log2(TILE_K // min(rule.group for rule in config.dot.rules.values())),
                "transposed": 1,
                "zero": 1,
                "saturate": 1,
                "scaled": scaled,
                "a_scales": tmem * scaled,
                "b_scales": tmem * scaled,
                "sparse": sparse,
                "positions": tmem * sparse,
            },
            "load": copy,
            "store": copy,
            "softmax": {
                "scores": tmem,
                "result": tmem,
                "previous": tmem,
                "mask": tmem,
                "stride": tmem,
                "online": 1,
                "first": 1,
                "masked": 1,
                "last_key": log2(MOST_KEYS),
                "diagonal": signed(log2(MOST_KEYS) + 2),
                "scale": 32,
                "out_scale": signed(OUT_SCALE_BITS),
                "format": code,
            },
            "vector": {
                "source": tmem,
                "other": tmem,
                "stride": tmem,
                "last": COUNT_BITS,
                "converts": 1,
                "divides": 1,
                "dense": 1,
                "source_format": code,
                "format": code,
                "rounding": 2,
                "saturate": 2,
                "scale": SCALE_BITS * rich,
                "mx": 2 * rich,
                "seed": 32 * config.generator,
                "random_row": 32 * config.generator,
            },
            "scalar": {
                "data": FRAGMENT_BITS,
                "chore": 2,
                "address": self.local_bits,
                "lane": 2,
                "one_word": 1,
                "strobes": FRAGMENT,
                "answers": 1,
                "origin": 2,
            },
        }
        return {engine: data.StructLayout(each) for engine, each in fields.items()}

    @property
    def operand_fragments(self) -> int:
        return fragments(self.config.dot.operand_bits // 8)

    def engine(
        self, name: str, reads: dict[str, int], writes: dict[str, int], address_bits: int | None = None
    ) -> dict[str, Any]:
        """The ports that every engine has. Memory ports are given with their widths in fragments."""
        bits = address_bits or self.tmem_bits
        return {
            "command": In(stream.Signature(self.commands[name])),
            "done": Out(1),
            **{port: Out(read_port(bits, width)) for port, width in reads.items()},
            **{port: Out(write_port(bits, width)) for port, width in writes.items()},
        }


class Engine(Block):
    """Takes commands in order, and pulses `done` as each one has taken effect."""

    command: stream.Interface
    done: Signal

    def __init__(self, plan: Plan, ports: dict[str, Any]) -> None:
        self._plan, self._fpga = plan, plan.config.fpga
        self._walk = functools.partial(walk, gapless=not plan.config.is_narrow)
        super().__init__(ports)


def in_bytes(fragment: Value) -> Value:
    return Cat(Const(0, FRAGMENT_SIZE), fragment)
