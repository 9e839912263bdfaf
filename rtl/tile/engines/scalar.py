"""The scalar engine: single words and fragments, and every answer, one instruction at a time."""

import enum
from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.formats import E4M3, UE5M3
from bwgmma.model.modes import Rounding
from bwgmma.model.tile.isa import FRAGMENT, INSTRUCTIONS, LANES
from bwgmma.rtl.convert.lane import SOURCE, ConvertLane
from bwgmma.rtl.lib.logic import named, word_at
from bwgmma.rtl.lib.streams import assign, fires, stream_of
from bwgmma.rtl.tile.engines.engine import Commands, Engine
from bwgmma.rtl.tile.frontend.operands import Wires
from bwgmma.rtl.tile.memory.banks import FRAGMENT_BITS
from bwgmma.rtl.tile.plan import Origin, Plan

# A command's data for `convert_word`.
WORD_CONVERSION = data.StructLayout(
    {"x": SOURCE, "random": 32, "word": 32, "byte_sel": 2, "neg": 1, "abs": 1, "clamp": 1, "rounding": 2, "saturate": 2}
)


class ScalarOp(enum.IntEnum):
    """What the scalar engine does before it answers."""

    NOTHING = 0
    READ = 1
    WRITE = 2
    CONVERT = 3


class ScalarEngine(Engine):
    """`settled` says that the status shows every fault so far. An answer waits for that."""

    full_depth = 2
    keeps_order = True
    source: Any
    target: Any
    answer: stream.Interface
    settled: Signal

    def __init__(self, plan: Plan) -> None:
        self._lane = ConvertLane((E4M3, UE5M3), tuple(Rounding))
        answer = Out(stream_of({"data": FRAGMENT_BITS, "origin": 2}))
        super().__init__(plan, {"source": 1}, {"target": 1}, plan.local_bits, answer=answer, settled=In(1))

    @classmethod
    def command_layout(cls, plan: Plan) -> data.StructLayout:
        place = {"address": plan.local_bits, "lane": 2, "one_word": 1, "strobes": FRAGMENT}
        return data.StructLayout({"data": FRAGMENT_BITS, "op": 2, **place, "answers": 1, "origin": 2})

    @classmethod
    def commands(cls, x: Wires) -> Commands:
        """A wait has a command of zeros: the scoreboard does its waiting."""
        op, request, lane = x.op, x.request, x["rs1"][2:4]
        fragment = {"address": x.start("tmem_ld", "fragment")}
        word = {"address": x.start("load_word", "word"), "lane": lane, "one_word": 1}
        lanes = {"data": request.rs2, "strobes": Cat(active.replicate(4) for active in request.mask)}
        byte_strobes = Mux(request.origin == Origin.BUS_WRITE, request.mask, 0xF)
        one_word = {"data": x["rs2"].replicate(LANES), "strobes": byte_strobes << 4 * lane}
        flags = [request.word[bits.start : bits.stop] for bits in INSTRUCTIONS["convert_word"].flag_fields().values()]
        conversion = Cat(x["rs1"], x["rs2"], x["rd"], *flags, x["word_rounding"], x["saturate"])
        return [
            (op["tmem_ld"], {"op": ScalarOp.READ, **fragment}),
            (op["tmem_st"], {"op": ScalarOp.WRITE, **fragment, **lanes}),
            (op["load_word"], {"op": ScalarOp.READ, **word}),
            (op["store_word"], {"op": ScalarOp.WRITE, **word, **one_word}),
            (op["convert_word"], {"op": ScalarOp.CONVERT, "data": conversion}),
            (op["tmem_softmax"], {"data": request.rs2}),
            (op["read_register"], {"data": x["rs1"]}),
        ]

    def build(self, m: Module) -> None:
        given = self.command.payload
        begun = Signal()
        # A read's data comes when it comes, so nothing starts until the answer's register is free.
        starts = named(m, "starts", self.command.valid & ~begun & ~self.answer.valid & self.settled)
        assign(m, self.source.request.p, address=given.address, wanted=1)
        assign(m, self.target.request.p, address=given.address, strobes=given.strobes, data=given.data, last=1)
        converting = Signal(self._lane.latency)
        m.d.sync += converting.eq(Cat(starts & (given.op == ScalarOp.CONVERT), converting))
        finished = (
            self.source.arrived | self.target.finished | converting[-1] | (starts & (given.op == ScalarOp.NOTHING))
        )
        m.d.comb += [
            self.source.request.valid.eq(starts & (given.op == ScalarOp.READ)),
            self.target.request.valid.eq(starts & (given.op == ScalarOp.WRITE)),
            self.done.eq(finished),
            self.command.ready.eq(self.done),
        ]
        m.d.sync += begun.eq((begun | starts) & ~self.done)  # Its ports are idle, so they take the request at once.

        word = word_at(given.lane, self.source.data, 32)
        fetched = Mux(given.one_word, word.replicate(LANES), self.source.data)
        result = Mux(
            self.source.arrived,
            fetched,
            Mux(converting[-1], self._converted(m, given.data).replicate(LANES), given.data),
        )
        held = Signal(len(self.answer.payload.as_value()), reset_less=True)
        m.d.comb += self.answer.payload.eq(held)
        with m.If(self.done):
            m.d.sync += [self.answer.valid.eq(given.answers), held.eq(Cat(result, given.origin))]
        with m.Elif(fires(self.answer)):
            m.d.sync += self.answer.valid.eq(0)

    def _converted(self, m: Module, bits: Any) -> Any:
        given = WORD_CONVERSION(bits[: WORD_CONVERSION.size])
        m.submodules.lane = lane = self._lane
        # The hotswap sequence stands in for the UE5M3 form alone.
        rounding = Mux((given.rounding == Rounding.HOTSWAP) & ~given.clamp, Rounding.STOCHASTIC, given.rounding)
        assign(
            m,
            lane.mode,
            format=Mux(given.clamp, UE5M3.port_code, E4M3.port_code),
            rounding=rounding,
            saturate=given.saturate,
        )
        assign(m, lane.x, frac=given.x.frac, exp=given.x.exp, sign=(given.x.sign & ~given.abs) ^ given.neg)
        m.d.comb += [lane.advance.eq(1), lane.random.eq(given.random)]
        return Cat(Mux(given.byte_sel == n, lane.code, given.word.word_select(n, 8)) for n in range(4))
