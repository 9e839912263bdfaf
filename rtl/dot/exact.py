"""32 products and C, summed exactly and rounded once, in seven stages.

Each stage is a method, and what it hands on is a record. The widths in the docstrings are those for E4M3.
"""

from typing import NamedTuple

from amaranth.hdl import Cat, Const, Module, Mux, Value
from amaranth.lib import data

from bwgmma.model.config import DotConfig
from bwgmma.model.formats import FP16, FP32, Format
from bwgmma.rtl.dot.datapath import ADDEND, INFINITY, NAN, FloatDatapath, accumulates_in_fp16
from bwgmma.rtl.dot.frame import PRECISION_BITS, Frame, addend_shift, align_addend, place, sign_correction
from bwgmma.rtl.lib import formats, logic
from bwgmma.rtl.lib.adder import SplitCount, SplitSum, split_increment
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.pipeline import Held, Pipeline
from bwgmma.rtl.lib.rounder import rounds_up_to_even, rounds_up_to_odd
from bwgmma.rtl.lib.style import optional_stages, present_style

ROWS_AT_CUT = 7  # Fewer rows would save flops, but need another level of adders behind the shifters.
ADDER_BLOCK_BITS = 4  # Short, because the blocks share their stage with the rest of the tree.
FINE_SHIFT_BITS = 3


class Sideband(NamedTuple):
    """What travels beside the sum, for the special cases and the rounding."""

    c: Held
    nan: Held
    to_odd: Held


class Products(NamedTuple):
    significands: list[Held]  # Ones' complements, without their sign bits.
    exponents: list[Held]
    negative: Held


class PartialSums(NamedTuple):
    rows: list[Held]
    negatives: Held  # How many products are negative.
    c_shift: Held


class Sum(NamedTuple):
    """The window in two parts. Only C reaches the lower one."""

    upper: SplitSum
    lower: Held
    signs_agree: Held


class Unnormalised(NamedTuple):
    window: Held  # Two's complement, without its sign bit.
    flipped: Held  # The sign bit: the result's sign is not C's.
    zeros: Held
    keep_c: Held
    plus_zero: Held


class Unrounded(NamedTuple):
    magnitude: SplitSum
    increment: Held
    sign: Held


