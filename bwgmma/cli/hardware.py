"""`bwgmma verilog`, `bwgmma synth` and `bwgmma fpga`."""

import dataclasses
from pathlib import Path
from typing import Any

from bwgmma.cli import builds, common
from bwgmma.files.atomic import check_folder, write_folder
from bwgmma.model.builds import UNITS
from bwgmma.reference.bundle import companions
from bwgmma.tb.designs import design_of
from bwgmma.tb.toolchain.fpga import place_and_route
from bwgmma.tb.toolchain.synthesis import FREE_RUNNING, Synthesis


def register(commands: Any) -> None:
    parser = common.add_command(commands, "verilog", verilog)
    parser.add_argument("unit", choices=[*UNITS, "all"])
    parser.add_argument("-o", "--output", type=Path, default=Path(), metavar="DIR", help="made if it is missing")
    parser.add_argument("--prefix", default="bwgmma", help="starts each module's name (default: %(default)s)")
    parser.add_argument("--axi-stream", action="store_true", help="give a stream unit AXI4-Stream port names")
    builds.add_options(parser)

    parser = common.add_command(commands, "fpga", fpga)
    parser.add_argument("unit", choices=UNITS)
    parser.add_argument("--mhz", type=float, default=80, help="the clock to aim for (default: %(default)s)")
    common.add_json(parser)
    builds.add_options(parser)

    parser = common.add_command(commands, "synth", synth)
    parser.add_argument("unit", choices=UNITS)
    parser.add_argument("--liberty", type=Path, metavar="FILE", help="also map to this library, for area and delay")
    parser.add_argument("--free-running", action="store_true", help="tie `o_ready` high and `rst` low")
    common.add_json(parser)
    builds.add_options(parser)


def verilog(options: common.Options) -> None:
    """Write a unit as one Verilog-2005 file, DIR/PREFIX_UNIT.v.

    Beside it go a file list, lint waivers, a FuseSoC core and the C header; and for the tile, its C driver and its
    registers as SystemRDL.
    """
    from bwgmma.rtl.verilog import generate

    configs = builds.configs(list(UNITS) if options.unit == "all" else [options.unit], options)
    check_folder(options.output)
    designs = [generate(config, options.prefix, axi_stream=options.axi_stream) for config in configs]
    for config, design in zip(configs, designs, strict=True):
        beside = companions(design.top, is_tile=config.unit == "tile")
        write_folder(options.output, {f"{design.top}.v": design.text} | beside)
        print(options.output / f"{design.top}.v")


def fpga(options: common.Options) -> None:
    """Place and route a unit for a Lattice LFE5U-85F, speed grade 8, and print its clock and resources."""
    [config] = builds.configs([options.unit], options)
    result = place_and_route(design_of(config), options.mhz)
    shares = {f"{name}_share": used / result.available[name] for name, used in result.used.items()}
    common.report(options, {"unit": options.unit, "mhz": result.mhz, **result.used, **shares, "log": str(result.log)})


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
