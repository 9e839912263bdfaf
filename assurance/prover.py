"""A claim as a circuit whose output `bad` must never be high, and ABC to decide it."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bwgmma.rtl.design import Design
from bwgmma.tb import process, tools
from bwgmma.tb.errors import ToolError

SPECS = Path(__file__).with_name("specs")
SECONDS = 900
REGISTERS_AS_WIRES = """
(* techmap_celltype = "$dff" *) module wire_for_register #(parameter WIDTH = 1, CLK_POLARITY = 1)
  (input CLK, input [WIDTH-1:0] D, output [WIDTH-1:0] Q);
  assign Q = D;
endmodule
"""


@dataclass(frozen=True)
class Claim:
    """`monitor` is the module `claim`. `fault` is a pattern and its replacement, which must make the claim fail.

    With `pipeline`, registers are read as wires. `prepare` may rework the design's netlist in the folder.
    """

    design: Callable[[], Design]
    monitor: Callable[[Design], str]
    fault: tuple[str, str]
    pipeline: bool = False
    prepare: Callable[[Path], None] | None = None
    quick: bool = True

    def holds(self, *, with_fault: bool = False) -> bool:
        design, yosys = self.design(), tools.find(tools.YOSYS)
        text, planted = re.subn(*self.fault, design.text, count=1) if with_fault else (design.text, 1)
        assert planted, f"the design has no place for the fault {self.fault[0]}"
        with tempfile.TemporaryDirectory(prefix="bwgmma-") as name:
            folder = Path(name)
            specs = "".join(path.read_text() for path in sorted(SPECS.glob("*.v")))
            for file, content in (
                ("design.v", text),
                ("claim.v", specs + self.monitor(design)),
                ("wires.v", REGISTERS_AS_WIRES),
            ):
                (folder / file).write_text(content)

            def run(*commands: str) -> None:
                process.run([yosys.path, "-q", "-p", "; ".join(commands)], cwd=folder, env=yosys.environment())

            flat = ["read_verilog design.v", f"hierarchy -top {design.top}", "proc -noopt", "flatten", "memory -nordff"]
            run(*flat, *["techmap -map wires.v"] * self.pipeline, "opt_clean", "write_json design.json")
            if self.prepare:
                self.prepare(folder)
            # Registers without an initial value, which are all of the design's, start at any value.
            gates = [
                "proc",
                "flatten",
                "opt_clean",
                "techmap",
                "opt -fast -nodffe -nosdff",
                "dffunmap",
                "setundef -undriven -anyseq",
                "aigmap",
            ]
            run(
                "read_json design.json",
                "read_verilog -defer claim.v",
                "hierarchy -top claim",
                *gates,
                "write_aiger -zinit claim.aig",
            )
            engine = "dc2; iprove" if self.pipeline else "scleanup; dprove"
            command = [yosys.path.with_name("yosys-abc"), "-c", f"read claim.aig; strash; {engine}"]
            log = process.run(command, cwd=folder, env=yosys.environment(), silence=SECONDS + 60)
        if re.search(r"^UNSATISFIABLE|Property proved|Networks are equivalent", log, re.MULTILINE):
            return True
        if re.search(r"^SATISFIABLE|was asserted|Networks are (NOT EQUIVALENT|not equivalent)", log, re.MULTILINE):
            return False
        raise ToolError(f"ABC did not decide: {' '.join(log.split()[-40:])}")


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
