"""Float operands of several formats, decoded to one form."""

from collections.abc import Mapping
from typing import NamedTuple

from amaranth.hdl import Cat, Const, Module, Mux, Value
from amaranth.lib import data

from bwgmma.model.formats import Format, Specials
from bwgmma.model.profiles import Rule
from bwgmma.rtl.lib import formats
from bwgmma.rtl.lib.logic import named, one_hot_select, resized


class Flags(NamedTuple):
    negative: Value  # One bit a product, relative to C's sign.
    nan: Value
    infinite: Value  # Whether a product is.
    infinite_sign: Value


class FloatOperands:
    """Lane k serves the formats whose group is longer than k, and is only as wide as they need.

    A lane's `sig` has its point below the top bit. Its `exp` is 1 at `min_exponent`.
    """

    def __init__(self, rules: Mapping[Format, Rule]) -> None:
        self.formats = tuple(rules)
        self.min_exponent = min(fmt.min_exponent for fmt in rules)
        self.max_exponent = max(fmt.max_exponent for fmt in rules)
        count = max(rule.group for rule in rules.values())
        self.lane_formats = [tuple(fmt for fmt in rules if rules[fmt].group > k) for k in range(count)]
        self._has_infinity = any(fmt.specials is Specials.IEEE for fmt in rules)
        lanes = {f"lane{k}": self._lane_layout(served) for k, served in enumerate(self.lane_formats)}
        self.layout = data.StructLayout({**lanes, "signs": count, "infinite": count * self._has_infinity, "nan": 1})

    def _lane_layout(self, served: tuple[Format, ...]) -> data.StructLayout:
        top = max(fmt.max_exponent for fmt in served) - self.min_exponent + 1
        return data.StructLayout({"sig": max(fmt.frac_bits for fmt in served) + 1, "exp": top.bit_length()})

    def lanes(self, operand: data.View) -> list[data.View]:
        return [operand[f"lane{k}"] for k in range(len(self.lane_formats))]

    def decode(self, m: Module, name: str, packed: Value, code: Value) -> data.View:
        chosen = {fmt: named(m, f"{name}_is_{fmt.name}", code == fmt.port_code) for fmt in self.formats}

        def of_lane(k: int, part: formats.Part) -> Value:
            cases = [(chosen[fmt], part(formats.element(packed, fmt, k), fmt)) for fmt in self.lane_formats[k]]
            return one_hot_select(cases) if len(self.formats) > 1 else cases[0][1]

        def of_all(part: formats.Part) -> Value:
            return Cat(of_lane(k, part) for k in range(len(self.lane_formats)))

        lanes = []
        for k, served in enumerate(self.lane_formats):
            layout = self._lane_layout(served)

            def number(x: data.View, fmt: Format, layout: data.StructLayout = layout) -> Value:
                exponent = formats.nominal_exponent(x)
                if offset := fmt.min_exponent - self.min_exponent:
                    exponent += offset
                padding = Const(0, layout["sig"].width - 1 - fmt.frac_bits)
                return Cat(padding, formats.significand(x), resized(exponent, layout["exp"].width))

            lanes.append(of_lane(k, number))
        infinite = [of_all(formats.is_infinite)] * self._has_infinity
        return self.layout(
            named(m, name, Cat(*lanes, of_all(lambda x, _: x.sign), *infinite, of_all(formats.is_nan).any()))
        )

    def flags(self, m: Module, a: data.View, b: data.View, c: data.View) -> Flags:
        negative = named(m, "negative", Mux(c.sign, ~(a.signs ^ b.signs), a.signs ^ b.signs))
        nan = a.nan | b.nan | formats.is_nan(c)
        if not self._has_infinity:
            return Flags(negative, nan, Const(0, 1), c.sign)
        a_zero, b_zero = (Cat(lane.sig == 0 for lane in self.lanes(x)) for x in (a, b))
        infinite = named(m, "infinite", a.infinite | b.infinite)
        against_c = named(m, "against_c", (infinite & negative).any())
        with_c = (infinite & ~negative).any() | c.exp.all()
        nan |= (infinite & (a_zero | b_zero)).any() | (against_c & with_c)
        return Flags(negative, nan, infinite.any(), c.sign ^ against_c)
