"""The clock period of a mapped design, from OpenSTA."""

import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from bwgmma.tb.cost.liberty import Library
from bwgmma.tb.cost.netlist import Netlist
from bwgmma.tb.cost.technology import Fitting
from bwgmma.tb.cost.wire_loads import WireLoad
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import process
from bwgmma.tb.toolchain.cache import cached, digest
from bwgmma.tb.toolchain.synthesis import SILENCE_SECONDS

PERIOD_SECONDS = 100e-9  # Any will do, since the slack is subtracted.
SCRIPT = """\
read_liberty cells.lib
read_verilog gates.v
link_design gates
create_clock -name clk -period {period} [get_ports clk]
{wire_load}
{delays}
report_checks -path_delay max -digits 4
exit
"""


@dataclass(frozen=True)
class Timing:
    """`start` and `end` are the instances between which the longest path runs."""

    period_ns: float
    start: str
    end: str


def timing_of(
    netlist: Netlist, library: Library, fittings: Mapping[str, Fitting], wire_load: WireLoad | None
) -> Timing:
    """With an ideal clock, and wires as the model has them. Ports are not timed, and nor are RAMs without a macro."""
    if not shutil.which("sta"):
        raise ToolError("OpenSTA's `sta` is not on PATH")
    rams = {f"ram{n}": box for n, box in enumerate(netlist.boxes) if box.module in fittings}
    delays = []
    for name, box in rams.items():
        macro = fittings[box.module].macro
        delays.append(f"set_input_delay {macro.access_seconds / library.seconds} -clock clk [get_ports {name}_out*]")
        delays.append(f"set_output_delay {macro.setup_seconds / library.seconds} -clock clk [get_ports {name}_in*]")
    wires = f"set_wire_load_model -name {_tcl_word(wire_load.name)}" if wire_load else ""
    script = SCRIPT.format(period=PERIOD_SECONDS / library.seconds, wire_load=wires, delays="\n".join(delays))
    verilog, cells = "\n".join(_verilog(netlist, library, list(rams))), library.path.read_bytes()

    def make(folder: Path) -> None:
        process.notice("timing it with OpenSTA")
        files = {"cells.lib": cells, "gates.v": verilog.encode(), "timing.tcl": script.encode()}
        for name, content in files.items():
            (folder / name).write_bytes(content)
        command = ["sta", "-no_splash", "-no_init", "-exit", "timing.tcl"]
        (folder / "report.txt").write_text(process.run(command, cwd=folder, silence=SILENCE_SECONDS))
        for name in files:
            (folder / name).unlink()

    report = (cached(f"timing/{digest(verilog, cells, script)}", make) / "report.txt").read_text()
    slack, ends = (
        re.search(r"(-?[\d.]+) +slack", report),
        re.findall(r"^(?:Start|End)point: ([a-z]+\d+)", report, re.MULTILINE),
    )
    if not slack or len(ends) != 2:
        raise ToolError(f"OpenSTA found no path: {process.likely_cause(report.splitlines())}")
    start, end = (rams[name].path if name in rams else netlist.owner(int(name[1:])) or "top" for name in ends)
    return Timing(round((PERIOD_SECONDS - float(slack[1]) * library.seconds) * 1e9, 3), start, end)


def _tcl_word(text: str) -> str:
    return re.sub(r"\W", lambda special: f"\\u{ord(special[0]):04x}", text)


def _verilog(netlist: Netlist, library: Library, rams: list[str]) -> Iterator[str]:
    """Scalar wires and nothing else, which every version reads. A cell is named after the net that it drives."""
    names = {0: "1'b0", 1: "1'b1", netlist.inputs["clk"]: "clk"}
    names |= {box.nets["gated"]: "clk" for box in netlist.boxes if "gated" in box.nets}
    inputs, outputs = ["clk"], []
    for ram in rams:
        for n, (pin, net) in enumerate(netlist.boxes[int(ram.removeprefix("ram"))].nets.items()):
            if pin.startswith("read_data"):
                inputs.append(names.setdefault(net, f"{ram}_out{n}"))
    for ram in rams:
        for n, (pin, net) in enumerate(netlist.boxes[int(ram.removeprefix("ram"))].nets.items()):
            if pin != "rst" and net not in names:
                outputs.append(names.setdefault(net, f"{ram}_in{n}"))
    yield f"module gates({', '.join(inputs + outputs)});"
    yield from (*(f"input {name};" for name in inputs), *(f"output {name};" for name in outputs))
    for kind, cells in netlist.cells.items():
        pins = library.cells[kind].each("pin")
        driven = cells.at(next(x.name for x in pins if x.get("direction") == "output" and x.name in cells.pins))
        for net, nets in zip(driven.tolist(), cells.nets.tolist(), strict=True):
            connections = (
                f".{pin}({names.get(each) or f'n{each}'})" for pin, each in zip(cells.pins, nets, strict=True)
            )
            yield f"{kind} c{net} ({', '.join(connections)});"
    yield "endmodule\n"
