"""One area for a whole design, by block."""

from collections.abc import Mapping
from dataclasses import dataclass

from bwgmma.model.builds import UnitConfig
from bwgmma.model.config import MmaConfig
from bwgmma.model.tile.config import TileConfig
from bwgmma.tb.cost.technology import Fitting, Technology
from bwgmma.tb.designs import design_of
from bwgmma.tb.toolchain.synthesis import Synthesis


@dataclass(frozen=True)
class Area:
    """In the libraries' unit, which is usually square micrometres."""

    logic: float
    flops: float
    macros: float

    @property
    def total(self) -> float:
        return self.logic + self.flops + self.macros


def synthesis_of(config: UnitConfig, tied: Mapping[str, int] | None = None, *, flat: bool = False) -> Synthesis:
    """The array and the tile go by module, unless they are wanted `flat`. The other units are quick enough whole."""
    return Synthesis(design_of(config), tied, by_module=isinstance(config, MmaConfig | TileConfig) and not flat)


def fittings_of(synthesis: Synthesis, technology: Technology) -> dict[str, Fitting]:
    """For each deep RAM's module that the macros can make."""
    return {ram.module: fitting for ram in synthesis.deep_rams if (fitting := technology.fit(ram))}


def areas_by_block(synthesis: Synthesis, technology: Technology) -> dict[str, Area]:
    library, fittings = technology.cells, fittings_of(synthesis, technology)
    flops = {name: library.areas[name] for name, cell in library.cells.items() if cell.each("ff")}
    logic = {name: area for name, area in library.areas.items() if name not in flops}
    logic |= dict.fromkeys(synthesis.structure.clock_gates, technology.clock_gate_area)
    macros = {module: fitting.area for module, fitting in fittings.items()}

    def total(census: Mapping[str, int], areas: Mapping[str, float]) -> float:
        return sum(areas.get(kind, 0) * count for kind, count in census.items())

    blocks = synthesis.to_cells(library).blocks()
    return {name: Area(*(total(census, each) for each in (logic, flops, macros))) for name, census in blocks.items()}
