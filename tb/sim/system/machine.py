"""A program's run on a real core beside the tile, from reset to its end, on Verilator."""

import enum
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.registers import ISSUING, REGISTER_BASE, address_of
from bwgmma.model.timing.memories import Timing
from bwgmma.tb.designs import design_of
from bwgmma.tb.sim.system import bench
from bwgmma.tb.sim.system.cores import Core
from bwgmma.tb.sim.tile.protocol import PATIENCE, memory_arguments
from bwgmma.tb.toolchain import process
from bwgmma.tb.toolchain.verilator import Companion, VerilatorBuild, power_up_arguments

MAIN = Path(__file__).with_name("machine.cpp")
SP, T0 = 2, 5
LUI, ADDI, JALR = 0x37, 0x13, 0x67


class End(enum.IntEnum):
    """machine.cpp has the same."""

    TRAP = 0  # The exit call is one.
    MISSING = 1
    REFUSED = 2
    FAULT = 3
    LIMIT = 4
    STALLED = 5
    STILL_BUSY = 6


@dataclass(frozen=True)
class Ending:
    why: End
    pc: int
    address: int  # Of the access or the jump that ended the run, if one did.
    instructions: int
    trap_cause: int
    a0: int
    a7: int
    registers: dict[str, int]  # Empty if the run was cut short.
    issuers: list[int]  # After a fault: the pc for each value of `fault_index`.
    activity: list[tuple[int, int]]


class Machine:
    """`sources` is the folder of `bwgmma_system.v`. Making one builds whatever the cache lacks."""

    def __init__(self, core: Core, sources: Path, config: TileConfig) -> None:
        verilog = [core.verilog(), sources / f"cpu_{core.name}.v", sources / "bwgmma_system.v"]
        tile = design_of(config)
        files = {path.name: path.read_text() for path in verilog}
        files |= {"bench.v": bench.bench(tile, core.probe()), "joints.h": bench.joints(tile)}
        self._program = VerilatorBuild(tile).link(MAIN, beside=Companion(core.name, bench.TOP, files))

    def run(
        self,
        memory: GlobalMemory,
        timing: Timing,
        *,
        entry: int,
        stack: int,
        limit: int,
        registers: Sequence[str],
        traces: bool = False,
        patience: int = PATIENCE,
        on_cycle: Callable[[int], object] = lambda _: None,
    ) -> Ending:
        """`registers` are read at the end, in this order. `on_cycle` hears of the clock every so often."""
        boot = [*_load(SP, stack), *_load(T0, entry), T0 << 15 | JALR]
        task = [limit, patience, int(traces), bench.BOOT, len(boot), *boot, REGISTER_BASE, address_of("fault")]
        for names in (ISSUING, registers):
            task += [len(names), *map(address_of, names)]
        told: dict[str, list[list[int]]] = defaultdict(list)

        def listen(line: str) -> None:
            topic, _, numbers = line.partition(" ")
            if topic == "alive":
                on_cycle(int(numbers))
            elif topic in ("end", "cpu", "read", "issuer", "activity"):
                told[topic].append([int(each) for each in numbers.split()])

        arguments = [*map(str, task), *memory_arguments(memory, timing), *power_up_arguments(0)]
        process.run([self._program, *arguments], on_line=listen)
        [(why, pc, address)], [(instructions, *trap)] = told["end"], told["cpu"]
        return Ending(
            End(why),
            pc,
            address,
            instructions - len(boot),
            *trap[:3],
            registers={name: value for name, [value] in zip(registers, told["read"], strict=False)},
            issuers=[pc for [pc] in told["issuer"]],
            activity=[(cycle, bits) for cycle, bits in told["activity"]],
        )


def _load(register: int, value: int) -> list[int]:
    """lui and addi, whose immediate has a sign."""
    high = value + 0x800 & 0xFFFF_F000
    return [high | register << 7 | LUI, (value & 0xFFF) << 20 | register << 15 | register << 7 | ADDI]
