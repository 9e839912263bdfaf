"""Running a kernel from start to end."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from bwgmma.arguments import one_of, truth
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.machine import TileModel
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.registers import COUNTERS, address_of
from bwgmma.model.tile.requests import Link, bus_read
from bwgmma.runner.elf import read_kernel
from bwgmma.runner.warps import Warps, stacks_for
from bwgmma.simulator import BACKENDS, counters_at
from bwgmma.tb.sim.tile.link import TileLink
from bwgmma.tb.sim.tile.timing import IDEAL, timing_of

DEFAULT_LIMIT = 10_000_000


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
    backend: str = "model",
    tile: TileConfig = TileConfig(),  # noqa: B008
    dump: Sequence[str] = (),
    limit: int = DEFAULT_LIMIT,
    trace: bool = False,
    memory: str = IDEAL.name,
    latency: int | None = None,
) -> KernelResult:
    """Runs an RV32IM executable. `dump` names symbols to read at the end; `limit` counts all warps' instructions.

    `memory` and `latency` choose what answers the tile's bus on an RTL backend.
    """
    timing = timing_of(memory, latency)
    if one_of("backend", backend, BACKENDS) == "model" and (timing != IDEAL or latency is not None):
        raise ValueError("a choice of memory or latency needs an RTL backend: the model counts no cycles")

    def connect(contents: GlobalMemory) -> AbstractContextManager[Link]:
        if backend == "model":
            return contextlib.nullcontext(TileModel(tile, contents))
        return TileLink(tile, backend, contents, traces=truth("trace", trace), timing=timing)

    return run_beside(Path(path), connect, dump, limit)


def run_beside(
    path: Path,
    connect: Callable[[GlobalMemory], AbstractContextManager[Link]],
    dump: Sequence[str],
    limit: int = DEFAULT_LIMIT,
) -> KernelResult:
    kernel = read_kernel(path)
    wanted, stacks = {name: kernel.symbol(name) for name in dump}, stacks_for(kernel)
    with GlobalMemory([*(where for where, _ in kernel.segments), range(stacks[0].start, stacks[-1].stop)]) as memory:
        for where, data in kernel.segments:
            memory.write(where.start, data)
        with connect(memory) as link:
            warps = Warps(kernel, memory, link)
            status = warps.run(limit)
            readings = link.exchange([bus_read(address_of(name)) for name in COUNTERS]).bus
            if isinstance(link, TileLink):
                counters, activity = counters_at(readings[0] or 0, readings), link.activity
            else:
                counters, activity = {"instructions": readings[list(COUNTERS).index("instructions")] or 0}, []
        dumps = {name: memory.read(where.start, len(where)).tobytes() for name, where in wanted.items()}
    return KernelResult(status, warps.instructions, counters, dumps, activity)
