"""Works out at compile time all that the known fields decide.

One walk over the blocks tracks what each variable and setting holds. It takes a loop to change nothing, and walks it
again for as long as that proves wrong.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from bwgmma.model.tile.constants import WORD, log2
from bwgmma.model.tile.jobs import Op
from bwgmma.model.tile.sequencer import ARITHMETIC, JUMPS
from bwgmma.model.tile.settings import SETTINGS
from bwgmma.programs.compiler.blocks import HELD, Block, Line, Liveness, Operand, Pseudo, loops, move
from bwgmma.programs.compiler.settings import AT_START, captured_in_mode, may_fault

MAX_EVALUATED_BLOCKS = 4096  # Of a loop that is run at compile time. A longer one stays in the program.
OPERATIONS: dict[object, Callable[[int, int], int]] = {
    **ARITHMETIC,
    Pseudo.DIVIDE: operator.floordiv,
    Pseudo.REMAINDER: operator.mod,
    Pseudo.PROVE: operator.add,
}
READ_BY_TILE = {*SETTINGS, HELD}  # A program cannot read them back.
COMMUTATIVE = {Op.ADD, Op.AND, Op.OR, Op.XOR, Op.MULTIPLY}
KEPT_BY_ZERO = {Op.ADD, Op.OR, Op.XOR, Op.SHIFT_LEFT, Op.SHIFT_RIGHT}


@dataclass(eq=False, slots=True)
class Unknown:
    """A value that only the running program has. Variables that hold the same one are equal."""

    is_address: bool = False  # Then it is not zero.
    holders: dict[str, None] = field(default_factory=dict)  # The variables that have held it, oldest first.


Value = int | Unknown
State = dict[str, Value]  # It lacks the variables that are not yet set, so those can be taken for any constant.


def folded(blocks: Sequence[Block], live: Liveness, fields: Mapping[str, bool]) -> list[Block]:
    """`fields` has the variables that the record fills, and whether each is an address other than 0."""
    settings = {line.written or "" for block in blocks for line in block.lines} & READ_BY_TILE
    state: State = {name: AT_START.get(name, Unknown()) for name in settings}
    for name, is_address in fields.items():
        _assign(state, name, Unknown(is_address))
    return _Folder(blocks, live, settings).result(state)


def _assign(state: State, name: str, value: Value) -> None:
    state[name] = value
    if isinstance(value, Unknown) and name not in READ_BY_TILE:
        value.holders[name] = None


def _read(state: State, operand: Operand) -> Value:
    if isinstance(operand, int):
        return operand
    if operand not in state:
        _assign(state, operand, Unknown())
    return state[operand]


def _operand(state: State, value: Value) -> Operand | None:
    """The constant, or the oldest variable that still holds the value."""
    if isinstance(value, int):
        return value
    return next((name for name in value.holders if state.get(name) is value), None)


def _is_address(value: Value) -> bool:
    return isinstance(value, Unknown) and value.is_address


def _is_power_of_two(value: Value) -> bool:
    return isinstance(value, int) and value.bit_count() == 1


def _simplified(op: Op | Pseudo, a: Value, b: Value) -> Value | tuple[Op | Pseudo, Value, Value]:
    """The result if it takes no work at run time, or else the quickest way to it."""
    if isinstance(a, int) and isinstance(b, int) and (b or op not in (Pseudo.DIVIDE, Pseudo.REMAINDER)):
        return OPERATIONS[op](a, b) & WORD
    # A product's time grows with its right side, which the schedule has chosen.
    if isinstance(a, int) and op in COMMUTATIVE and (op is not Op.MULTIPLY or a.bit_count() <= 1):
        a, b = b, a
    if isinstance(b, int):
        if op is Op.SUBTRACT:
            op, b = Op.ADD, -b & WORD
        elif op is Pseudo.REMAINDER and _is_power_of_two(b):
            op, b = Op.AND, b - 1
        elif op in (Op.MULTIPLY, Pseudo.DIVIDE) and _is_power_of_two(b):
            op, b = Op.SHIFT_LEFT if op is Op.MULTIPLY else Op.SHIFT_RIGHT, log2(b)
    if b == 0 and op in KEPT_BY_ZERO:
        return a
    is_zero = b == 0 if op in (Op.AND, Op.MULTIPLY) else a == 0 if op in (Op.SHIFT_LEFT, Op.SHIFT_RIGHT) else False
    if is_zero or op is Pseudo.PROVE or (a is b and op in (Op.SUBTRACT, Op.XOR)):
        return 0
    return op, a, b


def _outcome(op: Op | Pseudo, a: Value, b: Value) -> bool | None:
    """Of a test, if it is certain."""
    if isinstance(a, int) and isinstance(b, int):
        return bool(JUMPS[Op(op)](a, b))
    if a is b:
        return op is Op.IF_EQUAL
    if op is Op.IF_EQUAL and ((b == 0 and _is_address(a)) or (a == 0 and _is_address(b))):
        return False
    return None


class _Folder:
    def __init__(self, blocks: Sequence[Block], live: Liveness, settings: set[str]) -> None:
        self._blocks, self._loops = blocks, loops(blocks)
        self._live, self._settings = live, settings
        self._arriving = dict[Block, tuple[State, ...]]()
        self._made = list[tuple[Block, Block]]()  # Each new block, after the old one that it begins with.
        self._results = dict[tuple[Op | Pseudo, Value, Value], Unknown]()
        # What each loop has been seen to change, and whether that has stayed an address.
        self._varying = defaultdict[Block, dict[str, bool]](dict)

    def result(self, state: State) -> list[Block]:
        self._arriving[self._blocks[0]] = (state,)
        self._walk(self._blocks)
        successors = dict(self._made)
        for block in successors.values():
            block.targets = tuple(successors[target] for target in block.targets)
        return list(successors.values())

    def _walk(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            if states := list(self._arriving.pop(block, ())):
                if block in self._loops:
                    self._loop(block, self._merged(block, states))
                elif len(states) > 1:
                    self._fold(block, self._merged(block, states), self._begin(block))
                elif self._made and (last := self._made[-1][1]).targets == (block,) and not block.is_rare:
                    self._fold(block, states[0], last)
                else:
                    self._fold(block, states[0], self._begin(block))

    def _begin(self, old: Block) -> Block:
        self._made.append((old, new := Block(is_rare=old.is_rare)))
        return new

    def _leave(self, new: Block, state: State, targets: tuple[Block, ...]) -> None:
        new.targets = targets
        for target in targets:
            self._arriving[target] = (*self._arriving.get(target, ()), state if len(targets) == 1 else state.copy())

    def _merged(self, block: Block, states: Sequence[State]) -> State:
        names, first = self._kept(block), states[0]
        state = {name: first[name] for name in names if name in first}
        for other in states[1:]:
            choices = dict[tuple[Value | None, Value | None], Unknown]()
            for name in [name for name in names if state.get(name) != other.get(name)]:
                pair = state.get(name), other.get(name)
                present = [value for value in pair if value is not None]
                if len(present) == 1 and isinstance(present[0], int):
                    state[name] = present[0]
                else:
                    _assign(state, name, choices.setdefault(pair, Unknown(all(map(_is_address, present)))))
        return state

    def _kept(self, block: Block) -> list[str]:
        """Only live variables, so that no other is revived for its value. The order makes programs reproducible."""
        return sorted(self._live[block] | self._settings)

    def _loop(self, header: Block, entry: State) -> None:
        body, varying = self._blocks[self._loops[header]], self._varying[header]
        if self._evaluate(body, entry):
            return
        arriving, made = self._arriving, len(self._made)
        while True:
            start = entry.copy()
            for name, is_address in varying.items():
                _assign(start, name, Unknown(is_address and (name not in entry or _is_address(entry[name]))))
            self._arriving = arriving.copy()
            self._fold(header, start.copy(), self._begin(header))
            self._walk(body[1:])
            surprises = [
                (name, value)
                for state in self._arriving.pop(header, ())
                for name, value in state.items()
                if start.get(name) != value and (name in start or name in self._live[header])
                if name not in varying or (_is_address(start[name]) and not _is_address(value))
            ]
            if not surprises:
                return
            del self._made[made:]
            for name, value in surprises:
                if name not in entry and isinstance(value, int) and name not in varying:
                    entry[name] = value
                else:
                    varying[name] = varying.get(name, True) and _is_address(value)

    def _evaluate(self, body: Sequence[Block], entry: State) -> bool:
        """Runs a loop that only works out constants, and puts their assignments in its place."""
        state, block, inside, results = entry.copy(), body[0], set(body), dict[str, int]()
        for _ in range(MAX_EVALUATED_BLOCKS):
            if block not in inside:
                new = self._begin(body[0])
                new.lines = [move(name, value) for name, value in results.items()]
                self._leave(new, state, (block,))
                return True
            holds = True
            for line in block.lines:
                values = [_read(state, each) for each in line.operands]
                if line.op in OPERATIONS and line.written and isinstance(value := _simplified(line.op, *values), int):
                    state[line.written] = results[line.written] = value
                elif line.op not in JUMPS or (holds := _outcome(line.op, *values)) is None:
                    return False
            block = block.targets[not holds]
        return False

    def _fold(self, block: Block, state: State, new: Block) -> None:
        targets = block.targets
        for line in block.lines:
            values = [_read(state, each) for each in line.operands]
            if line.op in OPERATIONS:
                self._compute(line, _simplified(line.op, *values), state, new)
            elif line.op in JUMPS and (holds := _outcome(line.op, *values)) is not None:
                targets = (targets[not holds],)
            elif line.written is None or state[line.written] != values[0]:
                new.lines.append(self._issued(line, values, state))
        self._leave(new, state, targets)

    def _compute(self, line: Line, way: Value | tuple[Op | Pseudo, Value, Value], state: State, new: Block) -> None:
        assert line.written
        if isinstance(way, tuple):
            op, a, b = way
            value = self._results.setdefault(way, Unknown(op is Op.ADD and (_is_address(a) or _is_address(b))))
            if (source := _operand(state, value)) is None:
                new.lines.append(Line(op, line.written, _operands(state, (a, b))))
        else:
            source = _operand(state, value := way)
        if source is not None and (isinstance(value, int) or state.get(line.written) is not value):
            new.lines.append(move(line.written, source))
        _assign(state, line.written, value)

    @staticmethod
    def _issued(line: Line, values: Sequence[Value], state: State) -> Line:
        line = Line(line.op, line.written, _operands(state, values), line.funct7, line.captured)
        if line.written:
            if isinstance(values[0], int) and may_fault(line):
                return line._replace(written=None)  # It stays, even if nothing reads the setting.
            state[line.written] = values[0]
        elif "factor" in line.captured and isinstance(mode := state.get(HELD, 0), int):
            return line._replace(captured=captured_in_mode(line.captured, mode))
        return line


def _operands(state: State, values: Sequence[Value]) -> tuple[Operand, ...]:
    """Of values that have just been read."""
    return tuple(_operand(state, value) or 0 for value in values)
