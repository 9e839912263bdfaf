"""The products of a dot unit, each placed exactly in one fixed-point frame."""

from dataclasses import dataclass

from amaranth.hdl import Cat, Module, Mux, Value
from amaranth.lib import data

from bwgmma.model.formats import Format
from bwgmma.rtl.logic import invert_if, named, nominal_exponent, significand


@dataclass(frozen=True)
class Frame:
    """A fixed-point format in which every product of two operands is an integer."""

    operand: Format

    @property
    def low(self) -> int:
        """The weight of bit 0: the square of the smallest subnormal."""
        return 2 * self.operand.tiny_exponent

    @property
    def product_bits(self) -> int:
        """The magnitude of the largest product: each significand is below 2."""
        return 2 * (self.operand.max_exponent + 1) - self.low


def multiply(m: Module, name: str, a: data.View, b: data.View, negative: Value) -> tuple[Value, Value]:
    """A product's significand, in ones' complement when negative, and the sum of its exponent fields."""
    magnitude = named(m, f"{name}_magnitude", significand(a) * significand(b))
    return invert_if(negative, magnitude), nominal_exponent(a) + nominal_exponent(b)


def place(m: Module, name: str, frame: Frame, bits: Value, exponent: Value, negative: Value) -> Value:
    """A ones' complement significand moved to its place in the frame, with its sign on both sides."""
    fine = len(bits).bit_length() - 1
    for bit in range(fine):
        fill = negative.replicate(1 << bit)
        bits = named(m, f"{name}_by{1 << bit}", Mux(exponent[bit], Cat(fill, bits), Cat(bits, fill)))

    # The significand now spans two neighbouring segments, one even and one odd. So each segment of the
    # frame picks between one candidate and the sign, in place of two more levels of shifter.
    size = 1 << fine
    low, high = bits[:size], Cat(bits[size:], negative)
    coarse = exponent[fine:]
    even = named(m, f"{name}_even", Mux(coarse[0], high, low))
    odd = named(m, f"{name}_odd", Mux(coarse[0], low, high))
    positions = 1 << len(coarse)
    segments = []
    for n in range(positions + 1):
        covered = Cat(coarse == start for start in (n - 1, n) if 0 <= start < positions).any()
        segments.append(Mux(covered, odd if n % 2 else even, negative.replicate(size)))
    # Exponent fields count from 1, so a product never reaches the two lowest places.
    return named(m, f"{name}_placed", Cat(segments)[2 : 2 + frame.product_bits])
