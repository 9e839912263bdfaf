"""The rounding decisions, and the one rounder into narrow formats, which the converter and softmax share."""

from collections.abc import Sequence

from amaranth.hdl import Cat, Const, Mux, Value, signed

from bwgmma.model.formats import FP32, Format
from bwgmma.rtl.lib.formats import per_format
from bwgmma.rtl.lib.logic import clamp, named, shift_right_sticky
from bwgmma.rtl.lib.pipeline import Pipeline


def rounds_up_to_even(last: Value, guard: Value, sticky: Value) -> Value:
    """Whether a truncated number gains a step. `guard` is the first bit cut off, and `sticky` any later one."""
    return guard & (sticky | last)


def rounds_up_to_odd(last: Value, guard: Value, sticky: Value) -> Value:
    """An inexact result gets a last bit of 1, so that a later, coarser rounding is as good as a single one."""
    return (guard | sticky) & ~last


class Truncated:
    """A magnitude cut at the last place of a format chosen at run time, and held for a later stage.

    The value is `significand * 2^exponent`, with the point below the significand's top bit. That bit is 1
    unless the value is below FP32's normal range. It makes one optional cut.
    """

    def __init__(
        self, pipe: Pipeline, significand: Value, exponent: Value, formats: Sequence[Format], code: Value
    ) -> None:
        m = pipe.m
        most = max(fmt.frac_bits for fmt in formats)
        spread = most - min(fmt.frac_bits for fmt in formats)
        field = named(m, "field", exponent + per_format(code, formats, lambda fmt: fmt.bias))
        reaches_fp32 = any(fmt.min_exponent == FP32.min_exponent for fmt in formats)
        subnormal = named(m, "subnormal", (field < 1) | (~significand[-1] & reaches_fp32))

        # Formats with fewer fraction bits shift further, so that all have their last place at one wire.
        padded = Cat(Const(0, max(spread, most + 2 - len(significand))), significand)
        narrower = per_format(code, formats, lambda fmt: most - fmt.frac_bits)
        below = per_format(code, formats, lambda fmt: Const(most - fmt.frac_bits + fmt.min_exponent, signed(9)))
        underflow = clamp(named(m, "underflow", below - exponent), len(padded).bit_length())
        distance, unaligned = pipe.hold("distance", Mux(subnormal, underflow, narrower)), pipe.hold("padded", padded)
        biased, target = pipe.hold("biased", Mux(subnormal, 0, field[:-1])), pipe.hold("target", code)
        pipe.optional_cut()

        aligned, lost = shift_right_sticky(m, "aligned", unaligned.now, distance.now)
        steps, exponent_field, code = aligned[-most - 1 :], biased.now, target.now
        # Fraction and exponent lie as in the code, so an increment carries from subnormal to normal, and to overflow.
        self.magnitude = pipe.hold(
            "truncated",
            per_format(code, formats, lambda fmt: Cat(steps[: fmt.frac_bits], exponent_field[: fmt.exp_bits])),
        )
        self.too_large = pipe.hold(
            "too_large", per_format(code, formats, lambda fmt: exponent_field[fmt.exp_bits :].any())
        )
        self.remainder = pipe.hold("remainder", aligned[: -most - 1])  # In steps of the format, below 1.
        self._guard = pipe.hold("guard", self.remainder.now[-1])
        self._sticky = pipe.hold("sticky", lost | self.remainder.now[:-1].any())

    def odd_is_up(self) -> Value:
        return rounds_up_to_odd(self.magnitude.now[0], self._guard.now, self._sticky.now)

    def nearest_even_is_up(self) -> Value:
        return rounds_up_to_even(self.magnitude.now[0], self._guard.now, self._sticky.now)
