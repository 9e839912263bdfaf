"""Reading the fields of a code, in a format that is fixed or chosen at run time."""

from collections.abc import Callable, Iterable, Sequence

from amaranth.hdl import Cat, Const, Value
from amaranth.lib import data

from bwgmma.model.formats import FP32, Format, Specials
from bwgmma.rtl.lib.logic import one_hot_select

Part = Callable[[data.View, Format], Value]  # Something that is read off a float.


def float_layout(fmt: Format) -> data.StructLayout:
    return data.StructLayout({"frac": fmt.frac_bits, "exp": fmt.exp_bits, "sign": int(fmt.signed)})


def significand(number: data.View) -> Value:
    """The fraction with its hidden bit."""
    return Cat(number.frac, number.exp.any())


def nominal_exponent(number: data.View) -> Value:
    """The exponent field, with a subnormal's 0 read as 1."""
    return Cat(number.exp[0] | ~number.exp.any(), number.exp[1:])


def is_nan(number: data.View, fmt: Format = FP32) -> Value:
    magnitude = Cat(number.frac, number.exp)
    return {
        Specials.IEEE: number.exp.all() & number.frac.any(),
        Specials.TOP_NAN: magnitude.all(),
        Specials.NEGATIVE_ZERO_NAN: number.sign & ~magnitude.any(),
        Specials.NONE: Const(0, 1),
    }[fmt.specials]


def is_infinite(number: data.View, fmt: Format = FP32) -> Value:
    return number.exp.all() & ~number.frac.any() if fmt.specials is Specials.IEEE else Const(0, 1)


def element(packed: Value, fmt: Format, index: int = 0) -> data.View:
    """One of the floats that lie side by side in `packed`."""
    low = index * fmt.storage_bits + fmt.ignored_bits
    return float_layout(fmt)(packed[low : low + fmt.bits])


def is_format(code: Value, formats: Iterable[Format]) -> Value:
    return Cat(code == fmt.port_code for fmt in formats).any()


def per_format(code: Value, formats: Sequence[Format], value: Callable[[Format], Value | int]) -> Value:
    """`value(fmt)` for the format that the port code names. A build of one format ignores the code."""
    values = [value(fmt) for fmt in formats]
    if len(formats) == 1 or all(isinstance(each, int) and each == values[0] for each in values):
        return Value.cast(values[0])
    return one_hot_select((code == fmt.port_code, each) for fmt, each in zip(formats, values, strict=True))


def field(request: data.View, name: str, default: int = 0) -> Value:
    """A port that has no bits in some builds."""
    return request[name] if len(request[name]) else Const(default)
