"""`bwgmma estimate`."""

import io
import math
from collections import Counter
from pathlib import Path
from typing import Any

from bwgmma import arguments
from bwgmma.backends.backend import JobTime
from bwgmma.backends.estimate import ChainTimer, Estimator
from bwgmma.cli import builds, common, memories
from bwgmma.files.json_objects import read_object
from bwgmma.files.outputs import Outputs
from bwgmma.model.formats import E4M3, FP32
from bwgmma.model.tile.constants import SMEM_BASE
from bwgmma.model.timing.jobs import Estimate
from bwgmma.networks.language.architecture import architecture_of
from bwgmma.networks.language.blank import blank_network
from bwgmma.networks.language.forward import Sequence
from bwgmma.networks.language.model import MAX_TOKENS
from bwgmma.networks.language.source import CONFIG, Source
from bwgmma.networks.language.weights import RECIPES
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain.process import install_command

PROMPT_TOKENS = 128
MAX_CONTEXT = 1 << 20
PLOT_FORMATS = (".png", ".svg", ".pdf")
BOUNDS = ("array", "memory", "vector", "softmax", "sequencer", "latency")  # In the order of their colours.
Facts = dict[str, Any]


def register(commands: Any) -> None:
    parser = common.add_command(commands, "estimate", run)
    parser.add_argument("name", metavar="NAME", help="a config.json, its folder, or a name on the Hugging Face hub")
    parser.add_argument("--revision", help="a branch, tag or commit of a model on the hub (default: main)")
    parser.add_argument("--prompt-tokens", type=int, default=PROMPT_TOKENS, metavar="N", help="default: %(default)s")
    parser.add_argument("--context", type=int, metavar="N", help="tokens before the decoded one (default: the prompt)")
    parser.add_argument("--recipe", choices=RECIPES, default="rowwise", help="default: %(default)s")
    parser.add_argument("--mhz", type=float, default=100.0, help="the clock, for tokens a second (default: 100)")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help=f"draw where the time goes: {', '.join(PLOT_FORMATS)}"
    )
    memories.add_options(parser)
    parser.set_defaults(memory="ddr3")
    common.add_json(parser)
    builds.add_options(parser, "tile")


def run(options: common.Options) -> None:
    """Estimate the cycles of a language model's prompt and of one more token, from its config.json alone.

    No weights are read and nothing is simulated: a model of the tile's timing follows the jobs that `generate` runs.
    """
    prompt = arguments.integer("--prompt-tokens", options.prompt_tokens, 1, MAX_TOKENS)
    context = prompt if options.context is None else arguments.integer("--context", options.context, 0, MAX_CONTEXT)
    if not 0 < options.mhz < math.inf:
        raise ValueError(f"--mhz must be a positive number, not {options.mhz}")
    tile, is_file = builds.tile(options), Path(options.name).is_file()
    if (product := tile.dot.product(E4M3, E4M3, FP32)) is None:
        raise ValueError("a language model needs a tile that multiplies e4m3 and adds to fp32")
    if is_file and options.revision:
        raise ValueError(f"{options.name} is a file, and only a model on the hub has revisions")
    backend = Estimator(tile=tile, memory=options.memory, latency=options.latency)
    outputs = Outputs([Path(options.name), Path(options.name, CONFIG)])
    if figure := options.plot and _new_figure(options.plot):
        outputs.add_file("the plot", options.plot)
    outputs.check()
    config = (
        read_object(Path(options.name), options.name)
        if is_file
        else Source(options.name, options.revision).json(CONFIG)
    )
    shape, capacity = architecture_of(config), max(prompt, context + 1)
    sequence = Sequence(blank_network(shape, options.recipe, product, capacity), capacity)
    graphs = sequence.graph(prompt, 1), sequence.graph(1, 1, range(context, context + 1))
    linked = backend.link(*graphs)

    facts: Facts = {"model": options.name, "cycles_are_estimated": True, "recipe": options.recipe}
    facts |= {"memory": options.memory, "macs_per_cycle": backend.macs_per_cycle, "mhz": options.mhz}
    facts |= {"image_bytes": linked.image.end, "fits_addresses": linked.image.end <= SMEM_BASE}
    if not facts["fits_addresses"]:
        common.warn(f"the model needs {linked.image.end:,} bytes, and the tile's 32-bit addresses reach {SMEM_BASE:,}")
    if capacity > shape.positions:
        common.warn(f"the tokens need {capacity:,} positions, past this model's limit of {shape.positions:,}")
    timer = ChainTimer(linked)
    with backend.progress("the prompt") as progress:
        passes = {"prompt": {"tokens": prompt} | _cost(timer.jobs(graphs[0], 0, progress), prompt, facts)}
    passes["token"] = {"context": context} | _cost(timer.jobs(graphs[1], context), 1, facts)
    if figure:
        outputs.write({"the plot": _drawn(figure, facts, passes, options.plot.suffix.lower())})
    common.report(options, facts | passes if options.json else facts)
    if not options.json:
        print(*(f"\n{_title(each)}\n{_table(each)}" for each in passes.values()), sep="\n")


