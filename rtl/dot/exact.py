"""32 products and C, summed exactly and rounded once."""

from functools import reduce
from operator import add

from amaranth.hdl import Cat, Const, Module, Mux, Value
from amaranth.lib import data

from bwgmma.model.config import DotConfig
from bwgmma.model.formats import FP16, FP32, Format
from bwgmma.rtl import formats, logic
from bwgmma.rtl.adder import SplitSum
from bwgmma.rtl.dot.datapath import ADDEND, INFINITY, NAN, FloatDatapath, accumulates_in_fp16
from bwgmma.rtl.dot.frame import PRECISION_BITS, Frame, addend_shift, align_addend, place, sign_correction
from bwgmma.rtl.logic import named
from bwgmma.rtl.pipeline import Held, Pipeline

ROWS_AT_CUT = 7
ADDER_BLOCK_BITS = 4
FINE_SHIFT_BITS = 3


class ExactDatapath(FloatDatapath):
    """All signs are taken relative to C's, so that C is never negated."""

    def __init__(self, config: DotConfig, formats: tuple[Format, ...]) -> None:
        super().__init__(config, formats)
        self.fpga = config.fpga
        self.cuts = 12 if config.fpga else 7

    def compute(self, pipe: Pipeline, a: data.View, b: data.View, request: data.View) -> Value:
        m, operands = pipe.m, self.operands
        step = operands.min_exponent - max(fmt.frac_bits for fmt in self.formats)
        frame = Frame(low=2 * step, high=2 * (operands.max_exponent + 1))
        to_odd = pipe.hold("to_odd", accumulates_in_fp16(self.config, request))
        given = ADDEND(request.c)
        if FP16 in self.config.accumulators:
            given = ADDEND(named(m, "addend", Mux(to_odd.now, _widened(m, request.c), given)))
        inputs = [pipe.hold(name, each) for name, each in (("a", a), ("b", b), ("given", given))]
        pipe.fpga_cut()

        a, b, given = (each.now for each in inputs)
        flags = operands.flags(m, a, b, given)
        nan, negative = pipe.hold("nan", flags.nan), pipe.hold("negative", flags.negative)
        # An infinite product takes C's place, and so leaves by the path of a C that is far above the rest.
        c = pipe.hold("c", ADDEND(Mux(flags.infinite, Cat(Const(INFINITY), flags.infinite_sign), given)))
        terms = []
        for k, (x, y) in enumerate(zip(operands.lanes(a), operands.lanes(b), strict=True)):
            bits = logic.invert_if(negative.now[k], named(m, f"p{k}_magnitude", x.sig * y.sig))
            terms.append((pipe.hold(f"p{k}_bits", bits), pipe.hold(f"p{k}_exp", x.exp + y.exp)))
        pipe.cut()

        rows = [place(m, f"p{k}", frame, bits.now, exp.now, negative.now[k]) for k, (bits, exp) in enumerate(terms)]
        placed = [pipe.hold(f"p{k}_row", row) for k, row in enumerate(rows)]
        signs, counted = list(negative.now), len(rows) // (4 if pipe.fpga else 1)
        counts = [
            pipe.hold(f"count{k}", logic.count_ones(m, f"negative{k}_count", signs[k : k + counted]))
            for k in range(0, len(signs), counted)
        ]
        pipe.fpga_cut()

        rows = logic.carry_save(m, "early", [row.now for row in placed], down_to=ROWS_AT_CUT, width=frame.upper_bits)
        partial = [pipe.hold(f"partial{n}", row) for n, row in enumerate(rows)]
        negatives = pipe.hold("negatives", reduce(add, (count.now for count in counts))[: len(signs).bit_length()])
        c_shift = pipe.hold("c_shift", addend_shift(m, frame, c.now))
        pipe.cut()

        c_window = align_addend(m, frame, c.now, c_shift.now)
        lower = pipe.hold("lower", c_window[: frame.lower_bits])
        rows = logic.carry_save(m, "late", [row.now for row in partial], down_to=2, width=frame.upper_bits)
        rows += [sign_correction(frame, negatives.now), c_window[frame.lower_bits :]]
        last_four = [pipe.hold(f"term{n}", row) for n, row in enumerate(rows[::-1])]
        pipe.fpga_cut()

        rows = logic.carry_save(m, "with_c", [row.now for row in last_four], down_to=2, width=frame.upper_bits)
        total = SplitSum(pipe, "total", rows[0], rows[1], width=frame.upper_bits, block=ADDER_BLOCK_BITS)
        signs_agree = pipe.hold("signs_agree", negatives.now == 0)
        pipe.cut()

        upper = pipe.hold("upper", total.join())
        pipe.cut(not pipe.fpga)  # A carry chain leaves nothing to join.

        flipped = pipe.hold("flipped", upper.now[-1])
        window = pipe.hold("window", Cat(lower.now, upper.now[:-1]))
        magnitude = pipe.hold("magnitude", logic.invert_if(flipped.now, window.now))
        upper_empty = pipe.hold("upper_empty", upper.now == 0)
        pipe.fpga_cut()

        zeros = pipe.hold("zeros", logic.leading_zeros(m, "lead", magnitude.now))
        # A C below the frame stays whole if the products cancel, although the window has lost its low bits.
        c_alone = upper_empty.now & (c.now.exp < frame.low + FP32.bias)
        keep_c = pipe.hold("keep_c", c_alone | (c.now.exp >= frame.top + FP32.bias))
        # Terms of one sign can only sum to zero if each is zero; then the result is C, with its sign.
        plus_zero = pipe.hold("plus_zero", upper_empty.now & (lower.now == 0) & ~signs_agree.now)
        pipe.cut()

        leading, sticky = _normalised(pipe, window.now, zeros)
        guard, fraction = leading[0], leading[1:-1]
        round_up = guard & (sticky | fraction[0])
        if FP16 in self.config.accumulators:
            round_up = Mux(to_odd.now, (guard | sticky) & ~fraction[0], round_up)
        exponent = (frame.top + FP32.bias - zeros.now)[: FP32.exp_bits]
        computed = Cat(logic.invert_if(flipped.now, fraction), exponent, c.now.sign ^ flipped.now)
        special = Mux(nan.now, NAN, Mux(plus_zero.now, 0, c.now))
        is_special = named(m, "is_special", nan.now | plus_zero.now | keep_c.now)
        unrounded = named(m, "unrounded", Mux(is_special, special, computed))
        sign = pipe.hold("sign", unrounded[-1])
        rounded = SplitSum(pipe, "rounded", unrounded[:-1], Const(0, 0), width=FP32.magnitude_bits, block=11)
        # Two's complement rounds like a magnitude; negating afterwards inverts the bits and the increment.
        increment = pipe.hold("increment", (round_up ^ flipped.now) & ~is_special)
        pipe.cut()

        d = pipe.hold("d", Cat(rounded.join(increment.now), sign.now))
        pipe.cut()
        return d.now


