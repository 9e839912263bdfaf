"""Single faults in a unit's Verilog: where they can go, and how they are planted."""

import dataclasses
import functools
import random
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from assurance.netlist import gates_of
from bwgmma.rtl.export.design import Design

MODULE = re.compile(r"^module (\w+)\(.*?^endmodule\n", re.MULTILINE | re.DOTALL)
OPERATION = re.compile(r"^  assign (\w+) = (.*[-+*&|^~!?<>=].*);$", re.MULTILINE)
INSTANCE = re.compile(r"^  (\w+) \\?(\S+) +\($", re.MULTILINE)
PORT = re.compile(r"^  (input|output) (?:signed )?(?:\[(\d+):0\] )?(\w+);$", re.MULTILINE)
KINDS = {"stuck at 0": "& ~", "stuck at 1": "| ", "inverted": "^ "}


@dataclass(frozen=True)
class Fault:
    """In one bit of an operator's result, in every instance of its module."""

    module: str
    wire: str
    width: int
    bit: int
    kind: str

    def __str__(self) -> str:
        return f"{self.module}.{self.wire}[{self.bit}] {self.kind}"


def modules_of(text: str) -> dict[str, str]:
    return dict(_modules(text))


@functools.lru_cache(maxsize=4)
def _modules(text: str) -> list[tuple[str, str]]:
    return [(found[1], found[0]) for found in MODULE.finditer(text)]


def part(design: Design, top: str) -> Design:
    """One module of a design, with those inside it."""
    modules, names = modules_of(design.text), [top]
    for name in names:
        names += sorted({kind for kind, _ in INSTANCE.findall(modules[name])} - set(names))
    ports = [(flow, name, int(high or 0) + 1) for flow, high, name in PORT.findall(modules[top])]
    return dataclasses.replace(
        design,
        top=top,
        text="".join(modules[name] for name in names),
        inputs={name: bits for flow, name, bits in ports if flow == "input" and name not in ("clk", "rst")},
        outputs={name: bits for flow, name, bits in ports if flow == "output"},
        ram_modules=[name for name in design.ram_modules if name in names],
    )


def preset(design: Design, register: str, start: str) -> Design:
    """A reset gives this 32-bit counter the Verilog expression `start` in place of 0."""
    cleared = f"if (rst) {register} <= 32'd0;"
    assert design.text.count(cleared) == 1
    return dataclasses.replace(design, text=design.text.replace(cleared, f"if (rst) {register} <= {start};"))


def random_faults(design: Design, count: int, rng: random.Random, left_out: Collection[str] = ()) -> list[Fault]:
    """Every operator is as likely as any other, so one bit of control weighs as much as a word of data."""
    wires = sorted(_live_wires(design, left_out).items())
    return [
        Fault(module, wire, width, rng.choice(sorted(bits)), rng.choice(list(KINDS)))
        for (module, wire, width), bits in rng.sample(wires, count)
    ]


def _live_wires(design: Design, left_out: Collection[str]) -> dict[tuple[str, str, int], set[int]]:
    """The bits that are neither constant nor unread, by module, wire and width."""
    netlist = gates_of(design, flat=True, left_out=left_out)[design.top]
    driven = {bit for cell in netlist["cells"].values() for bit in cell["connections"].get("Y", ())}
    driven |= {bit for cell in netlist["cells"].values() for bit in cell["connections"].get("Q", ())}
    modules = modules_of(design.text)
    operators = {name: dict(OPERATION.findall(text)) for name, text in modules.items()}
    inside = {name: {instance: kind for kind, instance in INSTANCE.findall(text)} for name, text in modules.items()}
    live = defaultdict(set)
    for path, net in netlist["netnames"].items():
        *instances, wire = path.split(".")
        module = design.top
        for instance in instances:
            module = inside.get(module, {}).get(instance, "")
        if wire in operators.get(module, ()):
            live[module, wire, len(net["bits"])] |= {n for n, bit in enumerate(net["bits"]) if bit in driven}
    return {key: bits for key, bits in live.items() if bits}


def planted(text: str, faults: Sequence[Fault]) -> str:
    """With `+fault=N`, this Verilog has that one of the faults. With one fault, it always has."""
    modules = modules_of(text)
    for n, fault in enumerate(faults):
        chosen = f"planted_fault == {n}" if len(faults) > 1 else "1'b1"
        mask = f"({chosen} ? {fault.width}'d1 << {fault.bit} : {fault.width}'d0)"
        faulty = f"sound{n} {KINDS[fault.kind]}{mask}"
        modules[fault.module] = re.sub(
            rf"^  assign {fault.wire} = (.*);$",
            rf"  wire [{fault.width - 1}:0] sound{n} = \1;\n  assign {fault.wire} = {faulty};",
            modules[fault.module],
            flags=re.MULTILINE,
        )
    choice = (
        '  integer planted_fault;\n  initial if (!$value$plusargs("fault=%d", planted_fault)) planted_fault = -1;\n'
    )
    for name in {fault.module for fault in faults if len(faults) > 1}:
        modules[name] = modules[name].replace(");\n", f");\n{choice}", 1)
    return "".join(modules.values())
