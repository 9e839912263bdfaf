"""Starting a simulator, under cocotb or under a C++ main program of ours, and keeping what it leaves behind."""

import shutil
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bwgmma.rtl.export.design import Design
from bwgmma.tb.toolchain.verilator import VerilatorBuild, power_up_arguments

SIMULATORS = ("verilator", "icarus")


@dataclass(frozen=True)
class Probes:
    """What to record of a run. `plusargs` go to the simulator as they are."""

    waves: Path | None = None  # The stem of the waveform files.
    coverage: Path | None = None  # A folder for Verilator's counts.
    plusargs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Launch:
    """`main` drives the design on Verilator; with None, the cocotb test in `test_module` does."""

    design: Design
    simulator: str
    main: Path | None
    test_module: str
    language: str
    probes: Probes

    def __post_init__(self) -> None:
        if self.simulator not in SIMULATORS:
            raise ValueError(f"the simulator must be one of {', '.join(SIMULATORS)}, not {self.simulator!r}")

    def __str__(self) -> str:
        return f"{self.design.top} on {self.simulator}"

    def program(self) -> list[str | Path]:
        """The start of its command line. It is built now if the cache lacks it."""
        waves, coverage = bool(self.probes.waves), bool(self.probes.coverage)
        if self.main:
            return [VerilatorBuild(self.design, coverage=coverage).link(self.main)]
        from bwgmma.tb.sim import cocotb_launch

        if self.simulator == "icarus":
            return cocotb_launch.icarus_command(self.design, self.language, waves)
        return cocotb_launch.verilator_command(VerilatorBuild(self.design, waves=waves, coverage=coverage), waves)

    def plusargs(self, seed: int) -> list[str]:
        return [*power_up_arguments(seed) * (self.simulator == "verilator"), *self.probes.plusargs]

    def environment(self) -> dict[str, str] | None:
        if self.main:
            return None
        from bwgmma.tb.sim import cocotb_launch

        return cocotb_launch.environment(self.design.top, self.test_module, self.simulator)

    def keep_records(self, folder: Path, suffix: str = "") -> None:
        if waves := self.probes.waves:
            waves.parent.mkdir(parents=True, exist_ok=True)
            for dump in folder.glob("dump.*"):
                shutil.move(dump, f"{waves}{suffix}{dump.suffix}")
        if counts := self.probes.coverage:
            for file in folder.glob("coverage.dat"):
                shutil.move(file, counts / f"{self.design.top}-{uuid.uuid4().hex}.dat")


def complaint(lines: Sequence[str]) -> str | None:
    """The first error that one of our drivers printed."""
    return next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), None)
