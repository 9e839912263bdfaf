"""Weights times a row's factor, rounded to the output format."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, signed
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model import softmax_constants as const
from bwgmma.model.formats import FP16, PORT_CODE_BITS, SOFTMAX_FORMATS
from bwgmma.rtl.lib.adder import split_product
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.pipeline import Pipeline, StreamPipeline
from bwgmma.rtl.lib.rounder import Truncated
from bwgmma.rtl.lib.streams import stream_of
from bwgmma.rtl.lib.style import optional_stages
from bwgmma.rtl.softmax.layouts import MANTISSA_BITS, WEIGHT

# mantissa * 2^exponent, with the mantissa in [1/2, 1].
FACTOR = data.StructLayout({"mantissa": MANTISSA_BITS, "exponent": signed(const.OUT_SCALE_BITS + 1)})


class ScalingLane(Block):
    """`weight * factor`, to nearest even. The factor is small enough for the format to hold it."""

    advance: Signal
    weight: data.View
    factor: data.View
    format: Signal
    code: Signal

    def __init__(self) -> None:
        self.latency = 4 + optional_stages(2)
        super().__init__(
            {
                "advance": In(1),
                "weight": In(WEIGHT),
                "factor": In(FACTOR),
                "format": In(PORT_CODE_BITS),
                "code": Out(FP16.bits),
            }
        )

    def build(self, m: Module) -> None:
        pipe = Pipeline(m, self.advance)
        fmt = pipe.hold("format", self.format)
        zero = pipe.hold("zero", self.weight.mantissa[-2:] == 0)
        product = split_product(pipe, "product", self.weight.mantissa, self.factor.mantissa)
        rough_exponent = pipe.hold("rough_exponent", self.factor.exponent - self.weight.right_shift)
        pipe.cut()

        top = pipe.hold("top", product.join()[2 * const.CURVE_OUT_BITS - const.PRODUCT_BITS :])
        pipe.optional_cut()

        # The product lies in [1/4, 1], so its leading one is in one of three places.
        bits = top.now[: const.PRODUCT_BITS + 1]
        zeros = named(m, "zeros", Mux(bits[-1], 0, Mux(bits[-2], 1, 2)))
        significand = pipe.hold("significand", (bits << zeros)[: len(bits)])
        exponent = pipe.hold("exponent", rough_exponent.now - zeros)
        pipe.cut()

        cut = Truncated(pipe, significand.now, exponent.now, SOFTMAX_FORMATS, fmt.now)
        pipe.cut()

        code = pipe.hold("code", Mux(zero.now, 0, (cut.magnitude.now + cut.nearest_even_is_up())[:-1]))
        pipe.cut()

        m.d.comb += self.code.eq(code.now)
        pipe.finish(self.latency)


class Scaling(Block):
    """One code a lane, each in the low bits of 16."""

    i: stream.Interface
    o: stream.Interface

    def __init__(self, lanes: int, tag: Any) -> None:
        self._lanes = [ScalingLane() for _ in range(lanes)]
        self.latency = self._lanes[0].latency
        weights = {"weights": data.ArrayLayout(WEIGHT, lanes), "factor": FACTOR, "format": PORT_CODE_BITS}
        super().__init__(
            {
                "i": In(stream_of({**weights, "tag": tag})),
                "o": Out(stream_of({"codes": data.ArrayLayout(FP16.bits, lanes), "tag": tag})),
            }
        )

    def build(self, m: Module) -> None:
        pipe = StreamPipeline(m, self.i, self.o)
        tag = pipe.hold("tag", self.i.p.tag)
        for n, (lane, weight) in enumerate(zip(self._lanes, self.i.p.weights, strict=True)):
            m.submodules[f"lane{n}"] = lane
            m.d.comb += [
                lane.advance.eq(pipe.advance),
                lane.weight.eq(weight),
                lane.factor.eq(self.i.p.factor),
                lane.format.eq(self.i.p.format),
            ]
        pipe.cut(self.latency)

        m.d.comb += [self.o.p.codes.eq(Cat(lane.code for lane in self._lanes)), self.o.p.tag.eq(tag.now)]
        pipe.finish(self.latency)
