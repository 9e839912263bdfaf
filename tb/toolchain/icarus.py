"""Icarus Verilog builds."""

from pathlib import Path

from bwgmma.rtl.export.design import Design
from bwgmma.tb.errors import ToolError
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
        # If its compiler is killed, `iverilog` can still exit with 0. A whole program ends in its table of files.
        program = folder / "design.vvp"
        if not (program.exists() and b"\n:file_names " in program.read_bytes()):
            raise ToolError(f"iverilog was stopped before it had compiled {design.top}")

    return cached(f"icarus/{design.top}-{digest(tool, source, language)}", make) / "design.vvp"


def runner() -> Path:
    return tools.find(tools.ICARUS).path.with_name("vvp")
