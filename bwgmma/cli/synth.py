"""`bwgmma synth`."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from bwgmma.api.gemm import gemm
from bwgmma.backends.rtl import Simulator
from bwgmma.cli import builds, common
from bwgmma.model.builds import UNITS, UnitConfig
from bwgmma.model.tile.config import TileConfig
from bwgmma.tb.cost import timing
from bwgmma.tb.cost.area import areas_by_block, fittings_of, synthesis_of
from bwgmma.tb.cost.energy import NEEDED_COUNTERS, TileEnergy, unit_energy
from bwgmma.tb.cost.switching import require_power
from bwgmma.tb.cost.technology import Technology
from bwgmma.tb.cost.wire_loads import WireLoad, WireLoads
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain.synthesis import FREE_RUNNING, Synthesis, transistors_of

PICO = 1e12
GEMM_SIZE = 256
Facts = dict[str, Any]


def register(commands: Any) -> None:
    parser = common.add_command(commands, "synth", synth)
    parser.add_argument("unit", choices=UNITS, nargs="?")
    files: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "FILE"}
    parser.add_argument("--liberty", **files, help="standard cells and any SRAM macros, for area and timing")
    parser.add_argument("--wire-load", metavar="NAME", help="the library's model for the period with longer wires")
    parser.add_argument("--energy", action="store_true", help="estimate it from the toggles of the mapped netlist")
    parser.add_argument("--counters", type=Path, metavar="FILE", help="a run's --json report, for the tile's energy")
    parser.add_argument("--flat", action="store_true", help="synthesise the array or the tile whole, which is slow")
    parser.add_argument("--free-running", action="store_true", help="tie `o_ready` high and `rst` low")
    common.add_json(parser)
    builds.add_options(parser)


def synth(options: common.Options) -> None:
    """Print a unit's transistors, flops and logic depth; with liberty files, its area, timing and energy too.

    A memory of up to 32 words counts as flops. Deeper ones count in bits, and become macros if those are given.
    The clock period is given twice: under the library's default wire-load model, and under one with longer wires.
    """
    if options.unit is None and options.liberty[1:] and options.liberty[-1] in UNITS:
        options.unit = options.liberty.pop()
    if options.unit is None:
        raise ValueError(f"name a unit: {', '.join(UNITS)}")
    [config] = builds.configs([options.unit], options)
    if options.energy and not options.liberty:
        raise ValueError("--energy needs --liberty")
    if options.wire_load is not None and not options.liberty:
        raise ValueError("--wire-load needs --liberty")
    if options.counters and not (options.energy and isinstance(config, TileConfig)):
        raise ValueError("--counters is for the tile, with --energy")
    runs = _runs_in(options.counters) if options.counters else {}
    technology = Technology([Path(each) for each in options.liberty]) if options.liberty else None
    if technology and options.energy:
        require_power(technology.cells)
    wire_loads = _wire_loads(technology, options.wire_load) if technology else (None, None)
    synthesis = synthesis_of(config, FREE_RUNNING if options.free_running else None, flat=options.flat)

    facts: Facts = {"unit": options.unit, **dataclasses.asdict(synthesis.gates())}
    facts["ram_bits"] = sum(ram.bits for ram in synthesis.deep_rams)
    facts["rams"] = sum(ram.count for ram in synthesis.deep_rams)
    if len(blocks := synthesis.to_gates().blocks()) > 1 and not technology:
        facts["transistors_by_block"] = {name: transistors_of(census) for name, census in blocks.items()}
    if technology:
        facts |= _in_cells(synthesis, technology) | _periods(synthesis, technology, *wire_loads)
        facts |= _energy(config, technology, runs) if options.energy else {}
    common.report(options, facts)


def _in_cells(synthesis: Synthesis, technology: Technology) -> Facts:
    areas, fittings = areas_by_block(synthesis, technology), fittings_of(synthesis, technology)
    facts: Facts = {"area": round(sum(each.total for each in areas.values()), 2)}
    facts |= {
        f"{kind}_area": round(sum(getattr(x, kind) for x in areas.values()), 2) for kind in ("logic", "flops", "macros")
    }
    if len(areas) > 1:
        facts["area_by_block"] = {name: round(each.total) for name, each in areas.items()}
    made = [(ram, fittings[ram.module]) for ram in synthesis.deep_rams if ram.module in fittings]
    facts["macros"] = {ram.role: f"{ram.count * x.across * x.down} of {x.macro.name}" for ram, x in made}
    if missing := [ram.role for ram in synthesis.deep_rams if ram.module not in fittings]:
        facts["rams_left_out"] = f"{', '.join(missing)}: no macro that is given has enough ports"
    return facts | {"delay_ns": synthesis.cells(technology.cells.path).delay_ns}


def _wire_loads(technology: Technology, chosen: str | None) -> tuple[WireLoad | None, WireLoad | None]:
    """The library's default model, and the one for longer wires."""
    models = WireLoads(technology.cells)
    return models.default, models.longer() if chosen is None else models.named(chosen)


