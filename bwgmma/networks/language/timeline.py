"""Where the cycles of a chain of jobs went. The tile does not say which job it is at, but rests in each fetch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bwgmma.model.tile.registers import ACTIVITY
from bwgmma.networks.language.steps import Task


class JobTime(NamedTuple):
    task: Task
    cycles: int  # From the end of the job before.
    busy: dict[str, int]  # Those in which each engine had work.


class Timing(NamedTuple):
    cycles: int
    counters: dict[str, int]
    jobs: list[JobTime]  # Empty if they could not be told apart.


def job_times(tasks: Sequence[Task], activity: Sequence[tuple[int, int]], cycles: int, fetch: int) -> list[JobTime]:
    """`activity` is the trace from the chain's start, and no job is fetched in fewer than `fetch` cycles.

    So a rest that long precedes each job, and if there are no others, those are the borders.
    """
    starts, engines = np.array([(0, 0), *activity]).T
    lengths = np.diff(starts, append=cycles).clip(0)
    borders = np.flatnonzero((engines == 0)[:-1] & (lengths[:-1] >= fetch))
    if len(borders) != len(tasks):
        return []
    busy = {name: np.add.reduceat(lengths * (engines >> bit & 1), borders) for bit, name in enumerate(ACTIVITY)}
    return [
        JobTime(task, int(length), {name: int(each[n]) for name, each in busy.items()})
        for n, (task, length) in enumerate(zip(tasks, np.diff(starts[borders], append=cycles), strict=True))
    ]
