"""The option that runs an image through the C runtime on a real core."""

from bwgmma.backends.model import Model
from bwgmma.cli.common import Options, Parser
from bwgmma.runner.images import Costs
from bwgmma.runner.run import backend_beside
from bwgmma.tb.sim.system.cores import CORES


def add_option(parser: Parser) -> None:
    """The command's `--backend` has no default of its own."""
    parser.add_argument("--cpu", choices=CORES, help="run it as an image, through the C runtime on this core's RTL")


def check(options: Options) -> None:
    """Settles the backend."""
    options.backend = backend_beside(options.cpu, options.backend) if options.cpu else options.backend or Model.name
    if options.cpu and options.trace:
        raise ValueError("--trace does not go with --cpu")


def facts(options: Options, costs: Costs) -> dict[str, object]:
    return {"cpu": options.cpu, "cpu_cycles": costs.cpu_cycles, "load_cycles": costs.load_cycles}
