"""What a job is made of, and the instructions of the sequencer that runs it.

A job is a program and a record. The record's words are the first values of the sequencer's registers.
"""

import enum

from bwgmma.model.tile.constants import FRAGMENT, SMEM_BASE

SEQUENCER_REGISTERS = 128
PROGRAM_WORDS = 1024
WORDS_A_FRAGMENT = FRAGMENT // 4
MOST_RECORD_FRAGMENTS = SEQUENCER_REGISTERS // WORDS_A_FRAGMENT
MOST_PROGRAM_FRAGMENTS = PROGRAM_WORDS // WORDS_A_FRAGMENT
JOB_LIMIT = SMEM_BASE - 4 * PROGRAM_WORDS  # Both parts start below this, so that neither can reach SMEM.
STOPPED = 8  # One more cause, beside those of an instruction's fault.

# The fields of a word. `constant`, `immediate` and `target_high` overlap the registers that their forms lack.
FIELDS = {
    "op": range(5),
    "d": range(5, 12),
    "a": range(12, 19),
    "b": range(19, 26),
    "immediate": range(19, 32),
    "constant": range(12, 32),
    "target_high": range(26, 29),
}
SIGNED_FIELDS = ("immediate", "constant")
IMMEDIATE = 8  # Added to an arithmetic operation, it puts `immediate` in the place of register b.
# A tile instruction ignores its register numbers, so in a job those bits carry its place in the program.
PLACE = range(15, 25)


class Op(enum.IntEnum):
    """0 is none of them, so that a jump into blank memory faults."""

    CONSTANT = 1
    HOLD = 2
    ISSUE = 3
    END = 4
    JUMP = 5
    IF_EQUAL = 8
    IF_UNEQUAL = 9
    IF_LESS = 10
    IF_NOT_LESS = 11
    ADD = 16
    SUBTRACT = 17
    AND = 18
    OR = 19
    XOR = 20
    SHIFT_LEFT = 21
    SHIFT_RIGHT = 22
    MULTIPLY = 23


MEANINGS = {
    Op.CONSTANT: "d = `constant`",
    Op.HOLD: "Keeps a as the third operand of later `ISSUE`s and `END`s",
    Op.ISSUE: "Issues the tile instruction whose funct7 is in the field d, with rs1 = a, rs2 = b and rd as held",
    Op.END: "Ends the job. Unless the held word is 0, the next job starts, with these as `run_job`'s operands",
    Op.JUMP: "Goes to the target",
    Op.IF_EQUAL: "Goes to the target if a = b",
    Op.IF_UNEQUAL: "Goes to the target unless a = b",
    Op.IF_LESS: "Goes to the target if bit 31 of a - b is set",
    Op.IF_NOT_LESS: "Goes to the target unless it is",
    Op.ADD: "d = a + b",
    Op.SUBTRACT: "d = a - b",
    Op.AND: "d = a & b",
    Op.OR: "d = a or b, bit by bit",
    Op.XOR: "d = a ^ b",
    Op.SHIFT_LEFT: "d = a shifted left by the low five bits of b",
    Op.SHIFT_RIGHT: "The same to the right, with zeros coming in",
    Op.MULTIPLY: "d = a times b, in two cycles and one more for each bit of b",
}


def encode(op: int, *, target: int | None = None, **fields: int) -> int:
    """A jump's `target` counts words from the program's start. Its low bits go in the field d."""
    if target is not None:
        fields["target_high"], fields["d"] = divmod(target, 2 ** len(FIELDS["d"]))
    word = op
    for name, value in fields.items():
        bits = FIELDS[name]
        lowest = -(2 ** (len(bits) - 1)) if name in SIGNED_FIELDS else 0
        if not lowest <= value < lowest + 2 ** len(bits):
            raise ValueError(f"{value} does not fit the field {name}")
        word |= value % 2 ** len(bits) << bits.start
    return word


def job_sizes(record_words: int, program_words: int) -> int:
    """The third operand of `run_job`."""
    return -(-program_words // WORDS_A_FRAGMENT) << 16 | -(-record_words // WORDS_A_FRAGMENT)
