"""Runs benches, two at a time, and prints their table."""

from collections.abc import Sequence
from concurrent.futures import as_completed
from pathlib import Path
from textwrap import indent

from bwgmma.tb.benches.bench import Bench, Run
from bwgmma.tb.errors import SimulationError
from bwgmma.tb.sim.launch import Probes
from bwgmma.tb.toolchain import process, tools

WORKERS = 2


def run(benches: Sequence[Bench], simulators: Sequence[str], seed: int, waves: Path | None = None) -> bool:
    """Whether all passed."""
    plan = [
        (bench, Run(bench.name, simulator, seed, Probes(waves)))
        for bench in benches
        for simulator in simulators
        if simulator in bench.simulators
    ]
    if not plan:
        raise ValueError(f"the bench {benches[0].name} runs on {' and '.join(benches[0].simulators)} only")
    for simulator in simulators:
        tools.find(tools.TOOLS[simulator])
    with process.workers(WORKERS) as pool:
        for done in as_completed([pool.submit(execute, *each) for each in plan]):
            announce(done.result())
    runs = [each for _, each in plan]
    print(f"\n{'bench':12}{'simulator':11}{'values':>10}{'mismatches':>12}{'cycles':>10}")
    for each in runs:
        counts = f"{each.compared:10,}{each.mismatches:12,}{each.cycles:10,}"
        print(f"{each.bench:12}{each.simulator:11}{counts}  {'ok' if each.passed else 'FAILED'}")
    if waves:
        print(f"\nWaveforms are in {waves}")
    return all(each.passed for each in runs)


def execute(bench: Bench, run: Run) -> Run:
    try:
        bench.run(run)
    except SimulationError as error:
        run.failures.append(str(error))
    return run


def announce(run: Run) -> None:
    print(f"{run.bench} on {run.simulator}: {'ok' if run.passed else 'FAILED'}", flush=True)
    for failure in run.failures:
        print(indent(failure, "  "))
    if not run.passed:
        print(f"  replay: bwgmma sim --bench {run.bench} --sim {run.simulator} --seed {run.seed} --waves", flush=True)
