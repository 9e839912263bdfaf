"""A user's design behind our port names, so that our testbench can drive it."""

from dataclasses import dataclass

from bwgmma.rtl.export.design import Design
from bwgmma.tb.toolchain.cache import temporary_folder
from bwgmma.tb.verify.elaboration import Elaboration, Port
from bwgmma.tb.verify.port_map import PortMap
from bwgmma.tb.verify.sources import Sources

# Our wire for each key of a port map.
INPUTS = {"clock": "clk", "reset": "rst", "reset_n": "~rst", "in_valid": "i_valid", "out_ready": "o_ready"}
INPUTS |= {"a": "i_a", "b": "i_b", "c": "i_c", "x": "i_x", "random": "i_random", "last": "i_last", "b_valid": "b_valid"}
OUTPUTS = {"in_ready": "i_ready", "out_valid": "o_valid", "b_ready": "b_ready", "d": "o_d", "y": "o_y"}


@dataclass(frozen=True)
class Wrapped:
    design: Design
    their_names: dict[str, str]  # Of our ports, and of the wrapper itself.


def wrap(
    sources: Sources, port_map: PortMap, parameters: dict[str, str], simulator: str, widths: dict[str, int]
) -> Wrapped:
    """`widths` has the bits of the data ports, by their keys in the map. The port `random` may have any."""
    top = f"{port_map.top}_under_test"
    wires = INPUTS | OUTPUTS | ({"b": "b_data"} if port_map.holds_b else {})
    with temporary_folder() as folder:
        elaboration = Elaboration(sources, simulator, folder)
        theirs = elaboration.ports(port_map.top, parameters)
        _check_fit(port_map, theirs, widths)
        inputs, outputs = {"i_valid": 1}, {"i_ready": 1, "o_valid": 1}
        for key, name in port_map.ports.items():
            if key not in ("clock", "reset", "reset_n"):
                (inputs if key in INPUTS else outputs)[wires[key]] = theirs[name].bits
        connections = {name: wires[key] for key, name in port_map.ports.items()} | port_map.constants
        text = elaboration.text(_wrapper(top, port_map, parameters, inputs, outputs, connections))
    names = {wires[key]: name for key, name in port_map.ports.items()} | {top: port_map.top}
    return Wrapped(Design(top, text, inputs, outputs, [], 0, foreign=True), names)


def _check_fit(port_map: PortMap, theirs: dict[str, Port], widths: dict[str, int]) -> None:
    """A simulator would only warn of these, and the results would look like wrong arithmetic."""
    wanted = {name: key for key, name in port_map.ports.items()} | dict.fromkeys(port_map.constants, "a constant")
    for name, key in wanted.items():
        if (port := theirs.get(name)) is None:
            raise _misfit(f"{port_map.top} has no port {name} that is a plain vector; it has {', '.join(theirs)}")
        if port.is_input == (key in OUTPUTS):
            raise _misfit(f"{name} is an {'input' if port.is_input else 'output'}, and so cannot be {key}")
        if key not in ("random", "a constant") and port.bits != widths.get(key, 1):
            raise _misfit(f"{name} has {port.bits} bits, but {key} needs {widths.get(key, 1)}")
    if floating := [name for name, port in theirs.items() if port.is_input and name not in wanted]:
        raise _misfit(f"nothing drives the input {floating[0]}; name it in [ports] or [constants]")


def _misfit(cause: str) -> ValueError:
    return ValueError(f"the port map does not fit the design: {cause}")


def _wrapper(
    top: str,
    port_map: PortMap,
    parameters: dict[str, str],
    inputs: dict[str, int],
    outputs: dict[str, int],
    connections: dict[str, str | int],
) -> str:
    def by_name(values: dict[str, str] | dict[str, str | int]) -> str:
        return ", ".join(f".{name}({value})" for name, value in values.items())

    ports = ["input wire clk", "input wire rst"]
    ports += [f"input wire [{bits - 1}:0] {name}" for name, bits in inputs.items()]
    ports += [f"output wire [{bits - 1}:0] {name}" for name, bits in outputs.items()]
    overrides = f" #({by_name(parameters)})" if parameters else ""
    lines = [f"module {top}({', '.join(ports)});", f"  {port_map.top}{overrides} dut({by_name(connections)});"]
    if "in_ready" not in port_map.ports:
        lines.append("  assign i_ready = 1'b1;")
    if port_map.latency:
        lines.append(f"  reg [{port_map.latency - 1}:0] in_flight;")
        lines.append("  always @(posedge clk) in_flight <= rst ? 0 : {in_flight, i_valid & i_ready};")
        lines.append(f"  assign o_valid = in_flight[{port_map.latency - 1}];")
    elif port_map.latency == 0:
        lines.append(f"  assign o_valid = i_valid{'' if 'out_ready' in port_map.ports else ' & i_ready'};")
    return "\n".join([*lines, "endmodule\n"])
