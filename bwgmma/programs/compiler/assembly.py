"""A program for the sequencer, word by word, with labels and registers."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from bwgmma.model.tile import jobs
from bwgmma.model.tile.jobs import Op
from bwgmma.programs.compiler.allocation import Use, allocate

IMMEDIATE_BITS, CONSTANT_BITS = (len(jobs.FIELDS[name]) for name in ("immediate", "constant"))


@dataclass(frozen=True)
class Register:
    number: int


class Label:
    """It stands among the words, and takes no room."""


Operand = Register | int
Word = tuple[int, dict[str, Operand], Label | None]


def _fits(value: int, bits: int) -> bool:
    return -(2 ** (bits - 1)) <= value < 2 ** (bits - 1)


def _use(word: Word, place: int, places: dict[Label, int]) -> Use:
    op, fields, target = word
    registers = {name: each.number for name, each in fields.items() if isinstance(each, Register)}
    written, onward = registers.pop("d", None), [] if op in (Op.JUMP, Op.END) else [place + 1]
    return Use(written, set(registers.values()), onward + ([] if target is None else [places[target]]))


class Assembly:
    """There are as many registers as are asked for, and `words` lets them share the sequencer's.

    The first `record_words` lasting ones hold the record.
    """

    def __init__(self, record_words: int) -> None:
        self._lines: list[Word | Label] = []
        self._sections = [self._lines]
        self._record_words, self._lasting, self._temporary = record_words, 0, 0

    def lasting_register(self) -> Register:
        self._lasting += 1
        return Register(self._lasting - 1)

    def temporary(self) -> Register:
        """It is free again when the present scope ends."""
        self._temporary -= 1
        return Register(self._temporary)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        before = self._temporary
        yield
        self._temporary = before

    def emit(self, op: int, *, target: Label | None = None, **fields: Operand) -> None:
        self._lines.append((op, fields, target))

    def place(self, label: Label) -> None:
        """A jump to the very next word is left out."""
        last = next((n for n in reversed(range(len(self._lines))) if not isinstance(self._lines[n], Label)), None)
        if last is not None and self._lines[last] == (Op.JUMP, {}, label):
            del self._lines[last]
        self._lines.append(label)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """What is emitted meanwhile goes behind the program's end."""
        before, self._lines = self._lines, []
        self._sections.append(self._lines)
        yield
        self._lines = before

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
        words, places = list[Word](), dict[Label, int]()
        for line in itertools.chain(*self._sections):
            if isinstance(line, Label):
                places[line] = len(words)
            else:
                words.append(line)
        if len(words) > jobs.PROGRAM_WORDS:
            raise ValueError(f"the program has {len(words):,} words, past the limit of {jobs.PROGRAM_WORDS:,}")
        numbers = allocate([_use(word, place, places) for place, word in enumerate(words)], self._record_words)
        if (needed := max(numbers.values()) + 1) > jobs.SEQUENCER_REGISTERS:
            raise ValueError(f"the program needs {needed} registers, past the limit of {jobs.SEQUENCER_REGISTERS}")
        return tuple(
            jobs.encode(
                op,
                target=None if target is None else places[target],
                **{name: numbers[each.number] if isinstance(each, Register) else each for name, each in fields.items()},
            )
            for op, fields, target in words
        )
