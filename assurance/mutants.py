"""A unit with planted faults, and what becomes of each: it is caught, proved harmless, or missed."""

import dataclasses
import enum
import functools
import random
import threading
from dataclasses import dataclass
from typing import Any

from assurance.blocks import BLOCK_BENCHES
from assurance.blocks.replay import Replay
from assurance.equivalence import is_harmless, is_plainly_harmless
from assurance.faults import Fault, Sites, planted
from assurance.timed import bench as timed
from assurance.timed.stretches import STRETCHES
from bwgmma.model.builds import UNITS
from bwgmma.rtl.export.design import Design
from bwgmma.tb.benches import BENCHES, suite
from bwgmma.tb.benches.bench import Bench, Run
from bwgmma.tb.designs import design_of
from bwgmma.tb.errors import SimulationError
from bwgmma.tb.sim.launch import Probes

# These are other units, and are measured there.
LEFT_OUT = {
    "mma": ("dot_core", "decoder"),
    "tile": ("mma", "softmax", "vector", "convert", "scalar_lane", "random_words", "divisors_reciprocal"),
}
FIRST_STRETCHES = 2  # They catch most faults, in less time than a proof takes.
NO_FAULT = -1
_BUILDING = threading.Lock()


class Outcome(enum.Enum):
    CAUGHT = "caught"
    HARMLESS = "proved harmless"
    MISSED = "missed"


@dataclass(frozen=True)
class Plan:
    """All that a worker needs to be sent. It builds the faulty design itself, in its own cache."""

    unit: str
    faults: tuple[Fault, ...]


def draw(unit: str, results: int, inputs: int, seed: int) -> Plan:
    """So many broken results, and so many dropped input bits, or all that the unit has."""
    design, rng = design_of(UNITS[unit]()), random.Random(seed)
    sites = Sites(design, left_out(unit, design))
    broken, dropped = sites.broken_results(results, rng), sites.dropped_inputs()
    return Plan(unit, (*broken, *rng.sample(dropped, min(inputs, len(dropped)))))


def outcome(plan: Plan, number: int) -> Outcome:
    with _BUILDING:
        mutants = _built(plan)
    return mutants.outcome(number)


@functools.lru_cache(maxsize=2)
def _built(plan: Plan) -> "Mutants":
    """Each process checks its own build, since one that always failed would seem to catch every fault."""
    mutants = (TileMutants if plan.unit == "tile" else Mutants)(plan)
    if not mutants.passes(NO_FAULT):
        raise SimulationError(f"the testbench {plan.unit} fails without any fault")
    return mutants


def left_out(unit: str, design: Design) -> list[str]:
    return [f"{design.top}_{name}" for name in LEFT_OUT.get(unit, ())]


@dataclass
class ImpatientRun(Run):
    """Ends at its first mismatch."""

    def compare(self, *arguments: Any, **options: Any) -> None:
        super().compare(*arguments, **options)
        if self.failures:
            raise SimulationError("a mismatch")


class Mutants:
    """One build of a unit holds all of its faults."""

    def __init__(self, plan: Plan) -> None:
        self.unit, self.faults = plan.unit, plan.faults
        self.sound = design_of(UNITS[plan.unit]())
        self.design = dataclasses.replace(self.sound, text=planted(self.sound.text, self.faults, switched=True))

    def passes(self, number: int) -> bool:
        return self._passes(BENCHES[self.unit], number)

    def outcome(self, number: int) -> Outcome:
        if not self.passes(number):
            return Outcome.CAUGHT
        return Outcome.HARMLESS if is_harmless(self.sound, self.faults[number]) else Outcome.MISSED

    def _passes(self, bench: Bench, number: int) -> bool:
        probes = Probes(plusargs=(f"+fault={number}",))
        run = ImpatientRun(self.unit, "verilator", probes=probes, design_of=lambda _: self.design, explains=False)
        return suite.execute(bench, run).passed


class TileMutants(Mutants):
    """Its testbenches are the blocks' and the timed one. All of them take a minute, so the quick steps go first."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._replays = [Replay(bench, self.design) for bench in BLOCK_BENCHES.values()]

    def passes(self, number: int) -> bool:
        return self._passes_first(number) and self._passes_rest(number)

    def outcome(self, number: int) -> Outcome:
        fault = self.faults[number]
        if not self._passes_first(number):
            return Outcome.CAUGHT
        if is_plainly_harmless(self.sound, fault):
            return Outcome.HARMLESS
        if not self._passes_rest(number):
            return Outcome.CAUGHT
        closed = [*self.sound.ram_modules, *left_out(self.unit, self.sound)]
        return Outcome.HARMLESS if is_harmless(self.sound, fault, closed) else Outcome.MISSED

    def _passes_first(self, number: int) -> bool:
        if any(each.mismatch(f"+fault={number}") for each in self._replays):
            return False
        return self._passes_timed(slice(FIRST_STRETCHES), number)

    def _passes_rest(self, number: int) -> bool:
        return self._passes_timed(slice(FIRST_STRETCHES, None), number)

    def _passes_timed(self, stretches: slice, number: int) -> bool:
        return self._passes(Bench("timed", functools.partial(timed.check, stretches=STRETCHES[stretches])), number)
