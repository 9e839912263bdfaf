"""The dot unit: 32 E4M3 products and an FP32 addend, summed exactly and rounded once."""

from amaranth.hdl import Cat, Const, Module, Mux, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.config import TILE_K
from bwgmma.model.formats import E4M3, FP32
from bwgmma.rtl import logic, products
from bwgmma.rtl.adder import SplitSum
from bwgmma.rtl.block import Block
from bwgmma.rtl.logic import named
from bwgmma.rtl.pipeline import Held, Pipeline

OPERANDS = data.ArrayLayout(logic.float_layout(E4M3), TILE_K)
ADDEND = logic.float_layout(FP32)

# The sum is formed in a fixed-point window. The constants are powers of two unless they end in BITS.
FRAME = products.Frame(E4M3)
PRECISION_BITS = FP32.frac_bits + 1
SUM_LIMIT = FRAME.low + FRAME.product_bits + (TILE_K - 1).bit_length()  # The products add up to less.
# From here up, the products are under half a step of C and leave it unchanged.
TOP = SUM_LIMIT + PRECISION_BITS + 1
# Beside a non-zero sum of products, C can only lose bits if it is below half of the frame's bit 0. The
# result then stays above that half, so its fraction, a guard bit and a sticky bit end here.
BOTTOM = FRAME.low - 1 - FP32.frac_bits - 2
LOWER_BITS = FRAME.low - BOTTOM  # Only C reaches these, so they pass no adder.
UPPER_BITS = TOP - FRAME.low + 2  # With a carry into 2^TOP, and a sign.
ROWS_AT_CUT = 7
ADDER_BLOCK_BITS = 4


