"""Icarus Verilog builds."""

from pathlib import Path

from bwgmma.rtl.export.design import Design
from bwgmma.tb.toolchain import process, tools
from bwgmma.tb.toolchain.cache import cached, digest

WAVES_FILE = "dump.fst"


def build(design: Design, *, language: str = "2005", waves: bool = False) -> Path:
    """A program for `vvp`, compiled as this generation of Verilog."""
    tool = tools.find(tools.ICARUS)
    dump = f'module waves; initial begin $dumpfile("{WAVES_FILE}"); $dumpvars(0, {design.top}); end endmodule\n'
    source = "`timescale 1ns/1ps\n" + design.text + dump * waves

    def make(folder: Path) -> None:
        (folder / "design.v").write_text(source)
        tops = ["-s", design.top, *["-s", "waves"] * waves]
        command = [tool.path, f"-g{language}", *tops, "-o", "design.vvp", "design.v"]
        process.run(command, cwd=folder, env=tool.environment())

    return cached(f"icarus/{design.top}-{digest(tool, source, language)}", make) / "design.vvp"


def runner() -> Path:
    return tools.find(tools.ICARUS).path.with_name("vvp")
