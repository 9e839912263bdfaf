"""`bwgmma verilog` and `bwgmma fpga`."""

from pathlib import Path
from typing import Any

from bwgmma import arguments
from bwgmma.cli import builds, common
from bwgmma.files.atomic import check_folder, write_folder
from bwgmma.firmware.bundle import companions
from bwgmma.model.builds import UNITS
from bwgmma.rtl.export.structure import Structure
from bwgmma.tb.designs import design_of, module_cache
from bwgmma.tb.toolchain import amd
from bwgmma.tb.toolchain.fpga import MAX_SEED, place_and_route

MAX_MHZ = 1000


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
    parser.add_argument("--seed", type=int, default=1, help="of the placement (default: %(default)s)")
    parser.add_argument("--family", choices=("ecp5", *amd.FAMILIES), default="ecp5", help="AMD's are only synthesised")
    common.add_json(parser)
    builds.add_options(parser)


def verilog(options: common.Options) -> None:
    """Write a unit as one Verilog-2005 file, DIR/PREFIX_UNIT.v.

    Beside it go a file list, timing constraints, lint waivers, a FuseSoC core and the C header; and for the tile, its
    C driver and its registers as SystemRDL. The RAMs that need macros are listed, here and in the file's head.
    """
    from bwgmma.rtl.verilog import generate

    configs = builds.configs(list(UNITS) if options.unit == "all" else [options.unit], options)
    check_folder(options.output)
    designs = [
        generate(config, options.prefix, axi_stream=options.axi_stream, cache=module_cache()) for config in configs
    ]
    for config, design in zip(configs, designs, strict=True):
        inputs = [*(("aclk", "aresetn") if options.axi_stream else ("clk", "rst")), *design.inputs]
        beside = companions(design.top, is_tile=config.unit == "tile", inputs=inputs)
        write_folder(options.output, {f"{design.top}.v": design.text} | beside)
        print(options.output / f"{design.top}.v", flush=True)
        for ram in Structure(design.text, design.top).deep_rams:
            common.note(f"RAM {ram}")


def fpga(options: common.Options) -> None:
    """Print a unit's resources on an FPGA; for the Lattice LFE5U-85F, speed grade 8, also its routed clock."""
    [config] = builds.configs([options.unit], options)
    if options.family != "ecp5":
        common.report(options, {"unit": options.unit, **amd.resources(design_of(config), options.family)})
        return
    if not 1 <= options.mhz <= MAX_MHZ:
        raise ValueError(f"--mhz must be from 1 to {MAX_MHZ:,}, not {options.mhz:g}")
    seed = arguments.integer("--seed", options.seed, 0, MAX_SEED)
    result = place_and_route(design_of(config), options.mhz, seed)
    shares = {f"{name}_share": used / result.available[name] for name, used in result.used.items()}
    mhz = min(clock.achieved for clock in result.clocks.values())
    common.report(options, {"unit": options.unit, "mhz": mhz, **result.used, **shares, "log": str(result.log)})
