"""The generated tables of the pages in docs/reference/. `make docs` rewrites them in place."""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from bwgmma.files.atomic import write_folder
from bwgmma.model.formats import FORMATS
from bwgmma.model.tile import jobs
from bwgmma.model.tile.effects import Access
from bwgmma.model.tile.isa import FAULTS, INSTRUCTIONS, SETTINGS, WORD
from bwgmma.model.tile.registers import REGISTERS, SETTINGS_BASE
from bwgmma.model.tile.vector_modes import OPERANDS
from bwgmma.networks.onnx.table import OPERATORS


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "".join("| " + " | ".join(map(str, row)) + " |\n" for row in (head, ["---"] * len(head), *rows))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _condition(access: Access) -> str:
    return f", if `{access.when}`" if isinstance(access.when, str) and access.when else ""


def tables() -> dict[str, str]:
    instructions = [
        (
            f"`{name}`",
            f"`0x{each.opcode:02X}`",
            each.funct3,
            f"`0x{each.funct7:02X}`"
            + "".join(f", `{flag}` from bit {bits.start - 25}" for flag, bits in each.flag_fields().items()),
            "; ".join(filter(None, (each.rd, each.writes and f"**gets** {each.writes}"))),
            each.rs1,
            each.rs2,
            each.summary,
        )
        for name, each in INSTRUCTIONS.items()
        if name.removeprefix("set_") not in SETTINGS
    ]
    settings = [
        (
            f"`{name}`",
            f"`0x{INSTRUCTIONS[f'set_{name}'].funct7:02X}`",
            "any" if each.high == WORD else f"{each.low} to {int(each.high):,}",
            "by build" if each.reset is None else f"`{each.reset:#x}`" if each.reset > 0xFFFF else int(each.reset),
            each.meaning,
        )
        for name, each in SETTINGS.items()
    ]

    def spans(accesses: Iterable[Access | None]) -> list[str]:
        return [f"{each.name}: {each.size.text}{_condition(each)}" for each in accesses if each]

    effects = [
        (
            f"`{name}`",
            each.engine,
            "; ".join(spans(each.sources) + ["global memory"] * bool(each.transfer and not each.transfer.writes)),
            "; ".join(spans([each.destination]) + ["global memory"] * bool(each.transfer and each.transfer.writes)),
            "; ".join(f"`{check.fault.name}` if {check.text}" for check in each.checks),
        )
        for name, each in INSTRUCTIONS.items()
        if each.engine
    ]
    registers = [
        (f"`0x{each.offset:03X}`", f"`{name}`", each.access, each.meaning)
        for name, each in sorted(REGISTERS.items(), key=lambda item: item[1].offset)
        if each.offset < SETTINGS_BASE
    ]
    alike: dict[tuple[str, str], list[str]] = {}
    for name, operator in OPERATORS.items():
        alike.setdefault((operator.attributes, operator.summary), []).append(name)
    operators = [(_listed(names), _listed(attributes.split()), text) for (attributes, text), names in alike.items()]
    return {
        "operators": _table(("Operator", "Attributes", "Notes"), operators),
        "effects": _table(("Instruction", "Engine", "Reads", "Writes", "Faults of its own"), effects),
        "instructions": _table(
            ("Instruction", "Opcode", "funct3", "funct7", "rd", "rs1", "rs2", "Effect"), instructions
        ),
        "settings": _table(("Setting", "funct7", "Range", "Reset", "Meaning"), settings),
        "faults": _table(
            ("Cause", "Name", "Meaning"), ((int(fault), f"`{fault.name}`", text) for fault, text in FAULTS.items())
        ),
        "formats": _table(
            ("Code", "Format", "Bits in memory"),
            ((fmt.port_code, f"`{name}`", fmt.storage_bits) for name, fmt in FORMATS.items()),
        ),
        "registers": _table(
            ("Offset", "Name", "Access", "Meaning"),
            [*registers, (f"`0x{SETTINGS_BASE:03X}` up", "`setting_NAME`", "r", "the host's settings, in their order")],
        ),
        "operands": _table(
            ("Code", "Kind", "What the setting holds"), ((int(k), f"`{k.name}`", text) for k, text in OPERANDS.items())
        ),
        "sequencer": _table(("op", "Name", "Effect"), ((int(op), f"`{op.name}`", jobs.MEANINGS[op]) for op in jobs.Op)),
    }


def refreshed(page: str) -> str:
    """The page with each `<!-- table NAME -->` block as the tables now give it."""
    current = tables()
    return re.sub(
        r"(<!-- table (\w+) -->\n).*?(<!-- end -->)",
        lambda found: found[1] + current[found[2]] + found[3],
        page,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        write_folder(path.parent, {path.name: refreshed(path.read_text())})
