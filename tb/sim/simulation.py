"""One build of a unit on one simulator."""

import dataclasses
import json
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np

from bwgmma.model.builds import UnitConfig
from bwgmma.rtl.export.design import Design
from bwgmma.tb.designs import design_of
from bwgmma.tb.errors import SimulationError
from bwgmma.tb.sim.job import OUTPUT_STREAM, Job, load_ports
from bwgmma.tb.sim.launch import Launch, Probes, complaint
from bwgmma.tb.sim.traffic import Traffic
from bwgmma.tb.toolchain import process

HARNESS = Path(__file__).with_name("harness.cpp")


class Simulation:
    """Runs jobs, each from power-up, and counts their cycles.

    With `traffic` or waveforms, or on Icarus, cocotb drives the unit. Otherwise a C++ loop does, at full rate.
    `design` replaces the Verilog that `config` generates.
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
    ) -> None:
        self.config, self.design = config, design or design_of(config)
        self.cycles = 0
        self.on_progress: Callable[[float], object] = lambda fraction: None
        main = None if traffic or simulator == "icarus" or probes.waves else HARNESS
        self._launch = Launch(self.design, simulator, main, "sim.player", language, probes)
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
        lines: list[str] = []

        def on_line(line: str) -> None:
            lines.append(line)
            if line.startswith("progress "):
                self.on_progress(int(line.split()[1]) / job.transfers[OUTPUT_STREAM])

        self._runs += 1
        with tempfile.TemporaryDirectory(prefix="bwgmma-") as name:
            folder = Path(name)
            job.save(folder, self.design)
            traffic = dataclasses.asdict(self._traffic) | {"seed": self._traffic.seed + self._runs}
            setup = {"traffic": traffic, "inputs": self.design.inputs, "outputs": self.design.outputs}
            (folder / "player.json").write_text(json.dumps(setup))
            try:
                process.run(self._command, cwd=folder, env=self._launch.environment(), on_line=on_line)
            finally:
                self._launch.keep_records(folder, f"-{self._runs}")
                if said := complaint(lines):
                    raise SimulationError(f"{self._launch}: {said}")
            # cocotb ends with status 0 whatever happened, so only the last line of a whole run counts.
            cycles = [int(line.split()[1]) for line in lines if line.startswith("cycles ")]
            if not cycles:
                raise SimulationError(f"{self._launch} ended early: {process.likely_cause(lines)}")
            self.cycles += cycles[0]
            return load_ports(folder, self.design.outputs, OUTPUT_STREAM)
