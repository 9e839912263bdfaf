"""The sum of a row's weights, and its reciprocal."""

from typing import Any

from amaranth.hdl import Module, Mux, Signal
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model import softmax_constants as const
from bwgmma.rtl.lib import logic
from bwgmma.rtl.lib.adder import SplitSum
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.pipeline import StreamPipeline
from bwgmma.rtl.lib.streams import stream_of
from bwgmma.rtl.lib.style import optional_stages
from bwgmma.rtl.softmax.curve import Interpolator
from bwgmma.rtl.softmax.layouts import WEIGHT


class RowSum(Block):
    """One output a row: its weights' sum in fixed point, and its last transfer's tag.

    Each weight is truncated by itself, so the sum does not depend on the order or the number of lanes.
    """

    latency = 4
    i: stream.Interface
    o: stream.Interface

    def __init__(self, lanes: int, max_row: int, tag: Any) -> None:
        self.width = const.SUM_BITS + max_row.bit_length()
        super().__init__(
            {
                "i": In(stream_of({"weights": data.ArrayLayout(WEIGHT, lanes), "last": 1, "tag": tag})),
                "o": Out(stream_of({"total": self.width, "tag": tag})),
            }
        )

    def build(self, m: Module) -> None:
        pipe = StreamPipeline(m, self.i, self.o)
        last, tag = pipe.hold("last", self.i.p.last), pipe.hold("tag", self.i.p.tag)
        terms = [
            named(
                m, f"term{n}", weight.mantissa.shift_left(const.SUM_BITS - const.CURVE_OUT_BITS) >> weight.right_shift
            )
            for n, weight in enumerate(self.i.p.weights)
        ]
        rows = logic.carry_save(m, "lanes", terms, down_to=2, width=self.width)
        partial = [pipe.hold(f"partial{n}", row) for n, row in enumerate(rows)]
        pipe.cut()

        # The running sum stays in carry-save form, so that the loop holds no carry chain.
        running = [Signal(self.width, name=f"running{n}", reset_less=True) for n in range(2)]
        starts_row = Signal(init=1)
        kept = [named(m, f"kept{n}", Mux(starts_row, 0, row)) for n, row in enumerate(running)]
        rows = logic.carry_save(m, "row", [*(row.now for row in partial), *kept], down_to=2, width=self.width)
        for register, row in zip(running, rows, strict=True):
            pipe.load(register, row, when=pipe.valid.now)
        pipe.load(starts_row, last.now, when=pipe.valid.now)
        pipe.keep_if(last.now)
        pipe.cut()

        blocks = SplitSum(pipe, "total", running[0], running[1], width=self.width, block=13)
        pipe.cut()

        total = pipe.hold("total", blocks.join())
        pipe.cut()

        m.d.comb += [self.o.p.total.eq(total.now), self.o.p.tag.eq(tag.now)]
        pipe.finish(self.latency)


class Reciprocal(Block):
    """`1 / total` for a fixed-point total of at least 1; less gives an arbitrary result."""

    i: stream.Interface
    o: stream.Interface

    def __init__(self, width: int, tag: Any) -> None:
        self.latency = 1 + optional_stages() + Interpolator.latency
        super().__init__(
            {"i": In(stream_of({"total": width, "tag": tag})), "o": Out(stream_of({"inverse": WEIGHT, "tag": tag}))}
        )

    def build(self, m: Module) -> None:
        pipe = StreamPipeline(m, self.i, self.o)
        tag = pipe.hold("tag", self.i.p.tag)
        total = pipe.hold("total", self.i.p.total[const.SUM_BITS - const.CURVE_IN_BITS :])
        whole = total.now[const.CURVE_IN_BITS :]
        zeros = pipe.hold("zeros", logic.leading_zeros(m, "lead", whole))
        pipe.optional_cut()

        normal, _ = logic.shift_left_sticky(m, "normal", total.now, zeros.now, const.CURVE_IN_BITS + 1)
        fraction = pipe.hold("fraction", normal[:-1])
        right_shift = pipe.hold("right_shift", (len(whole) - 1 - zeros.now)[: len(zeros.now)])
        pipe.cut()

        m.submodules.curve = curve = Interpolator(const.RECIPROCAL)
        m.d.comb += [curve.advance.eq(pipe.advance), curve.x.eq(fraction.now)]
        pipe.cut(Interpolator.latency)

        m.d.comb += [
            self.o.p.inverse.mantissa.eq(curve.y),
            self.o.p.inverse.right_shift.eq(right_shift.now),
            self.o.p.tag.eq(tag.now),
        ]
        pipe.finish(self.latency)