class ExactDatapath(FloatDatapath):
    """All signs are taken relative to C's, so that C, the widest term, is never negated."""

    def __init__(self, config: DotConfig, formats: tuple[Format, ...]) -> None:
        super().__init__(config, formats)
        self.style = present_style()
        self.cuts = 6 + SplitSum.join_stages() + optional_stages(6)
        smallest_step = self.operands.min_exponent - max(fmt.frac_bits for fmt in formats)
        self._frame = Frame(low=2 * smallest_step, high=2 * (self.operands.max_exponent + 1))

    def compute(self, pipe: Pipeline, a: data.View, b: data.View, request: data.View) -> Value:
        products, side = self._multiply(pipe, a, b, request)
        pipe.cut()
        partial = self._align_and_compress(pipe, products, side)
        pipe.cut()
        total = self._add_c(pipe, partial, side)
        pipe.cut()
        upper = self._propagate_carries(pipe, total)
        pipe.cut(SplitSum.join_stages())
        found = self._find_leading_one(pipe, upper, total, side)
        pipe.cut()
        unrounded = self._normalise(pipe, found, side)
        pipe.cut()
        d = self._round(pipe, unrounded)
        pipe.cut()
        return d.now

    def _multiply(self, pipe: Pipeline, a: data.View, b: data.View, request: data.View) -> tuple[Products, Sideband]:
        """Stage 1. Significands of 4 bits give products of 8, and exponent fields of 4 bits give sums of 5.

        A negative product is only inverted. The 1 that each one lacks is counted, and added once in stage 3.
        """
        m, operands = pipe.m, self.operands
        to_odd, given = self._addend(pipe, request)
        inputs = [pipe.hold(name, each) for name, each in (("a", a), ("b", b), ("given", given))]
        pipe.optional_cut()

        a, b, given = (each.now for each in inputs)
        flags = operands.flags(m, a, b, given)
        nan, negative = pipe.hold("nan", flags.nan), pipe.hold("negative", flags.negative)
        # An infinite product takes C's place, and so leaves by the path of a C that is far above the rest.
        c = pipe.hold("c", ADDEND(Mux(flags.infinite, Cat(Const(INFINITY), flags.infinite_sign), given)))
        products = Products([], [], negative)
        for k, (x, y) in enumerate(zip(operands.lanes(a), operands.lanes(b), strict=True)):
            bits = logic.invert_if(negative.now[k], named(m, f"p{k}_magnitude", x.sig * y.sig))
            products.significands.append(pipe.hold(f"p{k}_bits", bits))
            products.exponents.append(pipe.hold(f"p{k}_exp", x.exp + y.exp))
        return products, Sideband(c, nan, to_odd)

    def _addend(self, pipe: Pipeline, request: data.View) -> tuple[Held, data.View]:
        """Whether the result is for FP16, and C as FP32."""
        to_odd, given = pipe.hold("to_odd", accumulates_in_fp16(self.config, request)), ADDEND(request.c)
        if FP16 in self.config.accumulators:
            given = ADDEND(named(pipe.m, "addend", Mux(to_odd.now, _widened(pipe.m, request.c), given)))
        return to_odd, given

    def _align_and_compress(self, pipe: Pipeline, products: Products, side: Sideband) -> PartialSums:
        """Stage 2. Each product moves to its place in a frame of 36 bits, and full adders make 7 rows of the 32.

        Every product is a multiple of 2^-18 and less than 2^18, so the frame loses nothing. A shift depends on its own
        product alone: there is no search for the largest exponent.
        """
        m, frame, negative = pipe.m, self._frame, products.negative
        rows = [
            place(m, f"p{k}", frame, bits.now, exponent.now, negative.now[k])
            for k, (bits, exponent) in enumerate(zip(products.significands, products.exponents, strict=True))
        ]
        placed = [pipe.hold(f"p{k}_row", row) for k, row in enumerate(rows)]
        count = SplitCount(pipe, "negative", list(negative.now))
        pipe.optional_cut()

        rows = logic.carry_save(m, "early", [row.now for row in placed], down_to=ROWS_AT_CUT, width=frame.upper_bits)
        return PartialSums(
            rows=[pipe.hold(f"partial{n}", row) for n, row in enumerate(rows)],
            negatives=pipe.hold("negatives", count.join()),
            c_shift=pipe.hold("c_shift", addend_shift(m, frame, side.c.now)),
        )

    def _add_c(self, pipe: Pipeline, partial: PartialSums, side: Sideband) -> Sum:
        """Stage 3. C moves into a window around the frame, the rows become two, and their addition starts.

        The adder has 68 bits: the frame's 36, 5 for the carries of 32 products, 25 for the highest C that they can
        still change, a carry and a sign. The window's 26 bits below the frame hold only C, and need no adder.
        """
        m, frame = pipe.m, self._frame
        c_window = align_addend(m, frame, side.c.now, partial.c_shift.now)
        lower = pipe.hold("lower", c_window[: frame.lower_bits])
        rows = logic.carry_save(m, "late", [row.now for row in partial.rows], down_to=2, width=frame.upper_bits)
        rows += [sign_correction(frame, partial.negatives.now), c_window[frame.lower_bits :]]
        last_four = [pipe.hold(f"term{n}", row) for n, row in enumerate(rows[::-1])]
        pipe.optional_cut()

        rows = logic.carry_save(m, "with_c", [row.now for row in last_four], down_to=2, width=frame.upper_bits)
        upper = SplitSum(pipe, "total", rows[0], rows[1], width=frame.upper_bits, block=ADDER_BLOCK_BITS)
        return Sum(upper, lower, pipe.hold("signs_agree", partial.negatives.now == 0))

    def _propagate_carries(self, pipe: Pipeline, total: Sum) -> Held:
        """Stage 4. The carries cross the adder's 17 blocks of 4 bits. Now the sum is exact, in two's complement."""
        return pipe.hold("upper", total.upper.join())

    def _find_leading_one(self, pipe: Pipeline, upper: Held, total: Sum, side: Sideband) -> Unnormalised:
        """Stage 5. Counts the leading sign bits of the window's 93, and finds the results that are C or +0.

        A negative sum is inverted for the count, not negated, which would take a second adder. The rounding's
        increment supplies the missing 1, and its carry mends the exponent of a power of two.
        """
        m, frame, c, lower = pipe.m, self._frame, side.c, total.lower
        flipped = pipe.hold("flipped", upper.now[-1])
        window = pipe.hold("window", Cat(lower.now, upper.now[:-1]))
        magnitude = pipe.hold("magnitude", logic.invert_if(flipped.now, window.now))
        upper_empty = pipe.hold("upper_empty", upper.now == 0)
        pipe.optional_cut()

        zeros = pipe.hold("zeros", logic.leading_zeros(m, "lead", magnitude.now))
        # A C below the frame stays whole if the products cancel, although the window has lost its low bits.
        c_alone = upper_empty.now & (c.now.exp < frame.low + FP32.bias)
        keep_c = pipe.hold("keep_c", c_alone | (c.now.exp >= frame.top + FP32.bias))
        # Terms of one sign can only sum to zero if each is zero; then the result is C, with its sign.
        plus_zero = pipe.hold("plus_zero", upper_empty.now & (lower.now == 0) & ~total.signs_agree.now)
        return Unnormalised(window, flipped, zeros, keep_c, plus_zero)

    def _normalise(self, pipe: Pipeline, found: Unnormalised, side: Sideband) -> Unrounded:
        """Stage 6. One shift leaves 24 bits, a guard bit and a sticky bit, and decides the rounding.

        The window lies well inside FP32's normal range, so a computed result never overflows and is never subnormal.
        """
        m, c, flipped = pipe.m, side.c, found.flipped
        leading, sticky = _shifted_to_top(pipe, found.window.now, found.zeros)
        guard, fraction = leading[0], leading[1:-1]
        round_up = rounds_up_to_even(fraction[0], guard, sticky)
        if FP16 in self.config.accumulators:
            round_up = Mux(side.to_odd.now, rounds_up_to_odd(fraction[0], guard, sticky), round_up)
        exponent = (self._frame.top + FP32.bias - found.zeros.now)[: FP32.exp_bits]
        computed = Cat(logic.invert_if(flipped.now, fraction), exponent, c.now.sign ^ flipped.now)
        special = Mux(side.nan.now, NAN, Mux(found.plus_zero.now, 0, c.now))
        is_special = named(m, "is_special", side.nan.now | found.plus_zero.now | found.keep_c.now)
        unrounded = named(m, "unrounded", Mux(is_special, special, computed))
        sign = pipe.hold("sign", unrounded[-1])
        magnitude = split_increment(pipe, "rounded", unrounded[:-1])
        # Two's complement rounds like a magnitude; negating afterwards inverts the bits and the increment.
        return Unrounded(magnitude, pipe.hold("increment", (round_up ^ flipped.now) & ~is_special), sign)

    def _round(self, pipe: Pipeline, unrounded: Unrounded) -> Held:
        """Stage 7. One increment runs over fraction and exponent, 31 bits, so a carry needs no second shift."""
        return pipe.hold("d", Cat(unrounded.magnitude.join(unrounded.increment.now), unrounded.sign.now))


