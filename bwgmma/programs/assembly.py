"""A program for the sequencer, word by word, with labels and registers."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from bwgmma.model.tile import jobs
from bwgmma.model.tile.jobs import Op

IMMEDIATE_BITS, CONSTANT_BITS = (len(jobs.FIELDS[name]) for name in ("immediate", "constant"))


@dataclass(frozen=True)
class Register:
    number: int


@dataclass(eq=False)
class Label:
    place: int = -1


Operand = Register | int


def _fits(value: int, bits: int) -> bool:
    return -(2 ** (bits - 1)) <= value < 2 ** (bits - 1)


class Assembly:
    """Lasting registers count up from 0, so the first ones hold the record. Temporary ones count down from the top."""

    def __init__(self) -> None:
        self._words: list[tuple[int, dict[str, Operand], Label | None]] = []
        self._placed: list[Label] = []
        self._lasting, self._temporary, self._deepest = 0, jobs.SEQUENCER_REGISTERS, jobs.SEQUENCER_REGISTERS

    def lasting_register(self) -> Register:
        self._lasting += 1
        return Register(self._lasting - 1)

    def temporary(self) -> Register:
        """It is free again when the present scope ends."""
        self._temporary -= 1
        self._deepest = min(self._deepest, self._temporary)
        return Register(self._temporary)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        before = self._temporary
        yield
        self._temporary = before

    def emit(self, op: int, *, target: Label | None = None, **fields: Operand) -> None:
        self._words.append((op, fields, target))

    def place(self, label: Label) -> None:
        """A jump to the very next word is left out."""
        if self._words and self._words[-1] == (Op.JUMP, {}, label):
            self._words.pop()
            for earlier in self._placed:
                earlier.place = min(earlier.place, len(self._words))
        label.place = len(self._words)
        self._placed.append(label)

    def move(self, target: Register, value: Operand) -> None:
        if isinstance(value, Register):
            if value != target:
                self.compute(Op.ADD, target, value, 0)
            return
        value = (value + 2**31) % 2**32 - 2**31
        if _fits(value, CONSTANT_BITS):
            self.emit(Op.CONSTANT, d=target, constant=value)
            return
        high, low = divmod(value, 2 ** (32 - CONSTANT_BITS))
        self.move(target, high)
        self.compute(Op.SHIFT_LEFT, target, target, 32 - CONSTANT_BITS)
        if low:
            self.compute(Op.OR, target, target, low)

    def in_register(self, value: Operand) -> Register:
        if isinstance(value, Register):
            return value
        self.move(register := self.temporary(), value)
        return register

    def compute(self, op: Op, target: Register, a: Register, b: Operand) -> Register:
        if isinstance(b, int) and _fits(b, IMMEDIATE_BITS):
            self.emit(op + jobs.IMMEDIATE, d=target, a=a, immediate=b)
        else:
            self.emit(op, d=target, a=a, b=self.in_register(b))
        return target

    def words(self) -> tuple[int, ...]:
        if (needed := self._lasting + jobs.SEQUENCER_REGISTERS - self._deepest) > jobs.SEQUENCER_REGISTERS:
            raise ValueError(f"the program needs {needed} registers, past the limit of {jobs.SEQUENCER_REGISTERS}")
        if len(self._words) > jobs.PROGRAM_WORDS:
            raise ValueError(f"the program has {len(self._words):,} words, past the limit of {jobs.PROGRAM_WORDS:,}")
        return tuple(
            jobs.encode(
                op,
                target=None if target is None else target.place,
                **{name: each.number if isinstance(each, Register) else each for name, each in fields.items()},
            )
            for op, fields, target in self._words
        )
