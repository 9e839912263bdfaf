"""Any source format, times a power of two, as FP32: what the rounding lanes read."""

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib.wiring import In, Out

from bwgmma.model.formats import FP32, PORT_CODE_BITS, SCALE_BIAS, SCALE_BITS, Format
from bwgmma.rtl.lib import formats, logic
from bwgmma.rtl.lib.adder import split_increment
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.pipeline import Pipeline
from bwgmma.rtl.lib.rounder import Truncated
from bwgmma.rtl.lib.style import Style


class ScaleLane(Block):
    """Exact unless the result leaves FP32's normal range. Then it rounds to odd, or with `final` to nearest.

    A finite source stays finite unless `may_overflow`.
    """

    only_style = Style.ASIC
    latency = 4
    advance: Signal
    x: Signal
    source: Signal
    scale: Signal
    multiply: Signal
    final: Signal
    may_overflow: Signal
    y: Signal

    def __init__(self, sources: tuple[Format, ...]) -> None:
        self._sources = sources
        flags = {name: In(1) for name in ("advance", "multiply", "final", "may_overflow")}
        numbers = {"x": In(FP32.bits), "source": In(PORT_CODE_BITS), "scale": In(SCALE_BITS), "y": Out(FP32.bits)}
        super().__init__(flags | numbers)

    def build(self, m: Module) -> None:
        pipe = Pipeline(m, self.advance)
        numbers = {fmt: formats.element(self.x, fmt) for fmt in self._sources}

        def read(name: str, part: formats.Part) -> Value:
            return named(m, name, formats.per_format(self.source, self._sources, lambda fmt: part(numbers[fmt], fmt)))

        bits = pipe.hold(
            "bits",
            read("significand", lambda x, fmt: formats.significand(x).shift_left(FP32.frac_bits - fmt.frac_bits)),
        )
        nominal = pipe.hold("nominal", read("source_exponent", lambda x, fmt: formats.nominal_exponent(x) - fmt.bias))
        sign = pipe.hold("sign", read("source_sign", lambda x, _: x.sign.any()))
        nan = pipe.hold("nan", read("source_nan", formats.is_nan) | self.scale.all())
        infinite = pipe.hold("infinite", read("source_infinite", formats.is_infinite))
        power = pipe.hold("power", Mux(self.multiply, self.scale - SCALE_BIAS, SCALE_BIAS - self.scale))
        final, may_overflow = pipe.hold("final", self.final), pipe.hold("may_overflow", self.may_overflow)
        zeros = pipe.hold("zeros", logic.leading_zeros(m, "lead", bits.now))
        pipe.cut()

        normal = pipe.hold("normal", (bits.now << zeros.now)[: len(bits.now)])
        exponent = pipe.hold("exponent", nominal.now + power.now - zeros.now)
        pipe.cut()

        cut = Truncated(pipe, normal.now, exponent.now, [FP32], Const(0))
        pipe.cut()

        truncated = cut.magnitude.now
        overflows = cut.too_large.now | truncated[FP32.frac_bits :].all()
        is_special = named(m, "is_special", nan.now | infinite.now | overflows)
        limit = Mux(infinite.now | may_overflow.now, FP32.overflow_code, FP32.largest_code)
        unrounded = Mux(is_special, Mux(nan.now, FP32.magnitude_mask, limit), truncated)
        up = Mux(final.now, cut.nearest_even_is_up(), cut.odd_is_up())
        increment = pipe.hold("increment", up & ~is_special)
        rounded = split_increment(pipe, "rounded", named(m, "unrounded", unrounded))
        pipe.cut()

        m.d.comb += self.y.eq(Cat(rounded.join(increment.now), sign.now))
        pipe.finish(self.latency)