def _shifted_to_top(pipe: Pipeline, window: Value, zeros: Held) -> tuple[Value, Value]:
    """The significand with a guard bit, and the sticky bit."""
    m, keep = pipe.m, PRECISION_BITS + 1
    bits, lost = logic.shift_left_sticky(m, "normal", window, zeros.now, keep, leave=FINE_SHIFT_BITS)
    coarse, coarse_sticky = pipe.hold("coarse", bits), pipe.hold("coarse_sticky", lost)
    pipe.optional_cut()

    bits, lost = logic.shift_left_sticky(m, "normal", coarse.now, zeros.now[:FINE_SHIFT_BITS], keep)
    leading, sticky = pipe.hold("leading", bits), pipe.hold("sticky", coarse_sticky.now | lost)
    pipe.optional_cut()
    return leading.now, sticky.now


def _widened(m: Module, word: Value) -> Value:
    """The FP16 number in a word's low half, as FP32."""
    half = formats.element(word, FP16)
    bits = named(m, "half_bits", formats.significand(half))
    zeros = logic.leading_zeros(m, "half_lead", bits)
    exponent = (formats.nominal_exponent(half) + (FP32.bias - FP16.bias) - zeros)[: FP32.exp_bits]
    field = Mux(half.exp.all(), 2**FP32.exp_bits - 1, Mux(bits.any(), exponent, 0))
    return Cat(Const(0, FP32.frac_bits - FP16.frac_bits), (bits << zeros)[: FP16.frac_bits], field, half.sign)
