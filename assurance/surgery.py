"""Changes to a design before a proof. Each lets it do more than it really can, or only lets the monitor see more."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from assurance.faults import modules_of
from bwgmma.rtl.export.design import Design

HOLLOW = "  wire not_a_black_box;\n"  # Outputs that nothing drives take any value in any cycle.
DECLARATION = re.compile(r"^  (input|output) .*?(\w+);\n", re.MULTILINE)


def with_bodies(design: Design, body_of: Callable[[str, list[str]], str | None]) -> Design:
    """`body_of` is given each module's name without the top's, and its outputs. It returns new insides, or None."""
    modules = modules_of(design.text)
    for name, text in modules.items():
        ports = list(DECLARATION.finditer(text))
        body = body_of(name.removeprefix(f"{design.top}_"), [each[2] for each in ports if each[1] == "output"])
        if body is not None:
            modules[name] = "".join(
                [text[: text.index(");\n") + 3], *(each[0] for each in ports), body, "\nendmodule\n"]
            )
    return dataclasses.replace(design, text="".join(modules.values()))


def hollowed(design: Design, names: str) -> Design:
    """The modules whose names match give any outputs in any cycle."""
    return with_bodies(design, lambda name, _: HOLLOW if re.fullmatch(names, name) else None)


@dataclasses.dataclass(frozen=True)
class Probing:
    """New one-bit ports, each the top bit of the wire at a path in the flat design."""

    shown: Mapping[str, str]

    def ports(self, design: Design) -> Design:
        return dataclasses.replace(design, outputs=design.outputs | dict.fromkeys(self.shown, 1))

    def __call__(self, folder: Path) -> None:
        netlist = json.loads((folder / "design.json").read_text())
        [top] = (each for each in netlist["modules"].values() if each["attributes"].get("top"))
        nets = {name: net["bits"] for name, net in top["netnames"].items()}
        for port, path in self.shown.items():
            top["ports"][port] = {"direction": "output", "bits": nets[path][-1:]}
        (folder / "design.json").write_text(json.dumps(netlist))
