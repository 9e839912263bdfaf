"""A claim as a circuit whose output `bad` must never be high, and ABC to decide it."""

import contextlib
import dataclasses
import functools
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from assurance.faults import modules_of, part
from bwgmma.rtl.export.design import Design
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.verilog import export
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import process, tools

SPECS = Path(__file__).with_name("specs")
SECONDS = 900
REGISTERS_AS_WIRES = """
(* techmap_celltype = "$dff" *) module wire_for_register #(parameter WIDTH = 1, CLK_POLARITY = 1)
  (input CLK, input [WIDTH-1:0] D, output [WIDTH-1:0] Q);
  assign Q = D;
endmodule
"""
FLATTEN = ("proc -noopt", "flatten", "memory -nordff")
# Registers without an initial value, which are all of a design's, start at any value.
TO_GATES = (
    *("proc", "flatten", "opt_clean", "techmap", "opt -fast -nodffe -nosdff", "dffunmap"),
    *("setundef -undriven -anyseq", "aigmap", "write_aiger -zinit claim.aig"),
)


class Undecided(ToolError):
    pass


@dataclass(frozen=True)
class Claim:
    """`monitor` is the module `claim`. `fault` is a pattern and its replacement, which must make the claim fail.

    With `pipeline`, registers are read as wires. `prepare` may rework the design's netlist in the folder.
    With `cycles` the proof is bounded: it covers so many from the reset on. `bdd_nodes` limits the search
    of all reachable states, which suits a small design that takes many cycles to fill.
    """

    design: Callable[[], Design]
    monitor: Callable[[Design], str]
    fault: tuple[str, str]
    pipeline: bool = False
    prepare: Callable[[Path], None] | None = None
    quick: bool = True
    cycles: int | None = None
    bdd_nodes: int = 50_000

    def holds(self, *, with_fault: bool = False) -> bool:
        design = self.design()
        text, planted = re.subn(*self.fault, design.text, count=1) if with_fault else (design.text, 1)
        assert planted, f"the design has no place for the fault {self.fault[0]}"
        with _workshop() as folder:
            (folder / "design.v").write_text(text)
            (folder / "claim.v").write_text(_specs() + self.monitor(design))
            (folder / "wires.v").write_text(REGISTERS_AS_WIRES)
            flat = ["read_verilog design.v", f"hierarchy -top {design.top}", *FLATTEN]
            _yosys(folder, *flat, *["techmap -map wires.v"] * self.pipeline, "opt_clean", "write_json design.json")
            if self.prepare:
                self.prepare(folder)
            _yosys(folder, "read_json design.json", "read_verilog -defer claim.v", "hierarchy -top claim", *TO_GATES)
            if self.cycles:
                return _decide(folder, f"scleanup; dc2; bmc3 -F {self.cycles}", SECONDS)
            return _decide(folder, "dc2; iprove" if self.pipeline else f"scleanup; dprove -B {self.bdd_nodes}", SECONDS)


def is_never_bad(text: str, seconds: float) -> bool:
    """For Verilog with a module `claim`, in which all state starts at zero."""
    with _workshop() as folder:
        (folder / "claim.v").write_text(_specs() + text)
        read = ("read_verilog -defer claim.v", "hierarchy -top claim")
        _yosys(folder, *read, *FLATTEN, "setundef -zero -init", *TO_GATES)
        return _decide(folder, "scleanup; dprove", seconds)


def without(design: Design, closed: Collection[str]) -> Design:
    """Each instance of these modules is taken out, and its ports become the design's."""
    if not (kinds := sorted(modules_of(design.text).keys() & set(closed))):
        return design
    with _workshop() as folder:
        (folder / "design.v").write_text(design.text)
        read = ("read_verilog design.v", f"blackbox {' '.join(kinds)}", f"hierarchy -top {design.top}", "proc -noopt")
        cut = ("flatten -separator __", f"expose -evert -sep __ {' '.join(f't:{kind}' for kind in kinds)}")
        _yosys(folder, *read, *cut, "write_verilog -noattr open.v")
        return part(dataclasses.replace(design, text=(folder / "open.v").read_text()), design.top)


@contextlib.contextmanager
def _workshop() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bwgmma-") as name:
        yield Path(name)


def _specs() -> str:
    return "".join(path.read_text() for path in sorted(SPECS.glob("*.v")))


def _yosys(folder: Path, *commands: str) -> None:
    yosys = tools.find(tools.YOSYS)
    process.run([yosys.path, "-q", "-p", "; ".join(commands)], cwd=folder, env=yosys.environment())


def _decide(folder: Path, engine: str, seconds: float) -> bool:
    yosys = tools.find(tools.YOSYS)
    command = [yosys.path.with_name("yosys-abc"), "-c", f"read claim.aig; strash; {engine}"]
    try:
        log = process.run(command, cwd=folder, env=yosys.environment(), silence=seconds)
    except ToolError as error:
        raise Undecided(str(error)) from None
    if re.search(r"^UNSATISFIABLE|Property proved|Networks are equivalent|No output asserted", log, re.MULTILINE):
        return True
    if re.search(r"^SATISFIABLE|was asserted|Networks are (NOT EQUIVALENT|not equivalent)", log, re.MULTILINE):
        return False
    raise Undecided(f"ABC did not decide: {' '.join(log.split()[-40:])}")


def monitor(design: Design, body: str, *, inputs: str = "", tied: dict[str, str] | None = None) -> str:
    """The module `claim`, in which each of the design's ports is a wire of its name. Inputs are free unless tied."""
    tied = tied or {}
    ports = {"clk": 1, "rst": 1, **design.inputs}
    free = [f"input [{bits - 1}:0] {name}" for name, bits in ports.items() if name not in tied]
    wires = [f"wire [{ports[name] - 1}:0] {name}{f' = {value}' * bool(value)};" for name, value in tied.items()]
    wires += [f"wire [{bits - 1}:0] {name};" for name, bits in design.outputs.items()]
    connections = ", ".join(f".{name}({name})" for name in (*ports, *design.outputs))
    head = f"module claim({', '.join([*free, *filter(None, [inputs]), 'output bad'])});"
    return "\n".join([head, *wires, f"{design.top} unit({connections});", body, "endmodule\n"])


def exported(make: Callable[[], Block]) -> Callable[[], Design]:
    return functools.cache(lambda: export(make(), "block"))


def checked(design: Design, checks: list[str], inputs: str = "", **tied: str) -> str:
    """Each check is an instance of a specification, with `{}` for its output."""
    lines = [
        check.format(f"broken_checks[{n}]").replace("(clk", f"check{n}(clk", 1).replace("(rst", f"check{n}(rst", 1)
        for n, check in enumerate(checks)
    ]
    body = (
        f"wire [{len(checks) - 1}:0] broken_checks;\npower_on reset(clk, rst);\n"
        + "\n".join(lines)
        + "\nassign bad = |broken_checks;"
    )
    return monitor(design, body, inputs=inputs, tied={"rst": "", **tied})
