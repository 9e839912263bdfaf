"""Area and depth. With LIBERTY naming a cell library, area and delay in that as well."""

import os
from collections.abc import Mapping
from pathlib import Path

from benchmarks.common import figure, table
from bwgmma import ConvertConfig, DotConfig, MmaConfig, SoftmaxConfig, TileConfig
from bwgmma.model.formats import E4M3
from bwgmma.model.modes import Rounding
from bwgmma.model.profiles import PROFILES
from bwgmma.rtl.convert.lane import ConvertLane
from bwgmma.rtl.export.design import Design
from bwgmma.rtl.verilog import export
from bwgmma.tb.designs import design_of
from bwgmma.tb.toolchain.synthesis import FREE_RUNNING, Synthesis

HEAD = ("Unit", "Transistors", "Flops", "Depth", "RAM bits", "Area", "Delay, ns")
STAGES = (2, 4, 7)
PEERS = {"Ten-Four (inexact)": (241_358, 76), "MXDOTP": (174_512, 176), "HardFloat (inexact)": (401_408, 101)}


def _row(
    name: str, design: Design, tied: Mapping[str, int] | None = None, *, cells: bool = False, by_module: bool = False
) -> tuple[object, ...]:
    synthesis = Synthesis(design, tied, by_module=by_module)
    gates, mapped = synthesis.gates(), ("", "")
    if cells and (liberty := os.environ.get("LIBERTY")):
        result = synthesis.cells(Path(liberty))
        mapped = f"{result.area:,.0f}", f"{result.delay_ns:.2f}"
    ram_bits = sum(ram.bits for ram in synthesis.deep_rams)
    return name, f"{gates.transistors:,}", f"{gates.flops:,}", gates.depth, f"{ram_bits:,}", *mapped


def run() -> None:
    lane = export(ConvertLane((E4M3,), (Rounding.NEAREST_EVEN, Rounding.STOCHASTIC)), "lane")
    rows = [
        _row(f"Dot, {name}", design_of(DotConfig(profile=PROFILES[name])), cells=name != "h100")
        for name in ("exact", "hopper_fp8", "h100")
    ]
    for name, config in (("Softmax", SoftmaxConfig()), ("Converter", ConvertConfig())):
        rows += [
            _row(f"{name}, free-running", design_of(config), FREE_RUNNING),
            _row(f"{name}, stallable", design_of(config)),
        ]
    table(
        HEAD, [*rows, _row("One E4M3 lane, free-running", lane, {"advance": 1}), _row("One E4M3 lane, stallable", lane)]
    )


def large() -> None:
    """Each by module, and flat."""
    designs = {"Array": design_of(MmaConfig()), "Tile": design_of(TileConfig())}
    ways = {"by module": True, "flat": False}
    table(HEAD, (_row(f"{x}, {way}", design, by_module=y) for x, design in designs.items() for way, y in ways.items()))


def plot() -> None:
    with figure("area_against_depth.png") as axes:
        for profile in ("exact", "hopper_fp8", "blackwell_fp8"):
            points = [Synthesis(design_of(DotConfig(profile=PROFILES[profile], stages=n))).gates() for n in STAGES]
            axes.plot(
                [each.depth for each in points], [each.transistors / 1000 for each in points], "o-", label=profile
            )
            for stages, each in zip(STAGES, points, strict=True):
                axes.annotate(str(stages), (each.depth, each.transistors / 1000), (4, 4), textcoords="offset points")
        for name, (transistors, depth) in PEERS.items():
            axes.plot(depth, transistors / 1000, "kx")
            axes.annotate(name, (depth, transistors / 1000), (-4, -12), textcoords="offset points", ha="center")
        axes.set(
            xlabel="Delay, in gates of the deepest stage", ylabel="Area, in thousands of transistors", xlim=0, ylim=0
        )
        axes.set_title("32 E4M3 products and FP32, labelled with the pipeline's stages")
        axes.grid(alpha=0.3)
        axes.legend()
