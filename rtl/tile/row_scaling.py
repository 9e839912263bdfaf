"""Rows of FP32 numbers, each times a factor from its online-softmax state."""

from amaranth.hdl import Cat, Const, Module, Mux, Signal
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model import softmax_constants as const
from bwgmma.model.formats import FP32
from bwgmma.rtl import formats
from bwgmma.rtl.adder import SplitSum, split_product
from bwgmma.rtl.block import Block
from bwgmma.rtl.logic import named
from bwgmma.rtl.pipeline import Pipeline, StreamPipeline
from bwgmma.rtl.softmax.layouts import SCORE
from bwgmma.rtl.softmax.total import Reciprocal
from bwgmma.rtl.streams import Queue, assign, fork, join, route, stream_of
from bwgmma.rtl.tile.running_sum import STATE, as_float

FACTOR = data.StructLayout({"value": SCORE, "clears": 1})
WAITING_PIECES = 16  # They wait while their row's reciprocal is found.


class Multiplier(Block):
    """To nearest even. Subnormals count as zero, in and out, and zero is +0. `clears` gives +0 whatever `x` is."""

    latency = 4
    advance: Signal
    x: data.View
    factor: data.View
    y: Signal

    def __init__(self, fpga: bool) -> None:
        self._fpga = fpga
        super().__init__({"advance": In(1), "x": In(SCORE), "factor": In(FACTOR), "y": Out(FP32.bits)})

    def build(self, m: Module) -> None:
        pipe = Pipeline(m, self.advance, fpga=self._fpga)
        x, y, clears = self.x, self.factor.value, self.factor.clears
        has_zero, has_infinity = (
            named(m, "has_zero", (x.exp == 0) | (y.exp == 0)),
            named(m, "has_infinity", x.exp.all() | y.exp.all()),
        )
        nan = pipe.hold("nan", ~clears & (formats.is_nan(x) | formats.is_nan(y) | (has_zero & has_infinity)))
        zero, infinite = pipe.hold("zero", has_zero | clears), pipe.hold("infinite", has_infinity)
        sign, exponents = pipe.hold("sign", x.sign ^ y.sign), pipe.hold("exponents", x.exp + y.exp)
        product = split_product(pipe, "product", Cat(x.frac, 1), Cat(y.frac, 1), block=4)
        pipe.cut()

        whole = product.join()
        top, sticky = (
            pipe.hold("top", whole[FP32.frac_bits - 1 :]),
            pipe.hold("sticky", whole[: FP32.frac_bits - 1].any()),
        )
        field = pipe.hold("field", exponents.now - FP32.bias)
        pipe.cut()

        above_two = top.now[-1]
        bits = named(m, "bits", Mux(above_two, top.now[1:-1], top.now[:-2]))  # A guard bit and the fraction.
        up = pipe.hold("up", bits[0] & (sticky.now | (above_two & top.now[0]) | bits[1]))
        unrounded = named(m, "unrounded", Cat(bits[1:], (field.now + above_two)[: FP32.exp_bits + 2]))
        rounded = SplitSum(pipe, "rounded", unrounded, Const(0, 0), width=len(unrounded), block=11)
        pipe.cut()

        result = rounded.join(up.now)
        exponent = result[FP32.frac_bits :].as_signed()
        overflows = infinite.now | (exponent >= 2**FP32.exp_bits - 1)
        number = Cat(Mux(overflows, FP32.overflow_code, result[: FP32.magnitude_bits]), sign.now)
        vanishes = zero.now | (~infinite.now & (exponent <= 0))
        word = pipe.hold("y", Mux(nan.now, FP32.magnitude_mask, Mux(vanishes, 0, number)))
        pipe.cut()

        m.d.comb += self.y.eq(word.now)
        pipe.finish(self.latency)


class RowScaling(Block):
    """Each row arrives as its state, and then as pieces of `lanes` numbers up to the one marked `last`."""

    i: stream.Interface
    o: stream.Interface

    def __init__(self, lanes: int, fpga: bool) -> None:
        self._fpga, self._numbers = fpga, data.ArrayLayout(SCORE, lanes)
        given = {"data": max(self._numbers.size, STATE.size), "is_state": 1, "divides": 1, "last": 1}
        super().__init__({"i": In(stream_of(given)), "o": Out(stream_of({"data": self._numbers.size}))})

    def build(self, m: Module) -> None:
        given, state = self.i.payload, STATE(self.i.p.data[: STATE.size])
        total = state.total.shift_left(const.SUM_BITS - const.RUNNING_SUM_FRACTION_BITS)
        tag = data.StructLayout({"correction": 32, "divides": 1, "empty": 1})
        m.submodules.reciprocal = reciprocal = Reciprocal(len(total), tag, self._fpga)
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
        lanes = [Multiplier(self._fpga) for _ in pieces.o.p.numbers]
        for n, (lane, x) in enumerate(zip(lanes, pieces.o.p.numbers, strict=True)):
            m.submodules[f"lane{n}"] = lane
            m.d.comb += [lane.advance.eq(pipe.advance), lane.x.eq(x), lane.factor.eq(factors.o.payload)]
        pipe.cut(Multiplier.latency)
        m.d.comb += self.o.p.data.eq(Cat(lane.y for lane in lanes))
        pipe.finish(Multiplier.latency)
