"""Runs testbenches, each on each simulator with each seed, on any `concurrent.futures` executor."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

from bwgmma.tb.benches.bench import Bench, Run, Shown
from bwgmma.tb.errors import SimulationError
from bwgmma.tb.sim.launch import Probes
from bwgmma.tb.toolchain import process


@dataclass(frozen=True)
class Task:
    bench: Bench
    simulator: str
    seed: int
    waves: Path | None = None
    is_brief: bool = False  # No other seed will share its builds.

    def __str__(self) -> str:
        return f"{self.bench.name} on {self.simulator}"

    @property
    def replay(self) -> str:
        options = ["--bench", self.bench.name, "--sim", self.simulator, "--seed", str(self.seed), "--waves"]
        return process.own_command("sim", *options)


@dataclass(frozen=True)
class Outcome:
    """All that comes back from a task. It is the same on any machine, but for its time."""

    compared: int
    mismatches: int
    cycles: int
    failures: list[str]
    shown: list[Shown]
    is_broken: bool  # A tool or the testbench itself failed, which says nothing of the RTL.
    seconds: float = field(compare=False)

    @property
    def verdict(self) -> str:
        return "ERROR" if self.is_broken else "FAILED" if self.failures else "ok"


Results = dict[Task, Outcome]


def outcomes(pool: Executor, tasks: Sequence[Task]) -> Iterator[tuple[Task, Outcome]]:
    """In the order in which they end."""
    futures = {pool.submit(perform, task): task for task in tasks}
    for done in as_completed(futures):
        yield futures[done], done.result()


def perform(task: Task) -> Outcome:
    run = Run(task.bench.name, task.simulator, task.seed, Probes(task.waves), is_brief=task.is_brief)
    start, is_broken = time.monotonic(), False
    try:
        execute(task.bench, run)
    except Exception as error:  # One seed's crash must not lose the others' results.
        run.failures.insert(0, f"{type(error).__name__}: {error}")
        is_broken = True
    failures = [] if run.passed else run.failures or ["the testbench compared nothing"]
    return Outcome(run.compared, run.mismatches, run.cycles, failures, run.shown, is_broken, time.monotonic() - start)


def execute(bench: Bench, run: Run) -> Run:
    try:
        bench.run(run)
    except SimulationError as error:
        run.fail(str(error))
    run.drop_spare_waves()
    return run