class Dot(Block):
    """`d = c + sum(a[k] * b[k])`, profile `exact`. Free-running: one result a cycle, never stalled.

    All signs are taken relative to C's, so that C is never negated.
    """

    latency = 7
    i: stream.Interface
    o: stream.Interface

    def __init__(self) -> None:
        operands = data.StructLayout({"a": OPERANDS, "b": OPERANDS, "c": ADDEND})
        result = data.StructLayout({"d": FP32.bits})
        super().__init__(
            {
                "i": In(stream.Signature(operands, always_ready=True)),
                "o": Out(stream.Signature(result, always_ready=True)),
            }
        )

    def build(self, m: Module) -> None:
        pipe = Pipeline(m)
        valid = Held(pipe, "valid", self.i.valid, reset=True)
        a, b, c = self.i.p.a, self.i.p.b, pipe.hold("c", self.i.p.c)

        any_nan = Cat(Cat(code.frac, code.exp).all() for code in (*a, *b)).any()
        nan = pipe.hold("nan", any_nan | logic.is_nan(c.now))
        negative = pipe.hold("negative", Cat(x.sign ^ y.sign ^ c.now.sign for x, y in zip(a, b, strict=True)))
        terms = []
        for k in range(TILE_K):
            bits, exponent = products.multiply(m, f"p{k}", a[k], b[k], negative.now[k])
            terms.append((pipe.hold(f"p{k}_bits", bits), pipe.hold(f"p{k}_exp", exponent)))
        pipe.cut()

        rows = [
            products.place(m, f"p{k}", FRAME, bits.now, exponent.now, negative.now[k])
            for k, (bits, exponent) in enumerate(terms)
        ]
        rows = logic.carry_save(m, "early", rows, down_to=ROWS_AT_CUT, width=UPPER_BITS)
        partial = [pipe.hold(f"partial{n}", row) for n, row in enumerate(rows)]
        negatives = pipe.hold("negatives", logic.count_ones(m, "negative_count", list(negative.now)))
        c_shift = pipe.hold("c_shift", _addend_shift(m, c.now))
        pipe.cut()

        c_window = _align_addend(m, c.now, c_shift.now)
        lower = pipe.hold("lower", c_window[:LOWER_BITS])
        rows = logic.carry_save(m, "late", [row.now for row in partial], down_to=2, width=UPPER_BITS)
        rows += [_sign_correction(negatives.now), c_window[LOWER_BITS:]]
        rows = logic.carry_save(m, "with_c", rows[::-1], down_to=2, width=UPPER_BITS)
        total = SplitSum(pipe, "total", rows[0], rows[1], width=UPPER_BITS, block=ADDER_BLOCK_BITS)
        signs_agree = pipe.hold("signs_agree", negatives.now == 0)
        pipe.cut()

        upper = pipe.hold("upper", total.join())
        pipe.cut()

        flipped = pipe.hold("flipped", upper.now[-1])
        window = pipe.hold("window", Cat(lower.now, upper.now[:-1]))
        magnitude = named(m, "magnitude", logic.invert_if(flipped.now, window.now))
        zeros = pipe.hold("zeros", logic.leading_zeros(m, "lead", magnitude))
        upper_empty = named(m, "upper_empty", upper.now == 0)
        # A C below the frame stays whole if the products cancel, although the window has lost its low bits.
        c_alone = upper_empty & (c.now.exp < FRAME.low + FP32.bias)
        keep_c = pipe.hold("keep_c", c_alone | (c.now.exp >= TOP + FP32.bias))
        # Terms of one sign can only sum to zero if each is zero; then the result is C, with its sign.
        plus_zero = pipe.hold("plus_zero", upper_empty & (lower.now == 0) & ~signs_agree.now)
        pipe.cut()

        leading, sticky = logic.shift_left_sticky(m, "normal", window.now, zeros.now, PRECISION_BITS + 1)
        guard, fraction = leading[0], leading[1:-1]
        # Two's complement rounds like a magnitude; negating afterwards inverts the bits and the increment.
        round_up = (guard & (sticky | fraction[0])) ^ flipped.now
        exponent = (TOP + FP32.bias - zeros.now)[: FP32.exp_bits]
        computed = Cat(logic.invert_if(flipped.now, fraction), exponent, c.now.sign ^ flipped.now)
        special = Mux(nan.now, FP32.nan_code, Mux(plus_zero.now, 0, c.now))
        is_special = named(m, "is_special", nan.now | plus_zero.now | keep_c.now)
        unrounded = named(m, "unrounded", Mux(is_special, special, computed))
        sign = pipe.hold("sign", unrounded[-1])
        rounded = SplitSum(pipe, "rounded", unrounded[:-1], Const(0, 0), width=FP32.magnitude_bits, block=11)
        increment = pipe.hold("increment", round_up & ~is_special)
        pipe.cut()

        d = pipe.hold("d", Cat(rounded.join(increment.now), sign.now))
        pipe.cut()

        m.d.comb += [self.o.p.d.eq(d.now), self.o.valid.eq(valid.now)]
        pipe.finish(self.latency)


def _sign_correction(negatives: Value) -> Value:
    """A negative row is a ones' complement without its sign bit: it lacks 1 - 2^product_bits."""
    gap = Const(0, FRAME.product_bits - len(negatives))
    sign_bits = (-negatives).as_signed()
    return Cat(negatives, gap, sign_bits, sign_bits[-1].replicate(UPPER_BITS))[:UPPER_BITS]


def _addend_shift(m: Module, c: data.View) -> Value:
    """How far below the top of the window C lies. Any value will do for a C above the window."""
    distance = named(m, "c_distance", (TOP - 1 + FP32.bias - c.exp)[: FP32.exp_bits])
    bits = (TOP - BOTTOM).bit_length()
    # Far down, C is only a sticky bit, so the low bits of the distance may stay as they are.
    return distance[:bits] | Mux(distance[bits:].any(), 0b11 << bits - 2, 0)


def _align_addend(m: Module, c: data.View, shift: Value) -> Value:
    """The magnitude of C in the window, with a sticky bit at the bottom."""
    at_top = Cat(Const(0, TOP - BOTTOM - 1 - PRECISION_BITS), logic.significand(c))
    aligned, sticky = logic.shift_right_sticky(m, "c_aligned", at_top, shift, coarse_first=False)
    return named(m, "c_window", Cat(sticky, aligned))