def _normalised(pipe: Pipeline, window: Value, zeros: Held) -> tuple[Value, Value]:
    """The significand with a guard bit, and the sticky bit."""
    m, keep = pipe.m, PRECISION_BITS + 1
    bits, lost = logic.shift_left_sticky(m, "normal", window, zeros.now, keep, leave=FINE_SHIFT_BITS)
    coarse, coarse_sticky = pipe.hold("coarse", bits), pipe.hold("coarse_sticky", lost)
    pipe.fpga_cut()

    bits, lost = logic.shift_left_sticky(m, "normal", coarse.now, zeros.now[:FINE_SHIFT_BITS], keep)
    leading, sticky = pipe.hold("leading", bits), pipe.hold("sticky", coarse_sticky.now | lost)
    pipe.fpga_cut()
    return leading.now, sticky.now


def _widened(m: Module, word: Value) -> Value:
    """The FP16 number in a word's low half, as FP32."""
    half = formats.element(word, FP16)
    bits = named(m, "half_bits", formats.significand(half))
    zeros = logic.leading_zeros(m, "half_lead", bits)
    exponent = (formats.nominal_exponent(half) + (FP32.bias - FP16.bias) - zeros)[: FP32.exp_bits]
    field = Mux(half.exp.all(), 2**FP32.exp_bits - 1, Mux(bits.any(), exponent, 0))
    return Cat(Const(0, FP32.frac_bits - FP16.frac_bits), (bits << zeros)[: FP16.frac_bits], field, half.sign)
