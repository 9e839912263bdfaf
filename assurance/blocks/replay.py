"""A model of a block works out every cycle's inputs and outputs beforehand, and Verilator replays them."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bwgmma.rtl.export.design import Design
from bwgmma.tb.toolchain import process
from bwgmma.tb.toolchain.verilator import VerilatorBuild, power_up_arguments

MAIN = Path(__file__).with_name("replay.cpp")


@dataclass
class Cycle:
    """An input that is left out is 0, and an output that is left out may be anything. So may its `unknown` bits."""

    given: dict[str, int] = field(default_factory=dict)
    wanted: dict[str, int] = field(default_factory=dict)
    unknown: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class BlockBench:
    """`design` takes the block out of a tile's Verilog, and `cycles` is given that block."""

    design: Callable[[Design], Design]
    cycles: Callable[[Design], Iterator[Cycle]]


class Replay:
    def __init__(self, bench: BlockBench, tile: Design) -> None:
        self.design = design = bench.design(tile)
        self._program, cycles = VerilatorBuild(design).link(MAIN), list(bench.cycles(design))
        self._given = _rows({"rst": 1, **design.inputs}, (each.given for each in cycles))
        self._wanted = _rows(design.outputs, (each.wanted for each in cycles))
        known = ({name: ~each.unknown.get(name, 0) for name in each.wanted} for each in cycles)
        self._known = _rows(design.outputs, known)

    def mismatch(self, *plusargs: str) -> str | None:
        """The first one."""
        with tempfile.TemporaryDirectory(prefix="bwgmma-") as name:
            given, seen = Path(name, "given"), Path(name, "seen")
            self._given.tofile(given)
            inputs = str(2 + len(self.design.inputs))
            process.run([self._program, given, seen, inputs, *power_up_arguments(1), *plusargs], cwd=Path(name))
            wrong = np.argwhere((np.fromfile(seen, np.uint8).reshape(self._wanted.shape) ^ self._wanted) & self._known)
        ports = [name for name, bits in self.design.outputs.items() for _ in range(_bytes(bits))]
        return f"{ports[wrong[0, 1]]} is wrong in cycle {wrong[0, 0]}" if len(wrong) else None


def _bytes(bits: int) -> int:
    return -(-bits // 8)


def _rows(ports: Mapping[str, int], rows: Iterable[Mapping[str, int]]) -> np.ndarray:
    fields = [(name, (1 << bits) - 1, _bytes(bits)) for name, bits in ports.items()]
    packed = []
    for row in rows:
        assert row.keys() <= ports.keys(), row.keys() - ports.keys()
        packed += [(row.get(name, 0) & mask).to_bytes(size, "little") for name, mask, size in fields]
    return np.frombuffer(b"".join(packed), np.uint8).reshape(-1, sum(size for *_, size in fields))
