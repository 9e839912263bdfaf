"""Rows of FP32 numbers, each times a factor from its online-softmax state."""

from amaranth.hdl import Cat, Module, Mux
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model import softmax_constants as const
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.pipeline import StreamPipeline
from bwgmma.rtl.lib.streams import Queue, assign, fork, join, route, stream_of
from bwgmma.rtl.softmax.layouts import SCORE
from bwgmma.rtl.softmax.running_sum import STATE, as_float
from bwgmma.rtl.softmax.total import Reciprocal
from bwgmma.rtl.vector.multiplier import FACTOR, Multiplier

WAITING_PIECES = 16  # They wait while their row's reciprocal is found.


class RowScaling(Block):
    """Each row arrives as its state, and then as pieces of `lanes` numbers up to the one marked `last`."""

    i: stream.Interface
    o: stream.Interface

    def __init__(self, lanes: int) -> None:
        self._numbers = data.ArrayLayout(SCORE, lanes)
        given = {"data": max(self._numbers.size, STATE.size), "is_state": 1, "divides": 1, "last": 1}
        super().__init__({"i": In(stream_of(given)), "o": Out(stream_of({"data": self._numbers.size}))})

    def build(self, m: Module) -> None:
        given, state = self.i.payload, STATE(self.i.p.data[: STATE.size])
        total = state.total.shift_left(const.SUM_BITS - const.RUNNING_SUM_FRACTION_BITS)
        tag = data.StructLayout({"correction": 32, "divides": 1, "empty": 1})
        # One reciprocal for a row, and then multiplications: a divider in each lane would be far larger.
        m.submodules.reciprocal = reciprocal = Reciprocal(len(total), tag)
        m.submodules.factors = factors = Queue(FACTOR, WAITING_PIECES)
        m.submodules.pieces = pieces = Queue(data.StructLayout({"numbers": self._numbers, "last": 1}), WAITING_PIECES)
        route(m, self.i, (reciprocal.i, given.is_state), (pieces.i, ~given.is_state))
        assign(m, pieces.i.p, numbers=given.data, last=given.last)
        m.d.comb += reciprocal.i.p.total.eq(total)
        empty = state.total[const.RUNNING_SUM_FRACTION_BITS :] == 0
        assign(m, reciprocal.i.p.tag, correction=state.correction, divides=given.divides, empty=empty)
        fork(m, reciprocal.o, factors.i)
        row, inverse = reciprocal.o.p.tag, as_float(reciprocal.o.p.inverse, -const.P_EXPONENT)
        assign(m, factors.i.p, value=Mux(row.divides, inverse, row.correction), clears=row.divides & row.empty)

        joined = stream_of({}).create()
        join(m, pieces.o, factors.o, joined, release=pieces.o.p.last)
        pipe = StreamPipeline(m, joined, self.o)
        lanes = [Multiplier() for _ in pieces.o.p.numbers]
        for n, (lane, x) in enumerate(zip(lanes, pieces.o.p.numbers, strict=True)):
            m.submodules[f"lane{n}"] = lane
            m.d.comb += [lane.advance.eq(pipe.advance), lane.x.eq(x), lane.factor.eq(factors.o.payload)]
        pipe.cut(Multiplier.latency)
        m.d.comb += self.o.p.data.eq(Cat(lane.y for lane in lanes))
        pipe.finish(Multiplier.latency)
