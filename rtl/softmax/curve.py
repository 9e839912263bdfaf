"""A smooth function from a small table and one multiplication."""

from itertools import pairwise

from amaranth.hdl import Cat, Const, Module, Signal
from amaranth.lib.wiring import In, Out

from bwgmma.model.softmax_constants import CURVE_IN_BITS, Curve
from bwgmma.rtl.lib.adder import split_product
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named, select
from bwgmma.rtl.lib.pipeline import Pipeline
from bwgmma.rtl.softmax.layouts import MANTISSA_BITS


class Interpolator(Block):
    """The curve at the fraction `x`. Exactly 1 at 0, and within 2^-15 of the function, relatively."""

    latency = 3
    advance: Signal
    x: Signal
    y: Signal

    def __init__(self, curve: Curve) -> None:
        self._curve = curve
        super().__init__({"advance": In(1), "x": In(CURVE_IN_BITS), "y": Out(MANTISSA_BITS)})

    def build(self, m: Module) -> None:
        pipe = Pipeline(m, self.advance)
        # Each entry holds its slope as well, which saves a second look-up and a subtraction.
        segments = [(knot, knot - following) for knot, following in pairwise(self._curve.knots)]
        fall_bits = max(fall for _, fall in segments).bit_length()
        table = [Cat(Const(knot, MANTISSA_BITS), Const(fall, fall_bits)) for knot, fall in segments]
        entry = named(m, "entry", select(self.x[-self._curve.index_bits :], table))
        knot, fall = pipe.hold("knot", entry[:MANTISSA_BITS]), pipe.hold("fall", entry[MANTISSA_BITS:])
        past = pipe.hold("past", self.x[: -self._curve.index_bits])
        pipe.cut()

        drop = split_product(pipe, "drop", fall.now, past.now)
        pipe.cut()

        y = pipe.hold("y", (knot.now - drop.join()[len(past.now) :])[:MANTISSA_BITS])
        pipe.cut()

        m.d.comb += self.y.eq(y.now)
        pipe.finish(self.latency)
