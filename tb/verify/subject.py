"""Running a user's design, and telling a fault of its streams or its reset from one of its arithmetic."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bwgmma.model.config import DotConfig
from bwgmma.model.formats import Format
from bwgmma.model.rounding import decode
from bwgmma.tb.errors import SimulationError
from bwgmma.tb.sim.job import OUTPUT_STREAM, Job
from bwgmma.tb.sim.launch import Probes
from bwgmma.tb.sim.simulation import Simulation
from bwgmma.tb.sim.traffic import Traffic
from bwgmma.tb.toolchain.verilator import power_up_arguments
from bwgmma.tb.verify.port_map import PortMap
from bwgmma.tb.verify.wrapper import Wrapped

PAUSED_TRANSFERS = 1500


@dataclass(frozen=True)
class Verdict:
    cases: int
    mismatches: int
    matches: list[str]  # The known rules that give all of the design's results.
    nan_code_mismatches: int = 0  # Those in which a NaN is right, but has another code than ours.
    smallest_failure: list[str] = field(default_factory=list)
    cycle: int | None = None  # Of that failure's result, in the run that `waves` holds.
    waves: str | None = None

    def explanation(self) -> Iterator[str]:
        """Paragraphs about the mismatches, if there are any."""
        if not self.mismatches:
            return
        if self.nan_code_mismatches == self.mismatches:
            yield "Only NaN codes differ: your NaNs have other bits than ours. --any-nan accepts every NaN code."
        elif self.nan_code_mismatches:
            yield f"In {self.nan_code_mismatches:,} of these only a NaN's code differs. --any-nan accepts those."
        yield "\n  ".join(["The smallest failing input found (all else is +0):", *self.smallest_failure])
        if self.waves:
            yield f"That result is at cycle {self.cycle:,} in {self.waves}."
        else:
            yield f"With --waves, that result will be at cycle {self.cycle:,} of a waveform."


@dataclass(frozen=True)
class Played:
    results: np.ndarray  # The bytes of the result port, one row a transfer.
    cycles: np.ndarray  # The cycle of each.
    waves: str | None


def both_nan(got: np.ndarray, wanted: np.ndarray, fmt: Format) -> np.ndarray:
    return np.isnan(decode(got, fmt)) & np.isnan(decode(wanted, fmt))


@dataclass(frozen=True)
class Subject:
    wrapped: Wrapped
    port_map: PortMap
    simulator: str
    seed: int
    any_nan: bool  # Whether every NaN code is as good as another.
    waves: Path | None  # A folder.

    def differ(self, got: np.ndarray, wanted: np.ndarray, fmt: Format) -> np.ndarray:
        return (got != wanted) & ~(self.any_nan and both_nan(got, wanted, fmt))

    def examine(self, job: Job, operations: int) -> np.ndarray:
        """The results of a job of so many operations, once they are known to depend on its data alone."""
        taken = min(operations, max(PAUSED_TRANSFERS * operations // job.transfers[OUTPUT_STREAM], 2))
        start = Job({stream: count // operations * taken for stream, count in job.transfers.items()}, job.values)
        paused = self.play(start, paused=True, waves="pauses")
        steady = self.play(job, refuse_x=True)
        if len(differing := np.flatnonzero((paused.results != steady.results[: len(paused.results)]).any(axis=1))):
            raise self._fault(
                f"at cycle {paused.cycles[differing[0]]}, broken handshake: {self._result_port} is not what the same "
                "inputs give without pauses, so transfers are lost, repeated or mixed",
                paused.waves,
            )
        return steady.results

    def play(self, job: Job, *, paused: bool = False, refuse_x: bool = False, waves: str | None = None) -> Played:
        """`waves` names the file that is written, if the user has asked for any."""
        stem = self.waves / f"{self.port_map.top}-{waves}" if self.waves and waves else None
        power_up = power_up_arguments(self.seed) if self.simulator == "verilator" else []
        simulation = Simulation(
            DotConfig(),
            self.simulator,
            traffic=Traffic(idle=0.1, stall=0.3, wait=0.05, seed=self.seed) if paused else None,
            language="2012",
            probes=Probes(waves=stem, plusargs=tuple(power_up)),
            design=self.wrapped.design,
        )
        try:
            outputs = simulation.run(job)
            if refuse_x:
                simulation.refuse_hidden_x()
        except SimulationError as error:
            if self.waves and not stem:
                self.play(job, paused=paused, refuse_x=refuse_x, waves="failure")  # It fails again, with waves.
            raise self._fault(str(error), simulation.waves) from None
        return Played(outputs[self._result_port], simulation.output_cycles, simulation.waves and str(simulation.waves))

    @property
    def _result_port(self) -> str:
        return "o_y" if self.port_map.unit == "convert" else "o_d"

    def _fault(self, what: str, waves: object) -> SimulationError:
        """In the user's own names."""
        what = re.sub(r"\w+", lambda word: self.wrapped.their_names.get(word[0], word[0]), what)
        if self.port_map.latency is not None:
            what += f". Check too that the latency is {self.port_map.latency}, as the port map says"
        return SimulationError(f"{what}. The waves are in {waves}" if waves else f"{what}. --waves records it")
