"""A user's design behind our port names. docs/reference/testing.md has the format of the map."""

import re
import tempfile
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

from bwgmma.rtl.export.design import Design
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import process, tools

TOP = "bwgmma_verified"
DATA_PORTS = {"dot": ("a", "b", "c", "d"), "convert": ("x", "y")}
HANDSHAKE = {"in_valid": "i_valid", "in_ready": "i_ready", "out_valid": "o_valid", "out_ready": "o_ready"}
CONTROL = {"clock": "clk", "reset": "rst", "reset_n": "~rst"}


@dataclass(frozen=True)
class PortMap:
    unit: str = ""
    top: str = ""
    latency: int | None = None
    products: int = 32
    ports: dict[str, str] = field(default_factory=dict)
    constants: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.unit not in DATA_PORTS:
            raise ValueError(f"unit must be {' or '.join(DATA_PORTS)}, not {self.unit!r}")
        if not isinstance(self.ports, dict) or not isinstance(self.constants, dict):
            raise ValueError("ports and constants must be tables")
        known = {*DATA_PORTS[self.unit], *HANDSHAKE, *CONTROL, *["random"] * (self.unit == "convert")}
        if unknown := self.ports.keys() - known:
            raise ValueError(f"[ports] has no key {min(unknown)!r}, only {', '.join(sorted(known))}")
        if missing := set(DATA_PORTS[self.unit]) - self.ports.keys():
            raise ValueError(f"[ports] lacks {', '.join(sorted(missing))}")
        for name in (self.top, *self.ports.values(), *self.constants):
            if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w$]*", name):
                raise ValueError(f"{name!r} is not a Verilog name (of the top module or of a port)")
        if (self.latency is None) != ("out_valid" in self.ports):
            raise ValueError("give either a latency or the port out_valid")
        for name, value, low in (("latency", self.latency or 0, 0), ("products", self.products, 1)):
            if type(value) is not int or not low <= value <= 1024:
                raise ValueError(f"{name} must be an integer from {low} to 1,024, not {value!r}")


def read_port_map(path: Path) -> PortMap:
    try:
        given = tomllib.loads(path.read_text("utf-8-sig"))
        if unknown := given.keys() - {each.name for each in fields(PortMap)}:
            raise ValueError(f"there is no key {min(unknown)!r}")
        return PortMap(**given)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"cannot use the port map {path}: {error}") from None


def wrapped(sources: Sequence[Path], port_map: PortMap, inputs: dict[str, int], output: dict[str, int]) -> Design:
    """`inputs` and `output` give the width of each data port under its name in the map."""
    ours = {f"i_{name}": bits for name, bits in inputs.items()} | {"i_valid": 1, "o_ready": 1}
    results = {f"o_{name}": bits for name, bits in output.items()} | {"o_valid": 1, "i_ready": 1}
    if "out_ready" not in port_map.ports:
        del ours["o_ready"]
    wires = CONTROL | HANDSHAKE | {name: f"i_{name}" for name in inputs} | {name: f"o_{name}" for name in output}
    connections = {theirs: wires[key] for key, theirs in port_map.ports.items()} | port_map.constants
    declared = [
        f"{way} [{bits - 1}:0] {name}"
        for way, ports in (("input", ours), ("output", results))
        for name, bits in ports.items()
    ]
    lines = [f"module {TOP}(input clk, input rst, {', '.join(declared)});"]
    lines.append(f"  {port_map.top} dut({', '.join(f'.{port}({wire})' for port, wire in connections.items())});")
    if "in_ready" not in port_map.ports:
        lines.append("  assign i_ready = 1'b1;")
    if port_map.latency:
        lines.append(f"  reg [{port_map.latency - 1}:0] valid;")
        lines.append("  always @(posedge clk) valid <= rst ? 0 : {valid, i_valid};")
        lines.append(f"  assign o_valid = valid[{port_map.latency - 1}];")
    elif port_map.latency == 0:
        lines.append("  assign o_valid = i_valid;")
    wrapper = "\n".join([*lines, "endmodule\n"])
    return Design(TOP, _preprocessed(sources, wrapper), ours, results, [], 0)


def _preprocessed(sources: Sequence[Path], wrapper: str) -> str:
    """One text, with includes resolved. A port of the wrong width is only a warning to a simulator, so look here."""
    for source in sources:
        if not source.is_file():
            raise ValueError(f"the Verilog file {source} does not exist")
    icarus = tools.find(tools.ICARUS)
    with tempfile.TemporaryDirectory(prefix="bwgmma-") as name:
        folder = Path(name)
        (folder / "port_map.v").write_text(wrapper)
        files = [
            *(f"-I{source.parent.absolute()}" for source in sources),
            *(source.absolute() for source in sources),
            "port_map.v",
        ]
        try:
            log = process.run(
                [icarus.path, "-g2012", "-Wportbind", "-s", TOP, "-o", "checked", *files],
                cwd=folder,
                env=icarus.environment(),
            )
        except ToolError as error:
            raise ValueError(f"the design and its port map do not compile: {error}") from None
        if found := re.search(r"^port_map\.v:\d+: warning: (.*(expects|dangling).*)$", log, re.MULTILINE):
            raise ValueError(f"the port map does not fit the design: {found[1]}")
        process.run([icarus.path, "-g2012", "-E", "-o", "whole.v", *files], cwd=folder, env=icarus.environment())
        return (folder / "whole.v").read_text(errors="replace")