def _periods(synthesis: Synthesis, technology: Technology, default: WireLoad | None, longer: WireLoad | None) -> Facts:
    netlist, fittings = synthesis.to_cells(technology.cells).flat, fittings_of(synthesis, technology)

    def under(model: WireLoad | None) -> Facts:
        found = timing.timing_of(netlist, technology.cells, fittings, model)
        facts = {"period_ns": found.period_ns, "wire_load": model.name if model else "none, so wires cost nothing"}
        if model and model.areas:
            facts["wire_load_meant_for"] = "blocks with an area of {:,.0f} to {:,.0f}".format(*model.areas)
        return facts | {"longest_path": f"from {found.start} to {found.end}"}

    try:
        return under(default) | ({"longer_wires": under(longer)} if longer else {})
    except ToolError as error:
        common.warn(f"there is no clock period: {error}")
        return {}


def _energy(config: UnitConfig, technology: Technology, runs: dict[str, dict[str, int]]) -> Facts:
    facts: Facts = {"energy": "an estimate before layout, without wires, clock buffers, glitches or leakage"}
    if not isinstance(config, TileConfig):
        found, kind = unit_energy(config, technology), "mac" if config.unit in ("dot", "mma") else "element"
        parts = {name: getattr(found, name) * PICO for name in ("logic", "clock", "rams")}
        facts |= {f"pj_per_{kind}": found.total * PICO, f"pj_per_{kind}_by_part": parts}
        return facts | {
            "pj_per_busy_cycle": found.total * found.per_result * PICO,
            "pj_per_idle_cycle": found.idle_cycle * PICO,
        }
    tile, counters, macs = TileEnergy(config, technology), _gemm_counters(config), GEMM_SIZE**3
    joules = sum(tile.of_run(counters).values())
    facts |= {"pj_per_mac": joules / macs * PICO, "pj_per_busy_cycle": joules / counters["cycles"] * PICO}
    facts |= {"pj_per_idle_cycle": tile.idle_cycle * PICO, "gemm": f"{GEMM_SIZE} cubed, behind dram"}
    for name, each in ({"gemm": counters} | runs).items():
        facts |= {f"{name}_joules": sum((parts := tile.of_run(each)).values()), f"{name}_joules_by_part": parts}
    return facts


def _gemm_counters(config: TileConfig) -> dict[str, int]:
    """Neither the time nor the accesses depend on the data."""
    fmt, simulator = config.dot.formats[0], Simulator(tile=config, memory="dram")
    zeros = np.zeros((GEMM_SIZE, GEMM_SIZE), fmt.dtype)
    gemm(zeros, zeros, a_format=fmt.name, b_format=fmt.name, profile=config.dot.profile, backend=simulator)
    return dict(simulator.counters)


def _runs_in(path: Path) -> dict[str, dict[str, int]]:
    try:
        report = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    names = {"counters": "run", "decoding_counters_per_token": "token"}
    runs = {name: report[key] for key, name in names.items() if isinstance(report, dict) and key in report}
    if "run" not in runs:
        raise ValueError(f"{path} has no `counters`: it must be the --json report of a run on the RTL")
    for counters in runs.values():
        for name in NEEDED_COUNTERS:
            if not isinstance(counters, dict) or type(counters.get(name)) is not int or counters[name] < 0:
                raise ValueError(f"{path} lacks a count of `{name}`")
    return runs
