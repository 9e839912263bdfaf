"""NVIDIA's rule: terms are cut at a common last place below the largest exponent, and then added."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from amaranth.hdl import Cat, Const, Module, Mux, Value, signed
from amaranth.lib import data

from bwgmma.model.config import DotConfig
from bwgmma.model.formats import FP16, FP32, SCALE_BIAS, Format
from bwgmma.model.modes import Rounding
from bwgmma.model.profiles import Aligned
from bwgmma.rtl import formats, logic
from bwgmma.rtl.adder import SplitSum, split_product
from bwgmma.rtl.dot.datapath import ADDEND, INFINITY, NAN, FloatDatapath, accumulates_in_fp16
from bwgmma.rtl.logic import named, resized
from bwgmma.rtl.pipeline import Held, Pipeline

# 32 products below 4 and a C below 2. Above the lowest floor, the top bit is still a normal FP32 number's.
INTEGER_BITS = 8
MAXIMUM_BITS_A_STAGE = 5
SMALL_SIGNIFICAND_BITS = 4  # These multiply within one stage.
EXPONENT = signed(11)


class AlignedDatapath(FloatDatapath):
    """One datapath for every row of the rule: A's format picks the parameters. Signs are relative to C's."""

    def __init__(self, config: DotConfig, served: tuple[Format, ...]) -> None:
        super().__init__(config, served)
        self._rules = {fmt: rule for fmt, rule in config.rules.items() if isinstance(rule, Aligned)}
        self._align_bits = max(rule.align_bits for rule in self._rules.values())
        self._exponent_bits = (2 * (self.operands.max_exponent - self.operands.min_exponent + 1)).bit_length()
        self._rounds = any(rule.rounding is Rounding.NEAREST_EVEN for rule in self._rules.values())
        self.cuts = 7 + -(-self._exponent_bits // MAXIMUM_BITS_A_STAGE) + self._rounds

    def _per_rule(self, code: Held, value: Callable[[Aligned], Value | int]) -> Value:
        if len(set(self._rules.values())) == 1:
            return Value.cast(value(self._rules[self.formats[0]]))
        return formats.per_format(code.now, self.formats, lambda fmt: value(self._rules[fmt]))

    def compute(self, pipe: Pipeline, a: data.View, b: data.View, request: data.View) -> Value:
        m, operands = pipe.m, self.operands
        code = pipe.hold("format", formats.field(request, "a_format"))
        half = pipe.hold("half", accumulates_in_fp16(self.config, request))
        c, c_significand = _addend(m, request.c, half.now)
        flags = operands.flags(m, a, b, c)
        # The nominal exponent of a product whose operands' `exp` add up to 0.
        base, nan = Const(2 * (operands.min_exponent - 1), EXPONENT), flags.nan
        if self.config.scales:
            base = request.a_scale + request.b_scale + (base.value - 2 * SCALE_BIAS)
            nan |= request.a_scale.all() | request.b_scale.all()
        base, nan = pipe.hold("base", base), pipe.hold("nan", nan)
        negative, c_bits = pipe.hold("negative", flags.negative), pipe.hold("c_bits", c_significand)
        infinite = pipe.hold("infinite", flags.infinite | c.exp.all())
        sign = pipe.hold("sign", flags.infinite_sign)
        c_field = pipe.hold("c_field", formats.nominal_exponent(c))
        pairs, exponents = [], []
        for k, (x, y) in enumerate(zip(operands.lanes(a), operands.lanes(b), strict=True)):
            exponent = (x.exp + y.exp)[: self._exponent_bits]
            exponents.append(pipe.hold(f"p{k}_exp", Mux(x.sig.any() & y.sig.any(), exponent, 0)))
            pairs.append((pipe.hold(f"a{k}", x.sig), pipe.hold(f"b{k}", y.sig)))
        pipe.cut()

        floors = [self._per_rule(code, lambda rule, fmt=fmt: rule.floor(fmt)) for fmt in (FP16, FP32)]
        c_exponent = pipe.hold("c_exponent", Mux(c_bits.now.any(), c_field.now - FP32.bias, Mux(half.now, *floors)))
        c_relative = pipe.hold("c_relative", c_exponent.now - base.now)
        largest = _maximum(pipe, exponents, self._exponent_bits)
        finish_products = _multiply(pipe, pairs)
        pipe.cut()

        products = [pipe.hold(f"p{k}_bits", finish()) for k, finish in enumerate(finish_products)]
        lead = named(m, "lead", largest.now - c_relative.now)
        products_lead = named(m, "products_lead", largest.now.any() & ~lead[-1])
        shift_bits = (self._align_bits + 2).bit_length()
        relative_bits = (2**self._exponent_bits + self._align_bits + 1).bit_length()
        top = pipe.hold("top", Mux(products_lead, largest.now, logic.clamp(c_relative.now, relative_bits)))
        c_shift = pipe.hold("c_shift", Mux(products_lead, logic.clamp(lead, shift_bits), 0))
        exponent = pipe.hold("exponent", Mux(products_lead, largest.now + base.now, c_exponent.now))
        pipe.cut()

        kept = named(
            m,
            "kept",
            self._per_rule(code, lambda rule: 2 ** (self._align_bits + 2) - 2 ** (self._align_bits - rule.align_bits)),
        )
        terms, signs_by_place = [], defaultdict(list)
        for k, product in enumerate(products):
            bits = max(self._rules[fmt].align_bits for fmt in operands.lane_formats[k]) + 2
            place = len(kept) - bits
            distance = named(m, f"p{k}_distance", (top.now - exponents[k].now)[:relative_bits])
            term = logic.invert_if(
                negative.now[k], _aligned(m, f"p{k}_aligned", product.now, bits, distance) & kept[place:]
            )
            terms.append((pipe.hold(f"p{k}_term", term), place))
            signs_by_place[place].append(negative.now[k])
        terms.append((pipe.hold("c_term", _aligned(m, "c_aligned", c_bits.now, len(kept) - 1, c_shift.now) & kept), 0))
        for place, signs in signs_by_place.items():  # What each ones' complement lacks at its low end.
            terms.append((pipe.hold(f"ones{place}", logic.count_ones(m, f"count{place}", signs)), place))
        negatives = pipe.hold("negatives", logic.count_ones(m, "count", list(negative.now)))
        # How far the sum may move left before its exponent would fall below FP32's normal range.
        room = pipe.hold("room", (exponent.now + (INTEGER_BITS - 1 - FP32.min_exponent))[: EXPONENT.width - 1])
        pipe.cut()

        # The last row stands for the negative terms' sign bits, and also takes away 1.
        width = self._align_bits + INTEGER_BITS + 1
        rows = [term.now.shift_left(place) for term, place in terms]
        rows.append(~resized(negatives.now.shift_left(len(kept)), width))
        rows = logic.carry_save(m, "terms", rows, down_to=2, width=width)
        blocks = SplitSum(pipe, "total", rows[0], rows[1], width=width, block=2)
        pipe.cut()

        less_one = blocks.join()
        flipped = pipe.hold("flipped", less_one[-1])
        magnitude = pipe.hold("magnitude", Mux(less_one[-1], ~less_one, blocks.join(Const(1, 1)))[:-1])
        pipe.cut()

        marker = Const(1 << width - 2) >> room.now
        zeros = pipe.hold("zeros", logic.leading_zeros(m, "zeros", named(m, "marked", magnitude.now | marker)))
        pipe.cut()

        result, increment, overflows = self._normalise(m, magnitude.now, zeros.now, room.now, code, half.now)
        is_special = named(m, "is_special", nan.now | infinite.now | overflows)
        result = named(m, "result", Mux(is_special, Mux(nan.now, NAN, INFINITY), result))
        sign = pipe.hold("result_sign", ~nan.now & (sign.now ^ (flipped.now & ~infinite.now)))
        if self._rounds:
            rounded = SplitSum(pipe, "rounded", result, Mux(is_special, 0, increment), width=len(result), block=11)
            pipe.cut()
            result = rounded.join()
        d = pipe.hold("d", Cat(result, sign.now & result.any()))
        pipe.cut()
        return d.now

    def _normalise(
        self, m: Module, magnitude: Value, zeros: Value, room: Value, code: Held, to_odd: Value
    ) -> tuple[Value, Value, Value]:
        """The truncated FP32 magnitude, what rounding adds to it, and whether it overflows."""
        precision = FP32.frac_bits + 2  # With the hidden bit and a guard bit.
        padded = Cat(Const(0, max(precision - len(magnitude), 0)), magnitude)
        leading, sticky = logic.shift_left_sticky(m, "normal", padded, zeros, precision)
        bits = named(m, "fraction_and_rest", Cat(sticky, leading[:-1]))
        field = named(m, "field", Mux(leading[-1], (room - zeros + 1)[: len(room)], 0))

        def increment(rule: Aligned) -> Value | int:
            if rule.rounding is not Rounding.NEAREST_EVEN:
                return 0
            last = len(bits) - rule.kept_bits
            return (bits[last - 1] & (bits[: last - 1].any() | bits[last])).shift_left(FP32.frac_bits - rule.kept_bits)

        mask = self._per_rule(code, lambda rule: 2**FP32.frac_bits - 2 ** (FP32.frac_bits - rule.kept_bits))
        fraction = Mux(to_odd, bits[2:] | bits[:2].any(), bits[2:] & mask)
        overflows = field >= 2**FP32.exp_bits - 1
        return (Cat(fraction, field[: FP32.exp_bits]), Mux(to_odd, 0, self._per_rule(code, increment)), overflows)


def _addend(m: Module, word: Value, is_half: Value) -> tuple[data.View, Value]:
    """C with FP32's fields, and its significand. An FP16 subnormal stays as it is, with its nominal exponent."""
    half = formats.element(word, FP16)
    padding = Const(0, FP32.frac_bits - FP16.frac_bits)
    field = Mux(half.exp.all(), 2**FP32.exp_bits - 1, formats.nominal_exponent(half) + (FP32.bias - FP16.bias))
    c = ADDEND(
        named(m, "addend", Mux(is_half, Cat(padding, half.frac, resized(field, FP32.exp_bits), half.sign), word))
    )
    return c, Cat(c.frac, Mux(is_half, half.exp.any(), c.exp.any()))


