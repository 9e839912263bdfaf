"""The stretches of the timed bench. Short and varied ones come first, since most faults end a run at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from assurance.timed import control, instructions
from assurance.timed.script import Script, Steps
from bwgmma.model.timing.memories import Timing, timing_of


@dataclass(frozen=True)
class Stretch:
    name: str
    steps: Callable[[Script], Steps]
    timing: Timing
    stall: float


# A memory's timing, and the chance of a stall on every channel.
SURROUNDINGS = {
    "near": (timing_of("ideal", 1), 0.0),
    "ideal": (timing_of("ideal"), 0.0),
    "dram": (timing_of("dram"), 0.0),
    "far": (timing_of("ideal", 300), 0.0),
    "stalls": (timing_of("ideal", 8), 0.3),
}
FAMILIES: dict[str, tuple[Callable[[Script], Steps], str]] = {
    "short_singles": (partial(instructions.singles, rounds=2, size=0.5), "near"),
    "program": (partial(control.random_program, length=2500), "stalls near dram ideal"),
    "pairs": (instructions.pairs, "ideal stalls"),
    "vector_crowds": (partial(instructions.crowds, engines=["vector"] * 10), "near near"),
    "random_rounding": (partial(instructions.random_rounding, count=96), "near"),
    "vector_singles": (partial(instructions.singles, rounds=16, size=0.6, engine="vector"), "near near"),
    "window": (partial(control.window, count=60), "near"),
    "registers": (partial(control.register_map, rounds=1), "near stalls"),
    "long_jobs": (partial(control.long_jobs, count=5), "near stalls"),
    "singles": (partial(instructions.singles, rounds=5, size=0.8), "near stalls ideal near"),
    "storm": (partial(instructions.storm, count=12, size=0.7), "near stalls near dram"),
    "crowds": (partial(instructions.crowds, engines=["store", "load", "softmax", "array"] * 2), "far stalls"),
    "far_copies": (partial(instructions.far_copies, count=40), "near stalls"),
    "largest_copies": (instructions.largest_copies, "near"),
    "short_jobs": (partial(control.short_jobs, count=60), "near stalls"),
    "stopped_jobs": (partial(control.stopped_jobs, count=12), "ideal stalls"),
    "edges": (partial(instructions.edges, rounds=20, size=0.6), "near"),
    "large_singles": (partial(instructions.singles, rounds=3, size=1), "near dram"),
    "large_edges": (partial(instructions.edges, rounds=8, size=1), "near"),
}


def _stretches() -> Iterator[Stretch]:
    for turn in range(max(len(names.split()) for _, names in FAMILIES.values())):
        for family, (steps, names) in FAMILIES.items():
            for name in names.split()[turn : turn + 1]:
                yield Stretch(f"{family}-{turn + 1}-{name}", steps, *SURROUNDINGS[name])


STRETCHES = list(_stretches())
