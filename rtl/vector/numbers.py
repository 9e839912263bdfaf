"""What the parts of the vector unit share: FP32 without subnormals, and its one rounding."""

from amaranth.hdl import Cat, Mux, Value
from amaranth.lib import data

from bwgmma.model.formats import FP32
from bwgmma.rtl.lib.adder import split_increment
from bwgmma.rtl.lib.formats import float_layout
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.pipeline import Pipeline
from bwgmma.rtl.lib.rounder import rounds_up_to_even

NUMBER = float_layout(FP32)
ONE = FP32.bias << FP32.frac_bits
FIELD_BITS = FP32.exp_bits + 2  # An exponent field with a sign, and room to overflow.


def numbers(lanes: int) -> data.ArrayLayout:
    return data.ArrayLayout(NUMBER, lanes)


def flushed_significand(x: data.View) -> Value:
    return Mux(x.exp.any(), Cat(x.frac, 1), 0)


class Rounded:
    """A number to nearest even, over a cut. `bits` are a guard bit and the fraction."""

    def __init__(self, pipe: Pipeline, bits: Value, sticky: Value, field: Value) -> None:
        self._up = pipe.hold("up", rounds_up_to_even(bits[1], bits[0], sticky))
        self._sum = split_increment(pipe, "rounded", named(pipe.m, "unrounded", Cat(bits[1:], field[:FIELD_BITS])))

    def word(self, *, sign: Value, zero: Value, infinite: Value, nan: Value) -> Value:
        """For the next stage. Of the three flags, `nan` counts most and `infinite` least."""
        result = self._sum.join(self._up.now)
        exponent = result[FP32.frac_bits :].as_signed()
        overflows = infinite | (exponent >= 2**FP32.exp_bits - 1)
        number = Cat(Mux(overflows, FP32.overflow_code, result[: FP32.magnitude_bits]), sign)
        return Mux(nan, FP32.magnitude_mask, Mux(zero | (~infinite & (exponent <= 0)), 0, number))