def _multiply(pipe: Pipeline, pairs: Sequence[tuple[Held, Held]]) -> list[Callable[[], Value]]:
    """Starts each product. The functions finish them in the next stage."""
    return [
        (lambda x=x, y=y: x.now * y.now)
        if len(x.now) <= SMALL_SIGNIFICAND_BITS
        else split_product(pipe, f"p{k}", x.now, y.now).join
        for k, (x, y) in enumerate(pairs)
    ]


def _maximum(pipe: Pipeline, values: Sequence[Held], width: int) -> Held:
    """Bit by bit from the top, dropping the values that fall behind. It may make cuts."""
    m = pipe.m
    alive, found = pipe.hold("alive", Const(2 ** len(values) - 1)), []
    for done, bit in enumerate(reversed(range(width))):
        if done and (bit + 1) % MAXIMUM_BITS_A_STAGE == 0:
            pipe.cut()
        plane = named(m, f"plane{bit}", Cat(resized(value.now, width)[bit] for value in values) & alive.now)
        found.append(pipe.hold(f"largest{bit}", plane.any()))
        alive = pipe.hold(f"alive{bit}", Mux(found[-1].now, plane, alive.now))
    return pipe.hold("largest", Cat(each.now for each in reversed(found)))


def _aligned(m: Module, name: str, value: Value, width: int, distance: Value) -> Value:
    """`value` at the top of `width` bits, moved right."""
    at_top = value.shift_left(width - len(value))
    steps = (width - 1).bit_length()
    return named(m, name, Mux(distance[steps:].any(), 0, at_top) >> distance[:steps])
