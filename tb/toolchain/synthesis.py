"""Area and depth of a design, from Yosys. docs/performance.md states the method and its limits."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from bwgmma.rtl.export.design import Design
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import process, tools
from bwgmma.tb.toolchain.cache import cached, digest

MAPPING = ("strash", "dc2", "&get -n", "&dch", "&nf", "&put")
SIZING = ("topo", "buffer -p", "upsize", "dnsize", "stime -p")
LOAD_FF = 5
FREE_RUNNING = {"o_ready": 1, "rst": 0}
SILENCE_SECONDS = 3 * 3600


@dataclass(frozen=True)
class Gates:
    """A mapping to NAND, NOR, NOT and plain flops. The transistors include the flops'."""

    transistors: int
    flops: int
    depth: int


@dataclass(frozen=True)
class Cells:
    """A mapping to a cell library, in its unit of area."""

    area: float
    delay_ns: float


class Synthesis:
    """RAMs stay black boxes. `tied` holds input ports at constant values. Results are cached."""

    def __init__(self, design: Design, tied: Mapping[str, int] | None = None) -> None:
        self._design = design
        self._tool = tools.find(tools.YOSYS)
        self._tied = {name: value for name, value in (tied or {}).items() if name in ("rst", *design.inputs)}
        recipe = (self._tool, Path(__file__).read_bytes(), self._tied, design.ram_modules)
        self._key = f"synthesis/{design.top}-{digest(recipe, design.text)}"

    def gates(self) -> Gates:
        report = (self._mapped_to_gates() / "report.txt").read_text()
        flops = re.search(r"(\d+)\s+\$_DFF_P_$", report, re.MULTILINE)
        return Gates(
            transistors=int(_figure(r"number of transistors:\s*(\d+)$", report)),
            flops=int(flops[1]) if flops else 0,
            depth=int(_figure(r"length=(\d+)", report)),
        )

    def netlist(self) -> str:
        """The Verilog of the gates that `gates` counts, with the RAMs as they were."""
        rams = (
            re.findall(rf"^module {name}\(.*?^endmodule\n", self._design.text, re.MULTILINE | re.DOTALL)
            for name in self._design.ram_modules
        )
        return (self._mapped_to_gates() / "netlist.v").read_text() + "".join(found[0] for found in rams)

    def cells(self, liberty: Path) -> Cells:
        library = liberty.read_bytes()
        if not re.search(rb"\blibrary\s*\(", library):
            raise ValueError(f"{liberty} is not a liberty file")
        driver = re.search(rb'cell *\("?(BUF_?X2|[a-z0-9_]*_buf_2)"?\)', library)

        def make(folder: Path) -> None:
            (folder / "cells.lib").write_bytes(library)
            driven = f"set_driving_cell {driver[1].decode()}\n" if driver else ""
            (folder / "pins.constr").write_text(f"{driven}set_load {LOAD_FF}\n")
            (folder / "map.abc").write_text("\n".join(MAPPING + SIZING) + "\n")
            self._yosys(
                folder,
                self._read_flattened(),
                "dfflibmap -liberty cells.lib",
                "abc -liberty cells.lib -constr pins.constr -script ./map.abc",
                "opt_clean -purge",
                *self._drop_rams(),
                "stat -liberty cells.lib",
            )

        log = (cached(f"{self._key}-cells-{digest(library)}", make) / "yosys.log").read_text()
        delay_ps = float(_figure(r"^ABC: WireLoad.*Delay *= *([\d.]+)", log))
        return Cells(area=float(_figure(r"Chip area.*: ([\d.]+)$", log)), delay_ns=round(delay_ps / 1000, 3))

    def _mapped_to_gates(self) -> Path:
        def make(folder: Path) -> None:
            (folder / "map.abc").write_text("\n".join(MAPPING) + "\n")
            self._yosys(
                folder,
                self._read_flattened(),
                "async2sync",
                "dfflegalize -cell $_DFF_P_ x -cell $_DLATCH_P_ x",
                "abc -g cmos2 -script ./map.abc",
                "opt_clean -purge",
                "design -save mapped",
                *self._drop_rams(),
                "tee -o report.txt stat -tech cmos",
                "tee -a report.txt ltp -noff",
                "design -load mapped",
                "splitnets",  # A simulator would pass a whole vector on for each bit that changes.
                "write_verilog -noattr netlist.v",
            )

        return cached(f"{self._key}-gates", make)

    def _read_flattened(self) -> str:
        top = self._design.top
        ties = [
            f"delete -port w:{name}; connect -nomap -nounset -set {name} {value}" for name, value in self._tied.items()
        ]

        def make(folder: Path) -> None:
            process.notice(f"synthesising {top}; later runs will use the cache")
            (folder / "design.v").write_text(self._design.text)
            self._yosys(
                folder,
                "read_verilog design.v",
                *(f"blackbox {name}" for name in self._design.ram_modules),
                *(["proc", f"cd {top}", *ties, "cd"] if ties else []),
                f"synth -flatten -noshare -noabc -top {top}",
                "delete t:$scopeinfo t:$print t:$check",
                "setattr -unset init",
                "opt_clean -purge",
                "write_rtlil gates.il",
            )

        return f"read_rtlil ../{cached(self._key, make).name}/gates.il"

    def _drop_rams(self) -> list[str]:
        return [f"delete t:{name}" for name in self._design.ram_modules]

    def _yosys(self, folder: Path, *commands: str) -> None:
        command = [self._tool.path, "-q", "-l", "yosys.log", "-p", "; ".join(commands)]
        process.run(command, cwd=folder, env=self._tool.environment(), silence=SILENCE_SECONDS)


def _figure(pattern: str, report: str) -> str:
    if found := re.findall(pattern, report, re.MULTILINE):
        return found[-1]
    raise ToolError(f"Yosys' report has no line that matches {pattern!r}")
