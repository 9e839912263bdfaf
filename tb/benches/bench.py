"""One run of a bench on one simulator: its builds, and the score of its comparisons."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bwgmma.model.builds import UnitConfig
from bwgmma.model.formats import Format
from bwgmma.model.rounding import decode
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.rtl.export.design import Design
from bwgmma.tb.designs import design_of
from bwgmma.tb.sim.launch import SIMULATORS, Probes
from bwgmma.tb.sim.simulation import Simulation
from bwgmma.tb.sim.tile.link import TileLink
from bwgmma.tb.sim.traffic import Traffic

SHOWN_MISMATCHES = 3
Index = tuple[int, ...]


@dataclass
class Run:
    """`design_of` gives the Verilog under test for a configuration. `observe` is shown every batch of cases.

    Here, the probes' `waves` is a folder.
    """

    bench: str
    simulator: str
    seed: int = 1
    probes: Probes = field(default_factory=Probes)
    design_of: Callable[[UnitConfig], Design] = design_of
    observe: Callable[..., object] = lambda *cases: None
    compared: int = 0
    mismatches: int = 0
    failures: list[str] = field(default_factory=list)
    _simulations: list[Simulation | TileLink] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng(self.seed)

    @property
    def is_slow(self) -> bool:
        """Whether the simulator calls for small builds and few cases."""
        return self.simulator == "icarus"

    @property
    def cycles(self) -> int:
        return sum(simulation.cycles for simulation in self._simulations)

    @property
    def passed(self) -> bool:
        return self.compared > 0 and not self.failures

    def _options(self, config: UnitConfig, language: str) -> dict[str, Any]:
        """A source that idles, a sink that stalls, and a false start."""
        number, folder = len(self._simulations), self.probes.waves
        waves = folder and folder / f"{self.bench}-{self.simulator}-{config.unit}{number}"
        return {
            "traffic": Traffic(idle=0.2, stall=0.3, wait=0.05, resets=1, seed=self.seed * 1000 + number),
            "language": language,
            "probes": replace(self.probes, waves=waves),
            "design": self.design_of(config),
        }

    def simulation(self, config: UnitConfig, *, language: str = "2005") -> Simulation:
        self._simulations.append(simulation := Simulation(config, self.simulator, **self._options(config, language)))
        return simulation

    def at_full_rate(self, config: UnitConfig) -> Simulation:
        """Never held up, so its cycles can be checked. On Verilator it is also quick enough for many cases."""
        options = self._options(config, "2012") | {"traffic": None, "probes": replace(self.probes, waves=None)}
        self._simulations.append(simulation := Simulation(config, self.simulator, **options))
        return simulation

    def check_cycles(self, what: str, taken: int, wanted: int) -> None:
        self.compare("cycles", np.array([taken]), np.array([wanted]), None, lambda _: what)

    def tile(self, config: TileConfig, memory: GlobalMemory, *, cocotb: bool = True, **options: Any) -> TileLink:
        """`options` are a `TileLink`'s."""
        options = self._options(config, "2012") | options
        self._simulations.append(link := TileLink(config, self.simulator, memory, cocotb=cocotb, **options))
        return link

    def compare(
        self, what: str, got: np.ndarray, wanted: np.ndarray, fmt: Format | None, operands: Callable[[Index], str]
    ) -> None:
        """Bit for bit. `operands` describes the inputs of the element at an index."""
        assert got.shape == wanted.shape and got.itemsize == wanted.itemsize
        got, wanted = (values.view(f"u{values.itemsize}") for values in (got, wanted))
        wrong = np.argwhere(got != wanted)
        self.compared += got.size
        self.mismatches += len(wrong)
        for position in wrong[: max(SHOWN_MISMATCHES - len(self.failures), 0)]:
            index = tuple(position.tolist())
            results = f"RTL      {show(got[index], fmt)}\nexpected {show(wanted[index], fmt)}"
            self.failures.append(f"{what}, element {index}:\n{operands(index)}\n{results}")


@dataclass(frozen=True)
class Bench:
    name: str
    run: Callable[[Run], None]
    simulators: tuple[str, ...] = SIMULATORS


def show(bits: np.ndarray | np.generic, fmt: Format | None) -> str:
    """Codes in hexadecimal, each with its value."""
    codes = np.ascontiguousarray(bits).reshape(-1).view(f"u{bits.itemsize}")
    words = [f"{code:0{2 * codes.itemsize}X}" for code in codes]
    if fmt is not None:
        words = [f"{word}={value:.9g}" for word, value in zip(words, decode(codes, fmt), strict=True)]
    return " ".join(words)
