"""Running a kernel from start to end."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from bwgmma.arguments import integer, one_of, truth
from bwgmma.backends import SIMULATORS, Model
from bwgmma.backends.tile import counters_at
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.machine import TileModel
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.registers import COUNTERS, address_of
from bwgmma.model.tile.requests import Link, bus_read
from bwgmma.model.timing.memories import IDEAL, Timing, timing_of
from bwgmma.runner.elf import Kernel, read_kernel
from bwgmma.runner.real_core import run_on_core
from bwgmma.runner.warps import TURN, Warps, stacks_for
from bwgmma.tb.sim.system.cores import CORES
from bwgmma.tb.sim.tile.link import TileLink

DEFAULT_LIMIT = 10_000_000
EMULATOR = "emulator"
CPUS = (EMULATOR, *CORES)
BACKENDS = (Model.name, *SIMULATORS)  # The estimate runs no kernels.


@dataclass(frozen=True)
class KernelResult:
    status: int
    cpu_instructions: int
    counters: dict[str, int]  # The model counts instructions only.
    dumps: dict[str, bytes]
    activity: list[tuple[int, int]] = field(default_factory=list)


def run_kernel(
    path: Path | str,
    *,
    backend: str | None = None,
    tile: TileConfig = TileConfig(),  # noqa: B008
    dump: Sequence[str] = (),
    limit: int = DEFAULT_LIMIT,
    trace: bool = False,
    cpu: str = EMULATOR,
    memory: str = IDEAL.name,
    latency: int | None = None,
) -> KernelResult:
    """Runs an RV32IM executable. `dump` names symbols to read at the end; `limit` counts all warps' instructions.

    The tile's `backend` is by default the model beside the emulator, and Verilator beside a real `cpu`. `memory` and
    `latency` choose what answers the tile's bus on an RTL backend.
    """
    backend, timing, trace = backend_beside(cpu, backend), timing_of(memory, latency), truth("trace", trace)
    if backend == "model" and (timing != IDEAL or latency is not None):
        raise ValueError("a choice of memory or latency needs an RTL backend: the model counts no cycles")
    if cpu != EMULATOR:
        return _run_on_core(Path(path), cpu, tile, timing, dump, integer("limit", limit, 1, 2**63), trace)

    def connect(contents: GlobalMemory) -> AbstractContextManager[Link]:
        if backend == "model":
            golden = TileModel(tile, contents)
            golden.words_at_once = TURN  # A job keeps pace with the CPU, so that `limit` also ends an endless one.
            return contextlib.nullcontext(golden)
        return TileLink(tile, backend, contents, traces=trace, timing=timing)

    return run_beside(Path(path), connect, dump, limit)


def backend_beside(cpu: str, backend: str | None) -> str:
    """The tile's backend, given or not."""
    if one_of("cpu", cpu, CPUS) == EMULATOR:
        return "model" if backend is None else one_of("backend", backend, BACKENDS)
    if backend not in (None, "verilator"):
        raise ValueError(f"the CPU {cpu} is RTL and runs only with the backend verilator, not {backend!r}")
    return "verilator"


def run_beside(
    path: Path,
    connect: Callable[[GlobalMemory], AbstractContextManager[Link]],
    dump: Sequence[str],
    limit: int = DEFAULT_LIMIT,
) -> KernelResult:
    kernel = read_kernel(path)
    wanted, stacks = {name: kernel.symbol(name) for name in dump}, stacks_for(kernel)
    with _loaded(kernel, range(stacks[0].start, stacks[-1].stop)) as memory, connect(memory) as link:
        warps = Warps(kernel, memory, link, limit)
        status = warps.run()
        readings = link.exchange([bus_read(address_of(name)) for name in COUNTERS]).bus
        if isinstance(link, TileLink):
            counters, activity = counters_at(readings[0] or 0, readings), link.activity
        else:
            counters, activity = {"instructions": readings[list(COUNTERS).index("instructions")] or 0}, []
        return KernelResult(status, warps.instructions, counters, _dumps(memory, wanted), activity)


def _run_on_core(
    path: Path, cpu: str, tile: TileConfig, timing: Timing, dump: Sequence[str], limit: int, trace: bool
) -> KernelResult:
    kernel = read_kernel(path)
    wanted, stack = {name: kernel.symbol(name) for name in dump}, stacks_for(kernel)[0]
    with _loaded(kernel, stack) as memory:
        ending = run_on_core(cpu, kernel, stack, memory, tile, timing, limit, trace)
        counters = counters_at(ending.registers["cycles"], [ending.registers[name] for name in COUNTERS])
        return KernelResult(ending.a0, ending.instructions, counters, _dumps(memory, wanted), ending.activity)


def _loaded(kernel: Kernel, stacks: range) -> GlobalMemory:
    memory = GlobalMemory([*(where for where, _ in kernel.segments), stacks])
    for where, data in kernel.segments:
        memory.write(where.start, data)
    return memory


def _dumps(memory: GlobalMemory, symbols: dict[str, range]) -> dict[str, bytes]:
    return {name: memory.read(where.start, len(where)).tobytes() for name, where in symbols.items()}
