"""The sequencer's core: it works out addresses and counts, loops, and issues the tile's instructions."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile import jobs
from bwgmma.model.tile.constants import Fault, log2
from bwgmma.model.tile.isa import OURS, TENSOR
from bwgmma.model.tile.jobs import Op
from bwgmma.rtl.lib.adder import one_cycle_sum
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named, one_hot_select, word_at
from bwgmma.rtl.lib.ram import Ram
from bwgmma.rtl.lib.streams import assign, stream_of
from bwgmma.rtl.tile.memory.banks import FRAGMENT_BITS

PLACE_BITS = log2(jobs.PROGRAM_WORDS) + 1  # A program can run off the end of the largest one.
WORD_BITS = log2(jobs.WORDS_A_FRAGMENT)
JOB = data.StructLayout({"record": 32, "program": 32, "sizes": 32})
ISSUED = stream_of({"word": 32, "rs1": 32, "rs2": 32, "rd": 32})
# What the fetch brings: a word of the record or a fragment of the program, and how much of the program is there.
FILL = data.StructLayout(
    {
        "writes_register": 1,
        "register": log2(jobs.SEQUENCER_REGISTERS),
        "word": 32,
        "writes_program": 1,
        "fragment": FRAGMENT_BITS,
        "loaded": PLACE_BITS - WORD_BITS,
        "is_complete": 1,
    }
)


def _field(word: Value, name: str) -> Any:
    bits = word[jobs.FIELDS[name].start : jobs.FIELDS[name].stop]
    return bits.as_signed() if name in jobs.SIGNED_FIELDS else bits


class SequencerCore(Block):
    """Four stages: fetch a fragment; pick its word and address the registers; take the operands; execute.

    A word takes a cycle, and a jump three more. The core starts while its program is still arriving, but issues
    nothing before all has. At an `END` or a fault it stands still, with `place` and `next_job` steady, until `restart`.
    """

    o: stream.Interface
    fill: data.View
    restart: Signal
    halt: Signal
    ended: Signal
    fault: Signal
    place: Signal
    next_job: data.View

    def __init__(self) -> None:
        outputs = {"o": ISSUED, "ended": 1, "fault": 3, "place": PLACE_BITS, "next_job": JOB}
        super().__init__(
            {"fill": In(FILL), "restart": In(1), "halt": In(1)} | {name: Out(shape) for name, shape in outputs.items()}
        )

    def build(self, m: Module) -> None:
        advance = Signal()
        jumps = Signal()
        target = Signal(PLACE_BITS)
        flush = named(m, "flush", self.restart | jumps)
        slot = data.StructLayout({"place": PLACE_BITS, "is_past_end": 1})
        slots = [Signal(slot, name=f"slot{n}", reset_less=True) for n in (2, 3, 4)]
        valid = Signal(len(slots))
        pc, fetches, fragment = self._fetch(m, advance, jumps, target)
        with m.If(flush):
            m.d.sync += valid.eq(0)
        with m.Elif(advance):
            m.d.sync += valid.eq(Cat(fetches | self.fill.is_complete, valid))
        words = [Signal(32, name=f"word{n}", reset_less=True) for n in (3, 4)]
        # Past the end comes a word of zeros, which is no instruction.
        picked = named(m, "word2", Mux(slots[0].is_past_end, 0, word_at(slots[0].place[:WORD_BITS], fragment, 32)))
        with m.If(advance):
            m.d.sync += [Cat(slots).eq(Cat(pc, ~fetches, *slots[:-1])), Cat(words).eq(Cat(picked, words[0]))]

        op3 = _field(words[0], "op")
        is_op = {op: Signal(name=f"is_{op.name.lower()}", reset_less=True) for op in Op}
        subtracts = Signal(reset_less=True)
        writes = Signal(reset_less=True)
        plain = Mux(op3 >= Op.ADD, op3 & ~jobs.IMMEDIATE, op3)
        with m.If(advance):
            m.d.sync += [flag.eq(plain == op) for op, flag in is_op.items()]
            m.d.sync += subtracts.eq((plain == Op.SUBTRACT) | (op3 < Op.ADD))
            m.d.sync += writes.eq((op3 >= Op.ADD) | (op3 == Op.CONSTANT))

        a = Signal(32, reset_less=True)
        b = Signal(32, reset_less=True)
        result = Signal(32)
        live = named(m, "live", valid[-1] & ~self.halt)
        retires = named(m, "retires", valid[-1] & writes & advance)
        found = self._registers(m, picked, words, advance, retires, result)
        constant = Mux(op3 == Op.CONSTANT, _field(words[0], "constant"), _field(words[0], "immediate"))
        has_constant = named(m, "has_constant", (op3 == Op.CONSTANT) | (op3 >= Op.ADD + jobs.IMMEDIATE))
        total = one_cycle_sum(m, "total", a, Mux(subtracts, ~b, b), subtracts)
        multiplies = self._multiply(m, live & is_op[Op.MULTIPLY], advance, a, b, total)
        with m.If(advance):
            for operand, (stored, is_newest), given in zip((a, b), found, (Const(0), has_constant), strict=True):
                m.d.sync += operand.eq(Mux(is_newest & ~given, result, Mux(given, constant, stored)))

        # One shifter serves both ways, with the word mirrored around it.
        shifted = named(m, "shifted", Mux(is_op[Op.SHIFT_LEFT], a[::-1], a) >> b[:5])
        values = {
            Op.CONSTANT: b,
            Op.AND: a & b,
            Op.OR: a | b,
            Op.XOR: a ^ b,
            Op.SHIFT_LEFT: shifted[::-1],
            Op.SHIFT_RIGHT: shifted,
            Op.MULTIPLY: a,
        }
        others = one_hot_select((is_op[op], value) for op, value in values.items())
        tests = {Op.JUMP: 1, Op.IF_EQUAL: a == b, Op.IF_UNEQUAL: a != b, Op.IF_LESS: total[-1]}
        tests[Op.IF_NOT_LESS] = ~total[-1]
        is_known = named(m, "is_known", Cat(is_op.values()).any())
        may_issue = self._issue(m, live & is_op[Op.ISSUE], live & is_op[Op.HOLD], words[1], a, b)
        stands = multiplies | is_op[Op.END] | ~is_known | (is_op[Op.ISSUE] & ~may_issue)
        m.d.comb += [
            result.eq(Mux(is_op[Op.ADD] | is_op[Op.SUBTRACT], total, others)),
            jumps.eq(live & one_hot_select((is_op[op], test) for op, test in tests.items())),
            target.eq(Cat(_field(words[1], "d"), _field(words[1], "target_high"))),
            advance.eq(~self.halt & ~(valid[-1] & stands)),
            self.ended.eq(live & is_op[Op.END]),
            self.fault.eq(Mux(live & ~is_known, Mux(slots[-1].is_past_end, Fault.RANGE, Fault.ENCODING), Fault.NONE)),
            self.place.eq(Mux(valid[-1], slots[-1].place, self._last_target(m, jumps, target))),
        ]

    def _last_target(self, m: Module, jumps: Value, target: Value) -> Value:
        """Where the core is while a jump has emptied its last stage."""
        last = Signal(PLACE_BITS, name="last_target")
        with m.If(self.restart | jumps):
            m.d.sync += last.eq(Mux(self.restart, 0, target))
        return last

    def _fetch(self, m: Module, advance: Value, jumps: Value, target: Value) -> tuple[Value, Value, Value]:
        """The place of the first stage, whether its word is there, and the second stage's fragment."""
        fill = self.fill
        pc = Signal(PLACE_BITS)
        m.submodules.code = program = Ram(FRAGMENT_BITS, jobs.MOST_PROGRAM_FRAGMENTS)
        fetches = named(m, "fetches", pc[WORD_BITS:] < fill.loaded)
        with m.If(self.restart | jumps):
            m.d.sync += pc.eq(Mux(self.restart, 0, target))
        with m.Elif(advance & fetches):
            m.d.sync += pc.eq(pc + 1)
        m.d.comb += [
            program.write_enable.eq(fill.writes_program),
            program.write_address.eq(fill.loaded),
            program.write_data.eq(fill.fragment),
            program.read_enable.eq(advance & fetches),
            program.read_address.eq(pc[WORD_BITS:]),
        ]
        return pc, fetches, program.read_data

    def _registers(
        self, m: Module, picked: Value, words: list[Signal], advance: Value, retires: Value, result: Value
    ) -> list[tuple[Value, Value]]:
        """For a and for b in the third stage: its stored value, and whether the fourth is making a newer one."""
        fill, written = self.fill, _field(words[1], "d")
        last_result = Signal(32, reset_less=True)
        found = []
        with m.If(advance):
            m.d.sync += last_result.eq(result)
        for name in ("a", "b"):  # A RAM has one read port, so there is a copy for each operand.
            m.submodules[f"registers_{name}"] = ram = Ram(32, jobs.SEQUENCER_REGISTERS)
            collides = named(m, f"{name}_collides", retires & (written == _field(picked, name)))
            collided = Signal(name=f"{name}_collided", reset_less=True)
            with m.If(advance):
                m.d.sync += collided.eq(collides)
            m.d.comb += [
                ram.write_enable.eq(fill.writes_register | retires),
                ram.write_address.eq(Mux(fill.writes_register, fill.register, written)),
                ram.write_data.eq(Mux(fill.writes_register, fill.word, result)),
                ram.read_enable.eq(advance & ~collides & ~fill.writes_register),
                ram.read_address.eq(_field(picked, name)),
            ]
            found.append((Mux(collided, last_result, ram.read_data), retires & (written == _field(words[0], name))))
        return found

    def _multiply(self, m: Module, wanted: Value, advance: Value, a: Signal, b: Signal, total: Value) -> Value:
        """Shifts and adds on the core's own adder, with the product growing in a. Returns whether it needs longer."""
        begun = Signal()
        multiplier = Signal(32, reset_less=True)
        is_done = named(m, "product_is_done", begun & ~multiplier.any())
        m.d.sync += begun.eq(wanted & ~advance)
        with m.If(wanted & ~begun):
            m.d.sync += [multiplier.eq(b), b.eq(a), a.eq(0)]
        with m.Elif(wanted):
            m.d.sync += [multiplier.eq(multiplier[1:]), b.eq(b << 1), a.eq(Mux(multiplier[0], total, a))]
        return wanted & ~is_done

    def _issue(self, m: Module, issues: Value, holds: Value, word: Value, a: Value, b: Value) -> Value:
        """Returns whether an instruction can go out now. One that has gone out is delivered whatever follows."""
        held = Signal(32)
        out = Signal(self.o.payload.shape(), reset_less=True)
        with m.If(self.restart | holds):
            m.d.sync += held.eq(Mux(self.restart, 0, a))
        assign(m, self.next_job, record=a, program=b, sizes=held)
        # It looks at the register alone and not at `ready`, which keeps the decoder's stall off the core's enables.
        may_issue = named(m, "may_issue", self.fill.is_complete & ~self.o.valid)
        instruction = Cat(
            Const(OURS << 12 | TENSOR, jobs.PLACE.start), self.place[: len(jobs.PLACE)], _field(word, "d")
        )
        with m.If(~self.o.valid):
            m.d.sync += out.eq(Cat(instruction, a, b, held))
        m.d.sync += self.o.valid.eq((issues & may_issue) | (self.o.valid & ~self.o.ready))
        m.d.comb += self.o.payload.eq(out)
        return may_issue
