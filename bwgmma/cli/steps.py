"""Where the estimated time of a chain goes, as facts, a table and a plot. A step is the jobs of one name."""

import io
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bwgmma.backends.backend import JobTime
from bwgmma.cli import common
from bwgmma.graph.graph import Operation
from bwgmma.model.timing.jobs import Estimate
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain.process import install_command

PLOT_FORMATS = (".png", ".svg", ".pdf")
BOUNDS = ("array", "memory", "vector", "softmax", "sequencer", "latency")  # In the order of their colours.
MAX_BARS, MAX_LABEL = 120, 60
Facts = dict[str, Any]
Jobs = list[tuple[JobTime, Estimate]]


def cost_of(jobs: Jobs, work: Iterable[Operation], macs_per_cycle: int) -> Facts:
    """The MACs are those of `work`: an operation may take several jobs, and a job may compute more than is needed."""
    steps, macs = defaultdict[str, Jobs](list), Counter[str]()
    for job, estimate in jobs:
        steps[job.operation.name].append((job, estimate))
    for operation in work:
        macs[operation.name] += operation.macs
    by_step = {name: _sums(each, macs[name], macs_per_cycle) for name, each in steps.items()}
    return _sums(jobs, macs.total(), macs_per_cycle) | {"steps": by_step}


def _sums(jobs: Jobs, macs: int, macs_per_cycle: int) -> Facts:
    bounds = Counter[str]()
    for job, estimate in jobs:
        bounds[estimate.bound] += job.cycles
    moved = {name: sum(getattr(each, name) for _, each in jobs) for name in ("bytes_read", "bytes_written")}
    cycles, [(bound, _)] = bounds.total(), bounds.most_common(1)
    return {"cycles": cycles, "macs": macs, "use_of_peak": macs / (cycles * macs_per_cycle), **moved, "bound": bound}


def table(cost: Facts) -> str:
    head, rows = (
        ("step", "cycles", "share", "use of peak", "bytes read", "bytes written", "bytes a cycle", "bound by"),
        [],
    )
    for name, each in [*cost["steps"].items(), ("all", cost)]:
        cycles, read, written = each["cycles"], each["bytes_read"], each["bytes_written"]
        shares = f"{cycles / cost['cycles']:.1%}", f"{each['use_of_peak']:.1%}"
        moved = f"{read:,}", f"{written:,}", f"{(read + written) / cycles:.1f}"
        rows.append((name, f"{cycles:,}", *shares, *moved, each["bound"]))
    return common.table(head, rows)


class Plot:
    """It is made before the work, so that what it cannot do is refused at once."""

    def __init__(self, path: Path) -> None:
        self._suffix = path.suffix.lower()
        if self._suffix not in PLOT_FORMATS:
            raise ValueError(f"cannot write {path}: a plot's name must end in {', '.join(PLOT_FORMATS)}")
        try:
            from matplotlib.figure import Figure
        except ModuleNotFoundError as error:
            raise ToolError(f"--plot needs {error.name}: {install_command('plot')}") from None
        self._figure: Any = Figure(layout="constrained")

    def drawn(self, title: str, costs: dict[str, Facts]) -> bytes:
        """A panel for each cost, under its key. Each step has a bar in the colour of what bounds it."""
        figure, legend = self._figure, {}
        [panels] = figure.subplots(1, len(costs), squeeze=False)
        for axes, (heading, cost) in zip(panels, costs.items(), strict=True):
            legend |= _bars(axes, cost)
            axes.set_title(heading.replace(": ", "\n"))
        bars = max(len(axes.containers) for axes in panels)
        figure.set_size_inches(13, max(4.5, 1.5 + 0.22 * bars))
        figure.suptitle(common.printable(title), parse_math=False)
        figure.legend(legend.values(), legend, title="bound by", loc="outside right center")
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of letters that its font lacks.
            figure.savefig(file := io.BytesIO(), format=self._suffix[1:], dpi=100)
        return file.getvalue()


def _bars(axes: Any, cost: Facts) -> dict[str, Any]:
    """Returns a bar for each bound."""
    longest = set(sorted(cost["steps"], key=lambda name: -cost["steps"][name]["cycles"])[:MAX_BARS])
    steps, legend = {name: step for name, step in cost["steps"].items() if name in longest}, {}
    for place, step in enumerate(steps.values()):
        share, colour = 100 * step["cycles"] / cost["cycles"], f"C{BOUNDS.index(step['bound'])}"
        legend[step["bound"]] = bar = axes.barh(place, share, color=colour)
        rate = f"{(step['bytes_read'] + step['bytes_written']) / step['cycles']:.1f} bytes a cycle"
        rate = f"{step['use_of_peak']:.0%} of peak" if step["macs"] and step["bound"] != "memory" else rate
        axes.bar_label(bar, [f"{share:.1f}%, {rate}"], padding=3)
    axes.set_yticks(range(len(steps)), [common.printable(name)[-MAX_LABEL:] for name in steps], parse_math=False)
    axes.margins(x=0.65)
    left_out = f", for the {MAX_BARS} longest steps" if len(cost["steps"]) > MAX_BARS else ""
    axes.set(xlabel=f"share of the cycles (%){left_out}", ylim=(len(steps) - 0.4, -0.6))
    return legend
