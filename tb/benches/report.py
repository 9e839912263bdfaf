"""What `bwgmma sim` prints: the documented vectors, the table of testbenches, and the failures in groups."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from textwrap import indent

from bwgmma.tb.benches.suite import Outcome, Results, Task

SHOWN_REPLAYS = 3


def vectors(results: Results) -> Iterator[str]:
    """A row for each vector, with a column for what each simulator returned."""
    returned = {task.simulator: outcome.shown for task, outcome in results.items() if outcome.shown}
    if not returned:
        return
    vectors = max(returned.values(), key=len)
    rows = [["inputs", "expected", *(f"got on {simulator}" for simulator in returned), ""]]
    for n, vector in enumerate(vectors):
        got = [each[n].got if n < len(each) else "nothing" for each in returned.values()]
        rows.append([vector.inputs, vector.expected, *got, "ok" if set(got) == {vector.expected} else "FAILED"])
    head, *lines = _aligned(rows)
    yield from ("The documented vectors, as the RTL returned them:", "", f"  {head}")
    for n, line in enumerate(lines):
        if not n or vectors[n].title != vectors[n - 1].title:
            yield vectors[n].title
        yield f"  {line}"
    yield ""


def table(results: Results) -> Iterator[str]:
    """A row for each testbench and simulator, with the sums over all seeds."""
    groups: dict[tuple[str, str], list[Outcome]] = defaultdict(list)
    for task, outcome in results.items():
        groups[task.bench.name, task.simulator].append(outcome)
    rows = [["testbench", "simulator", "values", "mismatches", "cycles", ""]]
    for names, runs in groups.items():
        sums = (sum(getattr(each, count) for each in runs) for count in ("compared", "mismatches", "cycles"))
        bad = [each.verdict for each in runs if each.failures]
        verdict = max(bad, default="ok") + f" with {len(bad or runs)} of {len(runs)} seeds" * (len(runs) > 1)
        rows.append([*names, *(f"{each:,}" for each in sums), verdict])
    yield from ("The testbenches, which compare the RTL with the golden model bit for bit:", "")
    yield from _aligned(rows, numbers=(2, 3, 4))


def failures(results: Results) -> Iterator[str]:
    """Runs whose first failures differ only in their numbers are one group, which its first run stands for."""
    groups: dict[tuple[str, str], list[Task]] = defaultdict(list)
    for task, outcome in results.items():
        if outcome.failures:
            groups[str(task), kind_of(outcome.failures[0])].append(task)
    for (name, _), tasks in groups.items():
        first, seeds = results[tasks[0]], ", ".join(str(task.seed) for task in tasks)
        yield from ("", f"{first.verdict}: {name}, with seed{'s' * (len(tasks) > 1)} {seeds}")
        yield from (indent(failure, "  ") for failure in first.failures)
        yield from (f"  replay: {task.replay}" for task in tasks[:SHOWN_REPLAYS])


def kind_of(failure: str) -> str:
    """Its first line, with N for each number and each string of bits."""
    return re.sub(r"\b(\d[\w.,]*\b|[\dXZ]{2,}\b)", "N", failure.partition("\n")[0]).rstrip(":")


def _aligned(rows: Sequence[Sequence[str]], numbers: Collection[int] = ()) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{'>' if n in numbers else '<'}{widths[n]}}" for n, cell in enumerate(row)).rstrip()
        for row in rows
    ]
