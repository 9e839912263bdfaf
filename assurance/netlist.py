"""A design as simple gates, with its wires' names kept: to tell which bits are constant or unread."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from bwgmma.rtl.export.design import Design
from bwgmma.tb.toolchain import process, tools
from bwgmma.tb.toolchain.cache import cached, digest


def gates_of(design: Design, *, flat: bool, left_out: Collection[str] = ()) -> dict[str, Any]:
    """Each module in Yosys' JSON. RAMs and the modules `left_out` stay closed."""
    yosys = tools.find(tools.YOSYS)
    commands = ["read_verilog design.v", *(f"blackbox {name}" for name in (*design.ram_modules, *left_out))]
    commands += [f"hierarchy -top {design.top}", "proc -noopt", *["flatten"] * flat, "techmap", "opt -fast"]

    def make(folder: Path) -> None:
        (folder / "design.v").write_text(design.text)
        script = "; ".join([*commands, "write_json gates.json"])
        process.run([yosys.path, "-q", "-p", script], cwd=folder, env=yosys.environment())

    folder = cached(f"gates/{design.top}-{digest(yosys, commands, design.text)}", make)
    return json.loads((folder / "gates.json").read_text())["modules"]


def constant_bits(design: Design) -> set[tuple[str, str]]:
    """(module, bit) for each bit that no input of its module can change. A bit is `wire[n]`, or a lone `wire`."""
    return {
        (module, f"{wire}[{n}]" if len(net["bits"]) > 1 else wire)
        for module, netlist in gates_of(design, flat=False).items()
        for wire, net in netlist["netnames"].items()
        for n, bit in enumerate(net["bits"])
        if isinstance(bit, str)
    }
