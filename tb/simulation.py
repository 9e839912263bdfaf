"""One build of a unit on one simulator."""

import dataclasses
import json
import shutil
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np

from bwgmma.model.builds import UnitConfig
from bwgmma.rtl.design import Design
from bwgmma.tb import process, verilator
from bwgmma.tb.designs import design_of
from bwgmma.tb.errors import SimulationError
from bwgmma.tb.job import OUTPUT_STREAM, Job, load_ports
from bwgmma.tb.traffic import Traffic

SIMULATORS = ("verilator", "icarus")


class Simulation:
    """Runs jobs, each from power-up, and counts their cycles.

    With `traffic`, or on Icarus, cocotb drives the unit. Otherwise a C++ loop does, at full rate.
    `waves` is the stem of the waveform files; `design` replaces the Verilog that `config` generates.
    """

    def __init__(
        self,
        config: UnitConfig,
        simulator: str,
        *,
        traffic: Traffic | None = None,
        language: str = "2005",
        waves: Path | None = None,
        design: Design | None = None,
    ) -> None:
        if simulator not in SIMULATORS:
            raise ValueError(f"the simulator must be one of {', '.join(SIMULATORS)}, not {simulator!r}")
        self.config, self.simulator = config, simulator
        self.design = design or design_of(config)
        self.cycles = 0
        self.on_progress: Callable[[float], object] = lambda fraction: None
        self._traffic = traffic or (Traffic() if simulator == "icarus" or waves else None)
        self._language, self._waves = language, waves
        self._runs = 0

    def build(self) -> list[str | Path]:
        """The simulator's command line. It is built now if the cache lacks it."""
        return self._command

    @cached_property
    def _command(self) -> list[str | Path]:
        if self._traffic is None:
            program = verilator.VerilatorBuild(self.design).link(verilator.HARNESS)
            return [program, *verilator.power_up_arguments(0)]
        from bwgmma.tb import cocotb_launch

        power_up = verilator.power_up_arguments(self._traffic.seed) if self.simulator == "verilator" else []
        return [*cocotb_launch.command(self.design, self.simulator, self._language, bool(self._waves)), *power_up]

    def run(self, job: Job) -> dict[str, np.ndarray]:
        """The bytes of each output port, one row a transfer."""
        cycles: list[int] = []

        def on_line(line: str) -> None:
            keyword, _, rest = line.partition(" ")
            if keyword == "progress":
                self.on_progress(int(rest) / job.transfers[OUTPUT_STREAM])
            elif keyword == "cycles":
                cycles.append(int(rest))
            elif keyword == "error:":
                errors.append(rest)

        errors: list[str] = []
        self._runs += 1
        with tempfile.TemporaryDirectory(prefix="bwgmma-") as name:
            folder = Path(name)
            job.save(folder, self.design)
            try:
                log = process.run(self._command, cwd=folder, env=self._prepare_player(folder), on_line=on_line)
            finally:
                self._keep_waves(folder)
                if errors:
                    raise SimulationError(f"{self.design.top} on {self.simulator}: {errors[0]}")
            # cocotb ends with status 0 whatever happened, so only the last line of a whole run counts.
            if not cycles:
                cause = process.likely_cause(log.splitlines())
                raise SimulationError(f"{self.design.top} on {self.simulator} ended early: {cause}")
            self.cycles += cycles[0]
            return load_ports(folder, self.design.outputs, OUTPUT_STREAM)

    def _prepare_player(self, folder: Path) -> dict[str, str] | None:
        if self._traffic is None:
            return None
        from bwgmma.tb import cocotb_launch

        traffic = dataclasses.asdict(self._traffic) | {"seed": self._traffic.seed + self._runs}
        setup = {"traffic": traffic, "inputs": self.design.inputs, "outputs": self.design.outputs}
        (folder / "player.json").write_text(json.dumps(setup))
        return cocotb_launch.environment(self.design.top, "bwgmma.tb.player", self.simulator)

    def _keep_waves(self, folder: Path) -> None:
        if self._waves:
            self._waves.parent.mkdir(parents=True, exist_ok=True)
            for dump in folder.glob("dump.*"):
                shutil.move(dump, f"{self._waves}-{self._runs}{dump.suffix}")
