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
DECLARATION = re.compile(r"^  (?:wire|reg|input) (?:signed )?(?:\[(\d+):0\] )?\\?(\S+?) ?;$", re.MULTILINE)
REDUCTION = re.compile(r"([|&^]) (.*)")
COMPARISON = re.compile(r"(.*) ([=!<>]=|[<>]) (.*)")
# A constant with its width, or a wire with the range of its bits.
TERM = re.compile(r"(\d+)'\w+|(?<!\$)\b([A-Za-z_]\w*) ?(?:\[(\d+)(?::(\d+))?\])?")
KINDS = {"stuck at 0": "& ~", "stuck at 1": "| ", "inverted": "^ "}
DROPPED = "dropped"


@dataclass(frozen=True)
class Fault:
    """In the operator that drives `wire`, in every instance of its module.

    One of `KINDS` breaks a bit of its result. With `DROPPED`, a reduction or a comparison ignores a bit of its input.
    """

    module: str
    wire: str
    width: int
    bit: int
    kind: str

    def __str__(self) -> str:
        if self.kind == DROPPED:
            return f"{self.module}.{self.wire} ignores bit {self.bit} of its input"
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


class Sites:
    """Where a design can have faults: the operators that something reads, and their bits that are not constant."""

    def __init__(self, design: Design, left_out: Collection[str] = ()) -> None:
        netlist = gates_of(design, flat=True, left_out=left_out)[design.top]
        cells = netlist["cells"].values()
        driven = {bit for cell in cells for port in "YQ" for bit in cell["connections"].get(port, ())}
        self._modules = modules_of(design.text)
        self._operators = {name: dict(OPERATION.findall(text)) for name, text in self._modules.items()}
        inside = {name: {each: kind for kind, each in INSTANCE.findall(text)} for name, text in self._modules.items()}
        self._varying: set[tuple[str, str, int]] = set()
        results = defaultdict(set)
        for path, net in netlist["netnames"].items():
            *instances, wire = path.split(".")
            module = design.top
            for instance in instances:
                module = inside.get(module, {}).get(instance, "")
            self._varying |= {(module, wire, n) for n, bit in enumerate(net["bits"]) if not isinstance(bit, str)}
            if wire in self._operators.get(module, ()):
                results[module, wire, len(net["bits"])] |= {n for n, bit in enumerate(net["bits"]) if bit in driven}
        self._results = sorted((key, bits) for key, bits in results.items() if bits)

    def broken_results(self, count: int, rng: random.Random) -> list[Fault]:
        """Every operator is as likely as any other, so one bit of control weighs as much as a word of data."""
        return [
            Fault(module, wire, width, rng.choice(sorted(bits)), rng.choice(list(KINDS)))
            for (module, wire, width), bits in rng.sample(self._results, min(count, len(self._results)))
        ]

    def dropped_inputs(self) -> list[Fault]:
        """One for each input bit of each reduction and comparison, so a wide sticky bit has many."""
        widths = {
            name: {wire: int(high or 0) + 1 for high, wire in DECLARATION.findall(text)}
            for name, text in self._modules.items()
        }
        faults = []
        for (module, wire, _), _ in self._results:
            sides = [_bits_of(each, widths[module]) for each in _compared(self._operators[module][wire])]
            places = list(zip(*sides, strict=False))
            for n, bits in enumerate(places):
                if any(bit and (module, *bit) in self._varying for bit in bits):
                    faults.append(Fault(module, wire, len(places), n, DROPPED))
        return faults


def _compared(operation: str) -> tuple[str, ...]:
    """The operand of a reduction, or the two of a comparison. Yosys writes one operator in each assignment."""
    if reduction := REDUCTION.fullmatch(operation):
        return (reduction[2],)
    comparison = COMPARISON.fullmatch(operation)
    return (comparison[1], comparison[3]) if comparison else ()


def _bits_of(operand: str, widths: dict[str, int]) -> list[tuple[str, int] | None]:
    """The wire and index of each bit, lowest first, and None for a constant."""
    bits: list[tuple[str, int] | None] = []
    for constant_width, wire, high, low in reversed(TERM.findall(operand)):
        if constant_width:
            bits += [None] * int(constant_width)
        else:
            indices = range(int(low or high), int(high) + 1) if high else range(widths[wire])
            bits += [(wire, n) for n in indices]
    return bits


def planted(text: str, faults: Sequence[Fault], *, switched: bool = False) -> str:
    """Verilog that has these faults. If they are `switched`, it has only the one that `+fault=N` names."""
    by_module: dict[str, dict[str, list[tuple[str, Fault]]]] = defaultdict(lambda: defaultdict(list))
    for n, fault in enumerate(faults):
        by_module[fault.module][fault.wire].append((f"planted_fault == {n}" if switched else "1'b1", fault))
    choice = (
        '  integer planted_fault;\n  initial if (!$value$plusargs("fault=%d", planted_fault)) planted_fault = -1;\n'
    )
    modules = modules_of(text)
    for name, wires in by_module.items():
        modules[name] = OPERATION.sub(functools.partial(_with_faults, wires), modules[name])
        if switched:
            modules[name] = modules[name].replace(");\n", f");\n{choice}", 1)
    return "".join(modules.values())


def _with_faults(wires: dict[str, list[tuple[str, Fault]]], assignment: re.Match[str]) -> str:
    """`wires` has each wire's faults, each with the condition that switches it on."""
    wire, operation = assignment.groups()
    faults = wires.get(wire, [])

    def mask(condition: str, fault: Fault) -> str:
        return f"({condition} ? {fault.width}'d1 << {fault.bit} : {fault.width}'d0)"

    if dropped := [mask(*each) for each in faults if each[1].kind == DROPPED]:
        operation = _ignoring(operation, f"({' | '.join(dropped)})")
    lines = []
    for n, (condition, fault) in enumerate(each for each in faults if each[1].kind != DROPPED):
        lines.append(f"  wire [{fault.width - 1}:0] sound{n}_{wire} = {operation};")
        operation = f"sound{n}_{wire} {KINDS[fault.kind]}{mask(condition, fault)}"
    return "\n".join([*lines, f"  assign {wire} = {operation};"])


def _ignoring(operation: str, mask: str) -> str:
    """The masked bits get the value that has no effect: 1 in an AND, and 0 elsewhere, on both sides of a comparison."""
    if reduction := REDUCTION.fullmatch(operation):
        operator, operand = reduction.groups()
        return f"{operator} ({operand} {'| ' if operator == '&' else '& ~'}{mask})"
    comparison = COMPARISON.fullmatch(operation)
    assert comparison
    left, right = (
        f"{side[:-1]} & ~{mask})" if side.startswith("$signed(") else f"({side} & ~{mask})"
        for side in comparison.group(1, 3)
    )
    return f"{left} {comparison[2]} {right}"
