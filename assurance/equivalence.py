"""Whether a fault provably changes nothing: at the ports of its own module, or of one around it."""

import dataclasses
import re
from collections.abc import Iterator

from assurance.faults import Fault, modules_of, planted
from assurance.prover import Undecided, is_never_bad, monitor
from bwgmma.rtl.export.design import Design

SECONDS = 40
MOST_RAM_BITS = 10_000  # The prover sees each as a register.
PORT = re.compile(r"^  (input|output) (?:signed )?(?:\[(\d+):0\] )?(\w+);$", re.MULTILINE)
FAULTY = "faulty_"


def is_harmless(design: Design, fault: Fault) -> bool:
    """False means only that no proof was found."""
    for module in _outwards(design, fault.module):
        if module == design.top and design.ram_bits > MOST_RAM_BITS:
            return False
        try:
            if _agrees(design, fault, module):
                return True
        except Undecided:
            return False
    return False


def _outwards(design: Design, module: str) -> Iterator[str]:
    """The module, and then each one that holds all of its instances."""
    modules = modules_of(design.text)
    while True:
        yield module
        if module == design.top:
            return
        parents = [name for name, text in modules.items() if f"\n  {module} " in text]
        module = parents[0] if len(parents) == 1 else design.top


def _agrees(design: Design, fault: Fault, module: str) -> bool:
    ports = [(flow, name, int(top or 0) + 1) for flow, top, name in PORT.findall(modules_of(design.text)[module])]
    inputs = {name: bits for flow, name, bits in ports if flow == "input" and name not in ("clk", "rst")}
    outputs = {name: bits for flow, name, bits in ports if flow == "output"}
    sound = dataclasses.replace(design, top=module, inputs=inputs, outputs=outputs)
    connections = [f".{name}({FAULTY * (name in outputs)}{name})" for _, name, _ in ports]

    def differs(name: str) -> str:
        """At the top, a payload counts while it is offered."""
        is_payload = module == design.top and name.startswith("o_") and name != "o_valid"
        return f"({name} != {FAULTY}{name}{' && o_valid' * is_payload})"

    body = [
        *(f"wire [{bits - 1}:0] {FAULTY}{name};" for name, bits in outputs.items()),
        f"{FAULTY}{module} twin({', '.join(connections)});",
        "wire first; power_on start(clk, first);",
        f"assign bad = !first && ({' || '.join(map(differs, outputs))});",
    ]
    twin = re.sub(rf"\b(?={design.top})", FAULTY, planted(design.text, [fault]))
    claim = monitor(sound, "\n".join(body), inputs="input again", tied={"rst": "first || again"})
    return is_never_bad(design.text + twin + claim, SECONDS)
