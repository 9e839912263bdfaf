"""The resources of a design on AMD's FPGAs, from Yosys' `synth_xilinx`. Nothing is placed."""

import json
import re
from collections import Counter
from pathlib import Path

from bwgmma.rtl.export.design import Design
from bwgmma.rtl.export.structure import Structure
from bwgmma.tb.toolchain import process, tools
from bwgmma.tb.toolchain.cache import cached, digest
from bwgmma.tb.toolchain.synthesis import SILENCE_SECONDS, parts_of

FAMILIES = ("xc7", "xcup")
# What each primitive counts as. Small RAMs and shift registers are made of LUTs.
COUNTS = {
    "luts": {
        r"LUT\d|INV|SRL.*": 1,
        r"RAM(32|64)X1S": 1,
        r"RAM(32|64)X1D|RAM128X1S": 2,
        r"RAM(32M|64M|128X1D|256X1S)": 4,
    }
    | {r"RAM(32M16|64M8|32X16DR8|64X8SW|256X1D|512X1S)": 8},
    "flops": {r"FD[RSCP]E|LD[CP]E": 1},
    "dsps": {r"DSP48E\d": 1},
    "block_rams": {r"RAMB36E\d": 1, r"RAMB18E\d": 0.5},
}


def resources(design: Design, family: str) -> dict[str, float | dict[str, str]]:
    """By module, like `Synthesis`. Block RAMs count in 36 Kib. `rams` says what each deep RAM has become."""
    yosys, structure = tools.find(tools.YOSYS), Structure(design.text, design.top)
    deep = structure.deep_rams
    kept = [*parts_of(structure)[1:], *(ram.module for ram in deep)]
    commands = [
        "read_verilog design.v",
        *(f"setattr -mod -set keep_hierarchy 1 {name}" for name in kept),
        f"synth_xilinx -family {family} -flatten -noiopad -noclkbuf -top {design.top}",
        "tee -q -o cells.json stat -json",
    ]

    def make(folder: Path) -> None:
        process.notice(f"synthesising {design.top} for {family}; later runs will use the cache")
        (folder / "design.v").write_text(design.text)
        command = [yosys.path, "-q", "-l", "yosys.log", "-p", "; ".join(commands)]
        process.run(command, cwd=folder, env=yosys.environment(), silence=SILENCE_SECONDS)

    folder = cached(f"fpga/{design.top}-{digest(yosys, commands, design.text)}", make)
    modules = {
        name.lstrip("\\"): each for name, each in json.loads((folder / "cells.json").read_text())["modules"].items()
    }

    def cells(module: str) -> Counter[str]:
        found = Counter[str]()
        for kind, count in modules[module]["num_cells_by_type"].items():
            found += Counter({x: n * count for x, n in cells(kind).items()} if kind in modules else {kind: count})
        return found

    def totals(module: str) -> dict[str, float]:
        found = cells(module).items()
        return {
            name: sum(
                count * each
                for kind, count in found
                for pattern, each in weights.items()
                if re.fullmatch(pattern, kind)
            )
            for name, weights in COUNTS.items()
        }

    def made_of(module: str) -> str:
        return (
            ", ".join(f"{count} {kind}" for kind, count in cells(module).items() if kind.startswith("RAM")) or "flops"
        )

    return {**totals(design.top), "rams": {ram.role: f"{ram.count} x {made_of(ram.module)}" for ram in deep}}
