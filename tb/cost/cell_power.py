"""What an edge at a standard cell's pin costs, by the library's tables of `internal_power`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bwgmma.tb.cost.liberty import Group, Library, truth_table
from bwgmma.tb.cost.netlist import Cells, Netlist
from bwgmma.tb.cost.technology import TRANSITION_SECONDS

FREE = 2  # Nets 0 and 1 are the constants.


@dataclass(frozen=True)
class CellPower:
    """A cell whose pins in `ties` are held at 0 or 1, as an unused reset is."""

    library: Library
    cell: Group
    ties: Mapping[str, int]

    def input_joules(self, pin: Group) -> float:
        """For one edge at an input, with the charge of its capacitance."""
        charge = pin.number("capacitance") * self.library.farads * self.library.supply**2 / 2
        return charge + float(self.internal_joules(pin, np.zeros(1))[0])

    def internal_joules(self, pin: Group, loads: np.ndarray) -> np.ndarray:
        """The cell's own energy for one edge of this pin: the mean over the inputs that can cause it, and over states.

        A tied input causes nothing, and a state that contradicts a tie never occurs.
        """
        by_cause: dict[str, list[Group]] = defaultdict(list)
        for case in pin.each("internal_power"):
            for cause in case.get("related_pin", pin.name).split():
                if cause not in self.ties and case.each("rise_power", "fall_power", "power"):
                    by_cause[cause].append(case)
        means = [
            np.average([self._mean_of_edges(case, loads) for case in cases], axis=0, weights=states)
            for cases in by_cause.values()
            if any(states := self._count_states(cases))
        ]
        return np.mean(means, axis=0) * self.library.joules if means else np.zeros(len(loads))

    def _mean_of_edges(self, case: Group, loads: np.ndarray) -> np.ndarray:
        tables = case.each("rise_power", "fall_power", "power")
        return np.mean([self.library.look_up(table, loads, TRANSITION_SECONDS) for table in tables], axis=0)

    def _count_states(self, cases: list[Group]) -> list[int]:
        """How many of the possible states each case stands for. One without a `when` takes those that are left."""
        conditions = [case.get("when") for case in cases]
        names = sorted(set(re.findall(r"[A-Za-z_]\w*", " ".join(conditions))))
        held = [name if level else f"!{name}" for name, level in self.ties.items() if name in names]
        possible = truth_table(" & ".join(["1", *held]), names)
        left = possible & ~truth_table(" | ".join(["0", *(f"({each})" for each in conditions if each)]), names)
        return [(possible & truth_table(each, names) if each else left).bit_count() for each in conditions]


def powers_of(netlist: Netlist, library: Library) -> Iterator[tuple[CellPower, Cells]]:
    """The netlist's cells, in groups of one type and the same ties."""
    for kind, cells in netlist.cells.items():
        levels = np.minimum(cells.nets, FREE)
        patterns = levels @ (FREE + 1) ** np.arange(len(cells.pins))
        for pattern, first in zip(*np.unique(patterns, return_index=True), strict=True):
            ties = {pin: int(level) for pin, level in zip(cells.pins, levels[first], strict=True) if level != FREE}
            yield CellPower(library, library.cells[kind], ties), Cells(cells.pins, cells.nets[patterns == pattern])
