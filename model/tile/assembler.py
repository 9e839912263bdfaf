"""Instruction words to text and back. Registers are written in the order rd, rs1, rs2, then the flags."""

import re

from bwgmma.model.tile.isa import INSTRUCTIONS, Instruction, instruction_of

ABI_NAMES = [
    *("zero", "ra", "sp", "gp", "tp", "t0", "t1", "t2", "s0", "s1"),
    *(f"a{n}" for n in range(8)),
    *(f"s{n}" for n in range(2, 12)),
    *(f"t{n}" for n in range(3, 7)),
]
NUMBERS = {"fp": 8} | {name: n for n, name in enumerate(ABI_NAMES)} | {f"x{n}": n for n in range(32)}
FIELDS = {"rd": 7, "rs1": 15, "rs2": 20}


def register_fields(instruction: Instruction) -> list[str]:
    used = {"rd": instruction.rd or instruction.writes, "rs1": instruction.rs1, "rs2": instruction.rs2}
    return [name for name in FIELDS if used[name]]


def assemble(line: str) -> int:
    """For example `bwgmma a2, a0, a1` or `convert_word a0, a1, a2, byte_sel=2, clamp`."""
    name, *operands = re.split(r"[\s,]+", line.partition("#")[0].strip())
    if name == ".word" and len(operands) == 1 and re.fullmatch(r"0x[0-9a-fA-F]{1,8}", operands[0]):
        return int(operands[0], 16)
    if name not in INSTRUCTIONS:
        raise ValueError(f"the tile has no instruction {name!r}")
    fields = register_fields(INSTRUCTIONS[name])
    registers, flags = operands[: len(fields)], [flag.partition("=") for flag in operands[len(fields) :]]
    if len(registers) < len(fields) or not all(register in NUMBERS for register in registers):
        raise ValueError(f"{name} takes the registers {', '.join(fields)}, not {', '.join(registers) or 'none'}")
    if wrong := [value for _, equals, value in flags if equals and not value.isdecimal()]:
        raise ValueError(f"a flag's value must be a number, not {wrong[0]!r}")
    word = INSTRUCTIONS[name].with_flags({flag: int(value or 1) for flag, _, value in flags})
    return word | sum(NUMBERS[register] << FIELDS[field] for field, register in zip(fields, registers, strict=True))


def shown(word: int) -> str:
    """For a message about any instruction, the tile's or the CPU's."""
    return disassemble(word) if instruction_of(word) else f"instruction {word:#010x}"


def disassemble(word: int) -> str:
    instruction = instruction_of(word)
    if instruction is None:
        return f".word {word:#010x}"
    operands = [ABI_NAMES[word >> FIELDS[field] & 31] for field in register_fields(instruction)]
    operands += [f"{name}={value}" for name, value in instruction.flags_of(word).items() if value]
    return f"{instruction.name} {', '.join(operands)}".strip()