def _cost(jobs: list[tuple[JobTime, Estimate]], tokens: int, facts: Facts) -> Facts:
    """Of a forward pass. A step is the jobs of one name, from all layers."""
    names = dict.fromkeys(job.operation.name for job, _ in jobs)
    steps = {name: _sums([each for each in jobs if each[0].operation.name == name], facts) for name in names}
    total = _sums(jobs, facts)
    return total | {"tokens_per_second": tokens * facts["mhz"] * 1e6 / total["cycles"], "steps": steps}


def _sums(jobs: list[tuple[JobTime, Estimate]], facts: Facts) -> Facts:
    bounds = Counter[str]()
    for job, estimate in jobs:
        bounds[estimate.bound] += job.cycles
    macs, cycles = sum(job.operation.macs for job, _ in jobs), bounds.total()
    moved = {name: sum(getattr(each, name) for _, each in jobs) for name in ("bytes_read", "bytes_written")}
    use = macs / (cycles * facts["macs_per_cycle"])
    return {"cycles": cycles, "macs": macs, "use_of_peak": use, **moved, "bound": bounds.most_common()[0][0]}


def _title(cost: Facts) -> str:
    what = f"A token after {cost['context']:,}" if "context" in cost else f"A prompt of {cost['tokens']:,}"
    return f"{what}: {cost['cycles']:,} estimated cycles, {cost['tokens_per_second']:.4g} tokens a second"


def _table(cost: Facts) -> str:
    rows = [("step", "cycles", "share", "use of peak", "bytes read", "bytes written", "bytes a cycle", "bound by")]
    for name, each in (cost["steps"] | {"all": cost}).items():
        cycles, read, written = each["cycles"], each["bytes_read"], each["bytes_written"]
        shares = f"{cycles / cost['cycles']:.1%}", f"{each['use_of_peak']:.1%}"
        moved = f"{read:,}", f"{written:,}", f"{(read + written) / cycles:.1f}"
        rows.append((name, f"{cycles:,}", *shares, *moved, each["bound"]))
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows)


def _new_figure(path: Path) -> Any:
    if path.suffix.lower() not in PLOT_FORMATS:
        raise ValueError(f"cannot write {path}: a plot's name must end in {', '.join(PLOT_FORMATS)}")
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise ToolError(f"--plot needs {error.name}: {install_command('plot')}") from None
    return Figure(figsize=(13, 4.5), layout="constrained")


def _drawn(figure: Any, facts: Facts, passes: dict[str, Facts], suffix: str) -> bytes:
    """A bar for each step, in the colour of what bounds it."""
    legend = {}
    for axes, cost in zip(figure.subplots(1, len(passes), sharey=True), passes.values(), strict=True):
        for name, step in cost["steps"].items():
            share, colour = 100 * step["cycles"] / cost["cycles"], f"C{BOUNDS.index(step['bound'])}"
            legend[step["bound"]] = bar = axes.barh(name, share, color=colour)
            rate = f"{(step['bytes_read'] + step['bytes_written']) / step['cycles']:.1f} bytes a cycle"
            rate = f"{step['use_of_peak']:.0%} of peak" if step["macs"] and step["bound"] != "memory" else rate
            axes.bar_label(bar, [f"{share:.1f}%, {rate}"], padding=3)
        axes.margins(x=0.65)
        axes.set(
            title=_title(cost).replace(": ", "\n"),
            xlabel="share of the cycles (%)",
            ylim=(len(cost["steps"]) - 0.4, -0.6),
        )
    setup = f"{facts['macs_per_cycle']} MACs a cycle at {facts['mhz']:g} MHz, behind {facts['memory']}"
    figure.suptitle(f"{facts['model']}: {setup}", parse_math=False)
    figure.legend(legend.values(), legend, title="bound by", loc="outside right center")
    figure.savefig(file := io.BytesIO(), format=suffix[1:], dpi=100)
    return file.getvalue()
