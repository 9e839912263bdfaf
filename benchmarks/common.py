"""Timing, tables and plots."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import bwgmma

PLOTS = Path("build/plots")


def normal(*shape: int, to: str = "e4m3") -> np.ndarray:
    return bwgmma.convert(np.random.default_rng(sum(shape)).standard_normal(shape, np.float32), to)


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The shortest of several runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for part in ([head, ["---"] * len(head)], rows):
        for row in part:
            print("| " + " | ".join(map(str, row)) + " |", flush=True)


@contextmanager
def figure(name: str, panels: int = 1) -> Iterator[Any]:
    drawing = Figure(figsize=(7.5, 4), layout="constrained")
    yield drawing.subplots(1, panels, sharey=True)
    PLOTS.mkdir(parents=True, exist_ok=True)
    drawing.savefig(PLOTS / name, dpi=100)
    print(f"\nDrew {PLOTS / name}")
