"""What it costs to build and simulate, in this commit and in the first release, each from a fresh clone."""

import os
import resource
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.common import table
from bwgmma.tb.toolchain import process

RELEASE = "2f064ea"
SECONDS = 3600
REPEATS = 5
# Prints cycles for each second of the simulator's CPU time, for a GEMM and for attention.
WORKLOADS = """
import os, numpy as np, bwgmma
def rate(work, *shapes):
    rng, simulator = np.random.default_rng(1), bwgmma.Simulator(progress=False)
    operands = [bwgmma.convert(rng.standard_normal(shape, np.float32)) for shape in shapes]
    before = sum(os.times()[2:4])
    work(*operands, backend=simulator)
    return simulator.cycles / (sum(os.times()[2:4]) - before)
rate(bwgmma.gemm, (1, 1), (1, 1))
print(rate(bwgmma.gemm, (384, 384), (384, 384)), rate(bwgmma.attention, *[(512, 64)] * 3))
"""


class Clone:
    def __init__(self, revision: str, folder: Path) -> None:
        self._tree, self._cache = folder / revision, folder / f"{revision}-cache"
        self._env = os.environ | {"XDG_CACHE_HOME": str(self._cache), "BWGMMA_CACHE": str(self._cache / "bwgmma")}
        self._env.pop("PYTHONPATH", None)  # It could put another commit's code first.
        process.run(["git", "clone", "--quiet", Path(__file__).parents[1], self._tree])
        self._run("git", "checkout", "--quiet", revision)

    def _run(self, *command: str | Path) -> str:
        return process.run(command, cwd=self._tree, env=self._env, silence=SECONDS)

    def make_sim_seconds(self) -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        self._run("make", "sim", f"PYTHON={os.path.realpath(sys.executable)}")
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    def cache_mib(self) -> int:
        return int(self._run("du", "-sm", self._cache / "bwgmma").split()[0])

    def cycle_rates(self) -> list[float]:
        printed = self._run(self._tree / ".venv/bin/python", "-c", WORKLOADS)
        return [float(word) for word in printed.splitlines()[-1].split()]


def run() -> None:
    with tempfile.TemporaryDirectory() as folder:
        clones = [Clone(revision, Path(folder)) for revision in (RELEASE, "HEAD")]
        figures = {
            "`make sim` with an empty cache, CPU seconds": [clone.make_sim_seconds() for clone in clones],
            "The cache after that, MiB": [clone.cache_mib() for clone in clones],
        }
        # Both at once, so that a machine whose speed drifts treats them alike.
        with process.workers(len(clones)) as pool:
            turns = [list(pool.map(Clone.cycle_rates, clones)) for _ in range(REPEATS)]
        for n, name in enumerate(("GEMM", "attention")):
            rates = [median(turn[side][n] for turn in turns) for side in range(len(clones))]
            figures[f"The tile on Verilator, cycles a second, {name}"] = rates
    rows = [(name, f"{then:,.0f}", f"{now:,.0f}", f"{now / then:.2f}") for name, (then, now) in figures.items()]
    table(("", RELEASE, "Now", "Ratio"), rows)
