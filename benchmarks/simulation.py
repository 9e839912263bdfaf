"""How fast the Verilator backend runs, and how its cost grows."""

import time
import tracemalloc
from pathlib import Path

import bwgmma
from benchmarks.common import normal, seconds, table
from bwgmma.tb.designs import design_of
from bwgmma.tb.toolchain import process
from bwgmma.tb.toolchain.verilator import VerilatorBuild

SIZE = 512


def against_bare_loop() -> None:
    a, simulator = normal(SIZE, SIZE), bwgmma.Simulator(progress=False)
    bare = VerilatorBuild(design_of(bwgmma.TileConfig())).link(Path(__file__).with_name("bare_loop.cpp"))
    bwgmma.gemm(a[:1], a[:, :1], backend="verilator")
    ours = seconds(lambda: bwgmma.gemm(a, a, backend=simulator), 1)
    theirs = seconds(lambda: process.run([bare, str(simulator.cycles)]), 1)
    rows = [
        (name, f"{simulator.cycles / taken:,.0f}", f"{theirs / taken:.2f}")
        for name, taken in (("bare loop", theirs), ("gemm", ours))
    ]
    table((f"{simulator.cycles:,} cycles", "Cycles a second", "Ratio"), rows)


def growth() -> None:
    def cost(rows: int) -> tuple[object, ...]:
        a, b, simulator = normal(rows, SIZE), normal(SIZE, SIZE), bwgmma.Simulator(progress=False)
        tracemalloc.start()
        start = time.process_time()
        bwgmma.gemm(a, b, backend=simulator)
        taken, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return f"{rows} x {SIZE} x {SIZE}", f"{simulator.cycles:,}", f"{taken:.1f}", f"{peak / 2**20:.0f}"

    table(("GEMM", "Cycles", "Python's CPU seconds, traced", "Its peak MiB"), map(cost, (SIZE, 10 * SIZE)))
