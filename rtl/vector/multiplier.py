"""An FP32 multiplier."""

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import data
from amaranth.lib.wiring import In, Out

from bwgmma.model.formats import FP32
from bwgmma.rtl.lib import formats
from bwgmma.rtl.lib.adder import split_product
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.pipeline import Pipeline
from bwgmma.rtl.vector.numbers import NUMBER, Rounded

FACTOR = data.StructLayout({"value": NUMBER, "clears": 1})


class Multiplier(Block):
    """To nearest even. Subnormals count as zero, in and out, and zero is +0. `clears` gives +0 whatever `x` is."""

    latency = 4
    advance: Signal
    x: data.View
    factor: data.View
    y: Signal

    def __init__(self) -> None:
        super().__init__({"advance": In(1), "x": In(NUMBER), "factor": In(FACTOR), "y": Out(FP32.bits)})

    def build(self, m: Module) -> None:
        pipe = Pipeline(m, self.advance)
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
        rounded = Rounded(pipe, bits, sticky.now | (above_two & top.now[0]), field.now + above_two)
        pipe.cut()

        word = pipe.hold("y", rounded.word(sign=sign.now, zero=zero.now, infinite=infinite.now, nan=nan.now))
        pipe.cut()

        m.d.comb += self.y.eq(word.now)
        pipe.finish(self.latency)
