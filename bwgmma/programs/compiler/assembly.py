"""From blocks to the sequencer's words: their order, the jumps between them, and the constants."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from bwgmma.model.tile import jobs
from bwgmma.model.tile.jobs import Op
from bwgmma.programs.compiler.blocks import Block, Line, Operand, frequencies
from bwgmma.programs.compiler.pruning import skip_empty_blocks

IMMEDIATE_BITS, CONSTANT_BITS = (len(jobs.FIELDS[name]) for name in ("immediate", "constant"))
OPPOSITES = {Op.IF_EQUAL: Op.IF_UNEQUAL, Op.IF_LESS: Op.IF_NOT_LESS}
SCRATCH_REGISTERS = 2  # For the constants that have none of their own.
USUAL_REGISTERS = jobs.SEQUENCER_REGISTERS * 4 // 5  # Only a few constants may take a program past these.
FEW_CONSTANTS = 12


def _signed(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def _fits(value: Operand, bits: int) -> bool:
    return isinstance(value, int) and -(2 ** (bits - 1)) <= _signed(value) < 2 ** (bits - 1)


def _in_order(blocks: Sequence[Block]) -> list[Block]:
    """What only a rare branch leads to goes behind the program's end."""
    usual = {blocks[0]}
    for block in blocks:
        if block in usual:
            usual.update([each for each in block.targets if not each.is_rare] or block.targets)
    return sorted(blocks, key=lambda block: block not in usual)


def _constants(line: Line) -> list[int]:
    """Those that it needs in a register."""
    operands = line.operands
    if line.is_move and _fits(operands[0], CONSTANT_BITS):
        return []
    if line.written and not line.is_setting and _fits(operands[1], IMMEDIATE_BITS):
        operands = operands[:1]
    return [each for each in operands if isinstance(each, int)]


def _busiest_constants(blocks: Sequence[Block]) -> list[int]:
    """Those that are needed more than once, by the cycles that it would take to make them each time."""
    uses, cycles = Counter[int](), defaultdict[int, float](float)
    for block, frequency in frequencies(blocks).items():
        for constant in (each for line in block.lines for each in _constants(line)):
            uses[constant] += 1 + (frequency > 1)
            cycles[constant] += frequency * (1 if _fits(constant, CONSTANT_BITS) else 3)
    return sorted((each for each in uses if uses[each] > 1), key=lambda each: -cycles[each])


@dataclasses.dataclass
class _Word:
    op: int
    fields: dict[str, int]
    target: Block | None = None


class Assembly:
    """The registers of the variables come first, then the scratch ones, and then those that keep a constant."""

    def __init__(self, blocks: Sequence[Block], registers: Mapping[str, int]) -> None:
        self._variables, self._words, self._kept = registers, list[_Word](), dict[int, int]()
        self._scratch = max(registers.values(), default=-1) + 1
        self.registers = self._scratch + SCRATCH_REGISTERS
        for block in blocks:
            block.lines = [line for line in block.lines if not self._moves_nothing(line)]
        spare = max(USUAL_REGISTERS - self.registers, min(FEW_CONSTANTS, jobs.SEQUENCER_REGISTERS - self.registers), 0)
        for constant in sorted(_busiest_constants(blocks)[:spare]):
            self._load(self.registers, constant)
            self._kept[constant] = self.registers
            self.registers += 1
        self._places = dict[Block, int]()
        order = _in_order(skip_empty_blocks(blocks))
        for block, following in zip(order, [*order[1:], None], strict=True):
            self._places[block] = len(self._words)
            self._block(block, following)

    def __len__(self) -> int:
        return len(self._words)

    def words(self) -> tuple[int, ...]:
        return tuple(
            jobs.encode(word.op, target=word.target and self._places[word.target], **word.fields)
            for word in self._words
        )

    def _moves_nothing(self, line: Line) -> bool:
        source = line.operands[0] if line.is_move else 0
        return isinstance(source, str) and self._variables[source] == self._variables[line.written or ""]

    def _emit(self, op: int, target: Block | None = None, /, **fields: int) -> None:
        self._words.append(_Word(op, fields, target))

    def _block(self, block: Block, following: Block | None) -> None:
        onward = block.targets[-1] if block.targets else following
        for line in block.lines:
            if line.op in OPPOSITES:
                op, taken = Op(line.op), block.targets[0]
                # Where neither way follows, the usual one should take a single jump.
                if taken is following or (taken.is_rare and onward is not following):
                    op, taken, onward = OPPOSITES[op], onward, taken
                self._emit(op, taken, **self._sources(line.operands))
            else:
                self._line(line)
        if onward is not following:
            self._emit(Op.JUMP, onward)

    def _line(self, line: Line) -> None:
        op, (a, *rest) = Op(line.op), line.operands
        if line.written is None or line.is_setting:
            self._emit(op, d=line.funct7, **self._sources(line.operands))
            return
        d, b = self._variables[line.written], rest[0]
        if line.is_move and isinstance(a, int):
            self._load(d, a)
        elif isinstance(b, int) and _fits(b, IMMEDIATE_BITS):
            self._emit(op + jobs.IMMEDIATE, d=d, immediate=_signed(b), **self._sources([a]))
        else:
            self._emit(op, d=d, **self._sources(line.operands))

    def _sources(self, operands: Sequence[Operand]) -> dict[str, int]:
        fields = {}
        for scratch, (name, operand) in enumerate(zip("ab", operands, strict=False), self._scratch):
            fields[name] = self._variables[operand] if isinstance(operand, str) else self._kept.get(operand, scratch)
            if isinstance(operand, int) and operand not in self._kept:
                self._load(scratch, operand)
        return fields

    def _load(self, register: int, value: int) -> None:
        near = next((each for each in self._kept if _fits(value - each, IMMEDIATE_BITS)), None)
        if _fits(value, CONSTANT_BITS):
            self._emit(Op.CONSTANT, d=register, constant=_signed(value))
        elif near is not None:
            self._emit(Op.ADD + jobs.IMMEDIATE, d=register, a=self._kept[near], immediate=_signed(value - near))
        else:
            high, low = divmod(_signed(value), 2 ** (32 - CONSTANT_BITS))
            self._emit(Op.CONSTANT, d=register, constant=high)
            self._emit(Op.SHIFT_LEFT + jobs.IMMEDIATE, d=register, a=register, immediate=32 - CONSTANT_BITS)
            if low:
                self._emit(Op.OR + jobs.IMMEDIATE, d=register, a=register, immediate=low)
