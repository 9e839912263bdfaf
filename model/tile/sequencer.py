"""The sequencer, word by word: it fetches a job, runs its program, and goes on to the next job."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from bwgmma.model.tile import jobs
from bwgmma.model.tile.isa import FRAGMENT, LANES, OURS, TENSOR, WORD, Fault
from bwgmma.model.tile.jobs import Op
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.requests import Kind, Request
from bwgmma.model.tile.spans import Refused, require

SIGN = 1 << 31
UNWRITTEN = 0xA5A5_A5A5  # Not zero, so that a program which relies on such a register fails here too.
ARITHMETIC: dict[int, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.SHIFT_LEFT: lambda a, b: a << b % 32,
    Op.SHIFT_RIGHT: lambda a, b: a >> b % 32,
    Op.MULTIPLY: operator.mul,
}
JUMPS: dict[int, Callable[[int, int], object]] = {
    Op.JUMP: lambda a, b: True,
    Op.IF_EQUAL: operator.eq,
    Op.IF_UNEQUAL: operator.ne,
    Op.IF_LESS: lambda a, b: a - b & SIGN,
    Op.IF_NOT_LESS: lambda a, b: not a - b & SIGN,
}


@functools.lru_cache(maxsize=1 << 14)  # A chain fetches the same few programs again and again.
def _fields(word: int) -> dict[str, int]:
    def field(name: str, bits: range) -> int:
        value = (word >> bits.start) % 2 ** len(bits)
        return value - (value >> len(bits) - 1 << len(bits)) & WORD if name in jobs.SIGNED_FIELDS else value

    return {name: field(name, bits) for name, bits in jobs.FIELDS.items()}


class Sequencer:
    """One chain of jobs. `begin` is called before each, and `perform` with each tile instruction, or raises."""

    def __init__(
        self,
        memory: GlobalMemory,
        begin: Callable[[], None],
        perform: Callable[[Request], None],
        record: int,
        program: int,
        sizes: int,
    ) -> None:
        self._memory, self._begin, self._perform = memory, begin, perform
        self.fault, self.record, self.place = 0, record, 0
        self._following: tuple[int, int, int] | None = record, program, sizes
        self._program: list[dict[str, int]] = []
        self._registers = [UNWRITTEN] * jobs.SEQUENCER_REGISTERS
        self._held, self._has_ended = 0, False

    def stop(self) -> None:
        self.fault, self._has_ended = jobs.STOPPED, True

    def run(self, words: int) -> bool:
        """Executes at most this many. Returns whether the chain has ended."""
        try:
            while words > 0 and not self._has_ended:
                if self._following:
                    self._fetch(*self._following)
                    words -= len(self._program)
                self._step()
                words -= 1
        except Refused as refusal:
            self.fault, self._has_ended = int(refusal.fault), True
        return self._has_ended

    def _fetch(self, record: int, program: int, sizes: int) -> None:
        self.record, self.place, self._held, self._following = record, 0, 0, None
        program_fragments, record_fragments = divmod(sizes, 1 << 16)
        require(1 <= record_fragments <= jobs.MOST_RECORD_FRAGMENTS, Fault.VALUE)
        require(1 <= program_fragments <= jobs.MOST_PROGRAM_FRAGMENTS, Fault.VALUE)
        require(not (record | program) % FRAGMENT, Fault.MISALIGNED)
        require(max(record, program) < jobs.JOB_LIMIT, Fault.RANGE)
        values, words = self._words(record, record_fragments), self._words(program, program_fragments)
        self._registers = values + [UNWRITTEN] * (jobs.SEQUENCER_REGISTERS - len(values))
        self._program = list(map(_fields, words))
        self._begin()

    def _words(self, address: int, fragments: int) -> list[int]:
        require(self._memory.holds(address + FRAGMENT * np.arange(fragments)).all(), Fault.BUS)
        return self._memory.read(address, FRAGMENT * fragments).view("<u4").tolist()

    def _step(self) -> None:
        require(self.place < len(self._program), Fault.RANGE)
        word, registers, following = self._program[self.place], self._registers, self.place + 1
        op, a, b = word["op"], registers[word["a"]], registers[word["b"]]
        if op >= Op.ADD:
            operand = word["immediate"] if op & jobs.IMMEDIATE else b
            registers[word["d"]] = ARITHMETIC[op & ~jobs.IMMEDIATE](a, operand) & WORD
        elif op in JUMPS:
            following = word["target_high"] << len(jobs.FIELDS["d"]) | word["d"] if JUMPS[op](a, b) else following
        elif op == Op.CONSTANT:
            registers[word["d"]] = word["constant"]
        elif op == Op.HOLD:
            self._held = a
        elif op == Op.ISSUE:
            instruction = word["d"] << 25 | OURS << 12 | TENSOR
            self._perform(Request(Kind.INSTRUCTION, instruction, 1, a, self._held, *[b] * LANES))
        else:
            require(op == Op.END, Fault.ENCODING)
            self._following, self._has_ended = (a, b, self._held), not self._held
        self.place = following
