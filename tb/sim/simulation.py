"""One build of a unit on one simulator."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from bwgmma.model.builds import UnitConfig
from bwgmma.rtl.export.design import Design
from bwgmma.tb.designs import design_of
from bwgmma.tb.errors import SimulationError
from bwgmma.tb.sim.job import OUTPUT_STREAM, Index, Job, load_ports
from bwgmma.tb.sim.launch import Launch, Probes, complaint
from bwgmma.tb.sim.traffic import Traffic
from bwgmma.tb.toolchain import process
from bwgmma.tb.toolchain.cache import temporary_folder
from bwgmma.tb.toolchain.verilator import UNIFORM_POWER_UPS, power_up_arguments

HARNESS = Path(__file__).with_name("harness.cpp")
SEEDS_FOR_ASSIGNED_X = 12  # It follows the seed alone, and one such bit then hides once in 4,096 times.


class Simulation:
    """Runs jobs, each from power-up, and counts their cycles.

    With `traffic`, or on Icarus, cocotb drives the unit. Otherwise a C++ loop does, at full rate.
    `design` replaces the Verilog that `config` generates. A build that is not `optimised` is ready sooner.
    Of the last job, `output_cycles` has the cycle of each output transfer, and `waves` the waveform's file.
    """

    def __init__(
        self,
        config: UnitConfig,
        simulator: str,
        *,
        traffic: Traffic | None = None,
        language: str = "2005",
        probes: Probes = Probes(),  # noqa: B008
        design: Design | None = None,
        optimised: bool = True,
    ) -> None:
        self.config, self.design = config, design or design_of(config)
        self.cycles = 0
        self.output_cycles = np.zeros(0, "<u8")
        self.waves: Path | None = None
        self.every_waves: list[Path] = []
        self.on_progress: Callable[[float], object] = lambda fraction: None
        main = None if traffic or simulator == "icarus" else HARNESS
        self._launch = Launch(self.design, simulator, main, "sim.player", language, probes, optimised)
        self._traffic = traffic or Traffic()
        self._runs = 0

    def build(self) -> list[str | Path]:
        """The simulator's command line. It is built now if the cache lacks it."""
        return self._command

    @cached_property
    def _command(self) -> list[str | Path]:
        return [*self._launch.program(), *self._launch.plusargs(self._traffic.seed)]

    def run(self, job: Job) -> dict[str, np.ndarray]:
        """The bytes of each output port, one row a transfer."""
        self._job = job
        self._runs += 1
        with temporary_folder() as folder:
            try:
                self.cycles += self._play(folder)
            finally:
                self.waves = self._launch.keep_records(folder, f"-{self._runs}")
                self.every_waves += [self.waves] if self.waves else []
            self.output_cycles = np.fromfile(folder / "cycles.bin", "<u8")
            self._outputs = load_ports(folder, self.design.outputs, OUTPUT_STREAM)
        return self._outputs

    def cycle_of(self, index: Index) -> int:
        """When an element of the last job's result came out."""
        return int(self.output_cycles[self._job.transfer_of(index)])

    def refuse_hidden_x(self) -> None:
        """Verilator makes an X a random number, which looks like a wrong result. With others, the result changes."""
        if self._launch.simulator != "verilator":
            return
        seeds = [power_up_arguments(seed) for seed in range(SEEDS_FOR_ASSIGNED_X * self.design.foreign)]
        for power_up in [*([each] for each in UNIFORM_POWER_UPS), *seeds]:
            with temporary_folder() as folder:
                self._play(folder, power_up)
                again = load_ports(folder, self.design.outputs, OUTPUT_STREAM)
            for name, values in self._outputs.items():
                if len(changed := np.flatnonzero((values != again[name]).any(axis=1))):
                    cause = f"{name} has X bits: a register lacks a reset, or the design assigns X"
                    raise SimulationError(f"{self._launch}: at cycle {self.output_cycles[changed[0]]}, {cause}")

    def _play(self, folder: Path, plusargs: Sequence[str] = ()) -> int:
        """The cycles of the last job, whose outputs are left in the folder."""
        lines: list[str] = []

        def on_line(line: str) -> None:
            lines.append(line)
            if line.startswith("progress "):
                self.on_progress(int(line.split()[1]) / self._job.transfers[OUTPUT_STREAM])

        self._job.save(folder, self.design)
        traffic = dataclasses.asdict(self._traffic) | {"seed": self._traffic.seed + self._runs}
        (folder / "traffic.json").write_text(json.dumps(traffic))
        try:
            process.run([*self._command, *plusargs], cwd=folder, env=self._launch.environment(), on_line=on_line)
        finally:
            if said := complaint(lines):
                raise SimulationError(f"{self._launch}: {said}")
        # cocotb ends with status 0 whatever happened, so only the last line of a whole run counts.
        cycles = [int(line.split()[1]) for line in lines if line.startswith("cycles ")]
        if not cycles:
            raise SimulationError(f"{self._launch} ended early: {process.likely_cause(lines)}")
        return cycles[0]
