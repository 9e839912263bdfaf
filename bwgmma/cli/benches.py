"""`bwgmma sim` and `bwgmma tools`."""

from pathlib import Path
from typing import Any

from bwgmma import arguments
from bwgmma.cli import common
from bwgmma.files.atomic import check_folder
from bwgmma.runner.bench import KERNEL_BENCH
from bwgmma.tb import benches as hardware_benches
from bwgmma.tb.benches import suite
from bwgmma.tb.sim.launch import SIMULATORS
from bwgmma.tb.toolchain import tools

BENCHES = hardware_benches.BENCHES | {KERNEL_BENCH.name: KERNEL_BENCH}


def register(commands: Any) -> None:
    parser = common.add_command(commands, "sim", sim)
    parser.add_argument("--sim", choices=SIMULATORS, help="one simulator (default: both)")
    parser.add_argument("--bench", action="append", choices=BENCHES, help="only this bench; may be repeated")
    parser.add_argument("--seed", type=int, default=1, help="of the cases and the stalls (default: %(default)s)")
    parser.add_argument(
        "--waves", type=Path, nargs="?", const=Path("waves"), metavar="DIR", help="write waveforms into DIR"
    )

    parser = common.add_command(commands, "tools", install)
    parser.add_argument("names", nargs="*", metavar="TOOL", help=f"{', '.join(tools.TOOLS)} (default: all)")


def sim(options: common.Options) -> int:
    """Hold the RTL to the model, bit for bit, under stalls and resets."""
    seed = arguments.integer("--seed", options.seed, 0, 2**32 - 1)
    if options.waves:
        check_folder(options.waves)
    benches = [BENCHES[name] for name in options.bench or BENCHES]
    return 0 if suite.run(benches, [options.sim] if options.sim else SIMULATORS, seed, options.waves) else 1


def install(options: common.Options) -> None:
    """Show which tools will be used, and install the missing ones into the user's cache."""
    for name in [arguments.one_of("a tool", name, tools.TOOLS) for name in options.names or tools.TOOLS]:
        tool = tools.find(tools.TOOLS[name])
        print(f"{name:10} {tool.version:8} {tool.path}")
