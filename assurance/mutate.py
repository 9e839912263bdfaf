"""`python -m assurance.mutate [UNIT...]`: plants random faults, one at a time, and counts those that are caught.

A fault that no testbench catches counts against them unless it is proved to change nothing.
"""

import argparse
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor, as_completed
from importlib.util import find_spec

from assurance.faults import DROPPED
from assurance.mutants import Outcome, Plan, draw, outcome
from bwgmma.progress import Progress
from bwgmma.tb.errors import SimulationError, ToolError
from bwgmma.tb.toolchain import executors

# The faults of each kind that a unit gets.
RESULTS = {"dot": 70, "mma": 30, "softmax": 80, "vector": 100, "convert": 60, "tile": 400}
INPUTS = {"dot": 30, "mma": 6, "softmax": 20, "vector": 24, "convert": 20, "tile": 40}
KINDS = BROKEN_RESULTS, DROPPED_INPUTS = "broken results", "dropped inputs"
# Many dropped inputs are harmless for a reason that lies too far away for the prover, so their target is lower.
# The tile's have none until they have been measured.
TARGETS = {("units", BROKEN_RESULTS): 0.98, ("units", DROPPED_INPUTS): 0.85, ("tile", BROKEN_RESULTS): 0.97}


def outcomes(pool: Executor, plan: Plan) -> list[Outcome]:
    """In the order of the plan's faults."""
    runs = [pool.submit(outcome, plan, number) for number in range(len(plan.faults))]
    with Progress(plan.unit) as progress:
        for done, run in enumerate(as_completed(runs), 1):
            run.result()  # An error ends the count at once.
            progress.report(done / len(runs))
    return [run.result() for run in runs]


def score(counts: Counter[Outcome]) -> float:
    """The share that was caught, of the faults that are not proved harmless."""
    harmful = counts[Outcome.CAUGHT] + counts[Outcome.MISSED]
    return counts[Outcome.CAUGHT] / harmful if harmful else 1.0


def summary(name: str, kind: str, counts: Counter[Outcome]) -> str:
    return f"{name:8}{counts.total():4} {kind}: " + ", ".join(f"{counts[each]} {each.value}" for each in Outcome)


def measure(pool: Executor, plans: Sequence[Plan]) -> bool:
    """Prints what became of the faults. Returns whether all targets are met."""
    totals: dict[tuple[str, str], Counter[Outcome]] = defaultdict(Counter)
    for plan in plans:
        results = list(zip(plan.faults, outcomes(pool, plan), strict=True))
        for kind in KINDS:
            if own := [(fault, each) for fault, each in results if (fault.kind == DROPPED) == (kind == DROPPED_INPUTS)]:
                counts = Counter(each for _, each in own)
                survivors = [f"  {each.value}: {fault}" for fault, each in own if each is not Outcome.CAUGHT]
                print(summary(plan.unit, kind, counts), *survivors, sep="\n", flush=True)
                totals["tile" if plan.unit == "tile" else "units", kind] += counts
    for key, counts in totals.items():
        target = f", and the target {TARGETS[key]:.0%}" if key in TARGETS else ""
        print(f"{summary(*key, counts)}; the score is {score(counts):.1%}{target}")
    return all(score(counts) >= TARGETS.get(key, 0) for key, counts in totals.items())


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number from 0, not {text!r}")
    return int(text)


def main(words: Sequence[str] | None = None) -> int | str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("units", nargs="*", metavar="UNIT", help=", ".join(RESULTS))
    parser.add_argument("--seed", type=int, default=1, help="of the faults")
    parser.add_argument("--results", type=_count, metavar="N", help="how many broken results each unit gets")
    parser.add_argument("--inputs", type=_count, metavar="N", help="how many dropped input bits each unit gets")
    executors.add_options(parser)
    options = parser.parse_args(words)
    if unknown := set(options.units) - RESULTS.keys():
        return f"there is no unit {min(unknown)!r}, only {', '.join(RESULTS)}"
    if options.results == options.inputs == 0:
        return "--results 0 with --inputs 0 leaves no fault to plant"

    def plan(unit: str) -> Plan:
        results = RESULTS[unit] if options.results is None else options.results
        return draw(unit, results, INPUTS[unit] if options.inputs is None else options.inputs, options.seed)

    try:
        with executors.executor(options.workers, options.cluster) as pool:
            if not pool.submit(find_spec, "assurance").result():
                return "the Dask workers cannot import `assurance`: start them with the checkout on PYTHONPATH"
            return int(not measure(pool, [plan(unit) for unit in options.units or RESULTS]))
    except (SimulationError, ToolError, ValueError) as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
