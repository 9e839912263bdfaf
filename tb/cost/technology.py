"""The user's liberty files: one of standard cells, and any number of SRAM macros."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bwgmma.rtl.export.structure import RamShape
from bwgmma.tb.cost.liberty import Group, Library

TRANSITION_SECONDS = 0.1e-9  # At which tables are read.
MACRO_LOAD_FARADS = 20e-15


@dataclass(frozen=True)
class Macro:
    name: str
    words: int
    width: int
    ports: int
    area: float
    access_joules: float
    access_seconds: float
    setup_seconds: float


@dataclass(frozen=True)
class Fitting:
    """One RAM as macros of one kind."""

    macro: Macro
    across: int
    down: int

    @property
    def area(self) -> float:
        return self.macro.area * self.across * self.down

    @property
    def access_joules(self) -> float:
        return self.macro.access_joules * self.across


class Technology:
    def __init__(self, paths: Sequence[Path]) -> None:
        libraries = [Library(path) for path in dict.fromkeys(paths)]
        self.macros = [_macro(each, cell) for each in libraries for cell in each.cells.values() if cell.each("memory")]
        others = [
            each for each in libraries if not each.cells or not all(x.each("memory") for x in each.cells.values())
        ]
        if len(others) > 1:
            names = ", ".join(str(each.path) for each in others)
            raise ValueError(
                f"one liberty file may hold standard cells, and the rest need `memory` groups: not {names}"
            )
        if not others or not others[0].has_flops:
            raise ValueError("none of the liberty files has standard cells with a flip-flop")
        [self.cells] = others

    def fit(self, ram: RamShape) -> Fitting | None:
        """The smallest way, if a macro has ports enough."""
        ways = (
            Fitting(x, -(-ram.width // x.width), -(-ram.words // x.words)) for x in self.macros if x.ports >= ram.ports
        )
        return min(ways, key=lambda way: way.area, default=None)

    @property
    def clock_gate_area(self) -> float:
        """Of the smallest with a scan enable, or else of a flip-flop."""
        cells = self.cells.cells.values()
        gates = [cell for cell in cells if "control" in cell.get("clock_gating_integrated_cell")]
        return min(cell.number("area") for cell in gates or [cell for cell in cells if cell.each("ff")])


def _macro(library: Library, cell: Group) -> Macro:
    [memory] = cell.each("memory")
    reads, writes = ({each.get("address") for each in cell.below(kind)} for kind in ("memory_read", "memory_write"))
    words, width = 2 ** int(memory.number("address_width")), int(memory.number("word_width"))
    if words < 2 or width < 1 or not reads or not writes:
        raise ValueError(f"{library.path} does not give the size and the ports of {cell.name}")

    def value(table: Group) -> float:
        return float(library.look_up(table, np.array([MACRO_LOAD_FARADS]), TRANSITION_SECONDS)[0])

    def longest(timing_type: str, *kinds: str) -> float:
        timings = (each for each in cell.below("timing") if each.get("timing_type").startswith(timing_type))
        return max((value(table) for each in timings for table in each.each(*kinds)), default=0) * library.seconds

    # Pins have no standard names, so an access is whatever takes over half of the dearest cycle's energy.
    clocks = (pin for pin in cell.each("pin") if pin.get("clock") == "true")
    cases = itertools.chain.from_iterable(pin.each("internal_power") for pin in clocks)
    cycles = [sum(map(value, case.each("rise_power", "fall_power", "power"))) for case in cases] or [0]
    return Macro(
        name=cell.name,
        words=words,
        width=width,
        ports=1 if len(reads) == 1 and reads <= writes else 2,
        area=cell.number("area"),
        access_joules=float(np.mean([each for each in cycles if each >= max(cycles) / 2])) * library.joules,
        access_seconds=max(longest(edge, "cell_rise", "cell_fall") for edge in ("rising_edge", "falling_edge")),
        setup_seconds=longest("setup", "rise_constraint", "fall_constraint"),
    )
