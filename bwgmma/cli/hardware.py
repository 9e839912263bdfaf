"""`bwgmma verilog` and `bwgmma synth`."""

import dataclasses
from pathlib import Path
from typing import Any

from bwgmma.cli import builds, common
from bwgmma.files.atomic import write_text
from bwgmma.model.config import UNITS
from bwgmma.tb.designs import design_of
from bwgmma.tb.synthesis import FREE_RUNNING, Synthesis


def register(commands: Any) -> None:
    parser = common.add_command(commands, "verilog", verilog)
    parser.add_argument("unit", choices=[*UNITS, "all"])
    parser.add_argument(
        "-o", "--output", type=Path, default=Path(), metavar="DIR", help="made if it is missing"
    )
    parser.add_argument("--prefix", default="bwgmma", help="starts each module's name (default: %(default)s)")
    builds.add_options(parser)

    parser = common.add_command(commands, "synth", synth)
    parser.add_argument("unit", choices=UNITS)
    parser.add_argument(
        "--liberty", type=Path, metavar="FILE", help="also map to this library, for area and delay"
    )
    parser.add_argument("--free-running", action="store_true", help="tie `o_ready` high and `rst` low")
    common.add_json(parser)
    builds.add_options(parser)


def verilog(options: common.Options) -> None:
    """Write a unit as one Verilog-2005 file, DIR/PREFIX_UNIT.v."""
    from bwgmma.rtl.verilog import generate

    configs = builds.configs(list(UNITS) if options.unit == "all" else [options.unit], options)
    if options.output.exists() and not options.output.is_dir():
        raise ValueError(f"{options.output} is not a folder")
    designs = [generate(config, options.prefix) for config in configs]
    options.output.mkdir(parents=True, exist_ok=True)
    for design in designs:
        path = options.output / f"{design.top}.v"
        write_text(path, design.text)
        print(path)


def synth(options: common.Options) -> None:
    """Print a unit's transistors, flops and logic depth, with its RAMs counted apart, in bits."""
    [config] = builds.configs([options.unit], options)
    if options.liberty and not options.liberty.is_file():
        raise ValueError(f"the liberty file {options.liberty} does not exist")
    design = design_of(config)
    synthesis = Synthesis(design, FREE_RUNNING if options.free_running else None)
    cells = dataclasses.asdict(synthesis.cells(options.liberty)) if options.liberty else {}
    gates = dataclasses.asdict(synthesis.gates())
    common.report(options, {"unit": options.unit, **gates, "ram_bits": design.ram_bits, **cells})
