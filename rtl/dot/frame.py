"""One fixed-point frame that holds every product exactly, and the window around it in which C is added."""

from dataclasses import dataclass

from amaranth.hdl import Cat, Const, Module, Mux, Value
from amaranth.lib import data

from bwgmma.model.config import TILE_K
from bwgmma.model.formats import FP32
from bwgmma.rtl.lib.formats import significand
from bwgmma.rtl.lib.logic import named, resized, shift_right_sticky

PRECISION_BITS = FP32.frac_bits + 1


@dataclass(frozen=True)
class Frame:
    """All figures are powers of two, unless their names end in `bits`."""

    low: int  # The weight of bit 0: the square of the smallest step.
    high: int  # Every product is less.

    @property
    def product_bits(self) -> int:
        return self.high - self.low

    @property
    def top(self) -> int:
        """From here up, all the products together are under half a step of C and leave it unchanged."""
        return self.high + (TILE_K - 1).bit_length() + PRECISION_BITS + 1

    @property
    def lower_bits(self) -> int:
        """The window below the frame. Only C reaches it, so it passes no adder.

        Beside a non-zero sum of products, C can only lose bits if it is below half of the frame's bit 0. The
        result then stays above that half, so its fraction, a guard bit and a sticky bit fit here.
        """
        return 1 + FP32.frac_bits + 2

    @property
    def upper_bits(self) -> int:
        """The rest of the window, with a carry into 2^top and a sign."""
        return self.top - self.low + 2

    @property
    def addend_bits(self) -> int:
        return self.top - self.low + self.lower_bits


def sign_correction(frame: Frame, negatives: Value) -> Value:
    """A negative row is a ones' complement without its sign bit: it lacks 1 - 2^product_bits."""
    sign_bits = (-negatives).as_signed()
    extended = Cat(resized(negatives, frame.product_bits), sign_bits, sign_bits[-1].replicate(frame.upper_bits))
    return extended[: frame.upper_bits]


def addend_shift(m: Module, frame: Frame, c: data.View) -> Value:
    """How far below the top of the window C lies. A C above the window comes out as far below it."""
    distance = named(m, "c_distance", (frame.top - 1 + FP32.bias - c.exp)[: FP32.exp_bits])
    bits = frame.addend_bits.bit_length()
    # Far down, C is only a sticky bit, so the low bits of the distance may stay as they are.
    free_bits = (2**bits - frame.addend_bits).bit_length() - 1
    return distance[:bits] | Mux(distance[bits:].any(), 2**bits - 2**free_bits, 0)


def align_addend(m: Module, frame: Frame, c: data.View, shift: Value) -> Value:
    """The magnitude of C in the window, with a sticky bit at the bottom."""
    at_top = Cat(Const(0, frame.addend_bits - 1 - PRECISION_BITS), significand(c))
    aligned, sticky = shift_right_sticky(m, "c_aligned", at_top, shift, coarse_first=False)
    return named(m, "c_window", Cat(sticky, aligned))


def place(m: Module, name: str, frame: Frame, bits: Value, exponent: Value, negative: Value) -> Value:
    """A ones' complement significand moved to its place in the frame, with its sign on both sides.

    It is written with whole words. Synthesis makes the same multiplexers of it, and a simulator a few instructions.
    """
    fine = (len(bits) - 1).bit_length()
    size, exponent = 1 << fine, resized(exponent, max(len(exponent), fine + 1))
    coarse = exponent[fine:]
    segments = (1 << len(coarse)) + 1
    signs = named(m, f"{name}_signs", Mux(negative, 2 ** (segments * size) - 1, 0))
    padded = Cat(signs[:size], bits, signs[: 2 * size - len(bits)])
    pair = named(m, f"{name}_pair", (padded << exponent[:fine])[size : 3 * size])

    # The significand now spans two neighbouring segments, one even and one odd. So each segment of the
    # frame picks between one candidate and the sign, in place of two more levels of shifter.
    even_and_odd = named(m, f"{name}_even_and_odd", Mux(coarse[0], pair.rotate_left(size), pair))
    candidates = even_and_odd.replicate(segments)[: len(signs)]
    covered = named(m, f"{name}_covered", (Const(2 ** (2 * size) - 1) << Cat(Const(0, fine), coarse))[: len(signs)])
    # Exponent fields count from 1, so a product never reaches the two lowest places.
    return named(m, f"{name}_placed", (candidates & covered | signs & ~covered)[2 : 2 + frame.product_bits])
