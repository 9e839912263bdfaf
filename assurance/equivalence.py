"""Whether a fault provably changes nothing: at the ports of its own module, or of one around it."""

import dataclasses
import re
from collections.abc import Collection, Iterator

from assurance.faults import Fault, modules_of, part, planted
from assurance.prover import Undecided, is_never_bad, monitor, without
from bwgmma.rtl.export.design import Design

SECONDS = 40
MOST_RAM_BITS = 10_000  # The prover sees each as a register.
FAULTY = "faulty_"


def is_plainly_harmless(design: Design, fault: Fault) -> bool:
    """Whatever the modules inside its own do. That takes a second or two. False means only that no proof was found."""
    try:
        return _agrees(design, fault, fault.module, closed=modules_of(design.text).keys() - {fault.module})
    except Undecided:
        return False


def is_harmless(design: Design, fault: Fault, closed: Collection[str] = ()) -> bool:
    """The prover does not look into the modules `closed`: they must be given the same inputs as without the fault."""
    for module in _outwards(design, fault.module):
        if module == design.top and design.ram_bits > MOST_RAM_BITS:
            return False
        try:
            if _agrees(design, fault, module, closed):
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


def _agrees(design: Design, fault: Fault, module: str, closed: Collection[str]) -> bool:
    whole = part(design, module)
    sound = without(whole, closed)
    faulty = without(dataclasses.replace(whole, text=planted(whole.text, [fault])), closed)
    ports = ["clk", "rst", *sound.inputs, *sound.outputs]
    connections = [f".{name}({FAULTY * (name in sound.outputs)}{name})" for name in ports]

    def differs(name: str) -> str:
        """At the top, a payload counts while it is offered."""
        is_payload = module == design.top and name.startswith("o_") and name != "o_valid"
        return f"({name} != {FAULTY}{name}{' && o_valid' * is_payload})"

    body = [
        *(f"wire [{bits - 1}:0] {FAULTY}{name};" for name, bits in sound.outputs.items()),
        f"{FAULTY}{module} twin({', '.join(connections)});",
        "wire first_reset; power_on power_up(clk, first_reset);",
        f"assign bad = !first_reset && ({' || '.join(map(differs, sound.outputs))});",
    ]
    twin = re.sub(rf"\b(?={design.top})", FAULTY, faulty.text)
    claim = monitor(sound, "\n".join(body), inputs="input later_reset", tied={"rst": "first_reset || later_reset"})
    return is_never_bad(sound.text + twin + claim, SECONDS)
