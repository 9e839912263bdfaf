"""NVIDIA's rule: terms are cut at a common last place below the largest exponent, and then added.

Each stage is a method, and what it hands on is a record. The widths in the docstrings are for E4M3 under `hopper_fp8`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from amaranth.hdl import Cat, Const, Module, Mux, Value, signed
from amaranth.lib import data

from bwgmma.model.config import DotConfig
from bwgmma.model.formats import FP16, FP32, SCALE_BIAS, SCALE_BITS, Format
from bwgmma.model.modes import Rounding
from bwgmma.model.profiles import Aligned
from bwgmma.rtl.dot.datapath import ADDEND, INFINITY, NAN, FloatDatapath, accumulates_in_fp16
from bwgmma.rtl.lib import formats, logic
from bwgmma.rtl.lib.adder import SplitSum, split_product
from bwgmma.rtl.lib.logic import named, resized
from bwgmma.rtl.lib.pipeline import Held, Pipeline
from bwgmma.rtl.lib.rounder import rounds_up_to_even

MAXIMUM_BITS_A_STAGE = 5
SMALL_SIGNIFICAND_BITS = 4  # These multiply within one stage.
EXPONENT = signed(11)


class Sideband(NamedTuple):
    """What travels beside the sum, to pick the rule and for the special cases."""

    code: Held
    half: Held
    nan: Held
    infinite: Held
    sign: Held


class Terms(NamedTuple):
    factors: list[tuple[Held, Held]]
    exponents: list[Held]
    base: Held  # The nominal exponent of a product whose entry in `exponents` is 0.
    negative: Held
    c_bits: Held
    c_field: Held


class Search(NamedTuple):
    largest: Held
    c_exponent: Held
    c_relative: Held
    finish_products: list[Callable[[], Value]]


class Alignment(NamedTuple):
    products: list[Held]
    top: Held  # The common exponent, relative to the base.
    c_shift: Held
    exponent: Held


class Rows(NamedTuple):
    terms: list[tuple[Held, int]]  # Each with the place of its lowest bit.
    negatives: Held
    term_bits: int
    room: Held  # How far the sum may move left before its exponent would fall below FP32's normal range.


class Unnormalised(NamedTuple):
    flipped: Held
    magnitude: Held
    zeros: Held
    room: Held


class AlignedDatapath(FloatDatapath):
    """One datapath for every row of the rule: A's format picks the parameters. Signs are relative to C's."""

    term_integer_bits = 2
    # 32 products below 4 and a C below 2. Above the lowest floor, the top bit is still a normal FP32 number's.
    integer_bits = 8
    adder_block_bits = 2

    def __init__(self, config: DotConfig, served: tuple[Format, ...]) -> None:
        super().__init__(config, served)
        self._rules = {fmt: rule for fmt in served if isinstance(rule := config.rules[fmt], Aligned)}
        self._align_bits = max(rule.align_bits for rule in self._rules.values())
        self._relative_bits = (2**self._exponent_bits + self._align_bits + 1).bit_length()
        self._rounds = any(rule.rounding is Rounding.NEAREST_EVEN for rule in self._rules.values())
        self.cuts = 7 + -(-self._exponent_bits // MAXIMUM_BITS_A_STAGE) + self._rounds

    @property
    def _exponent_bits(self) -> int:
        return (2 * (self.operands.max_exponent - self.operands.min_exponent + 1)).bit_length()

    def _per_rule(self, code: Held, value: Callable[[Aligned], Value | int]) -> Value:
        if len(set(self._rules.values())) == 1:
            return Value.cast(value(self._rules[self.formats[0]]))
        return formats.per_format(code.now, self.formats, lambda fmt: value(self._rules[fmt]))

    def compute(self, pipe: Pipeline, a: data.View, b: data.View, request: data.View) -> Value:
        terms, side = self._unpack(pipe, a, b, request)
        pipe.cut()
        search = self._find_largest(pipe, terms, side)
        pipe.cut()
        alignment = self._choose_alignment(pipe, terms, search)
        pipe.cut()
        return self._add_terms(pipe, terms, alignment, side)

    def _add_terms(self, pipe: Pipeline, terms: Terms, alignment: Alignment, side: Sideband) -> Value:
        aligned = self._align(pipe, terms, alignment, side)
        pipe.cut()
        blocks = self._compress(pipe, aligned)
        pipe.cut()
        flipped, magnitude = self._take_magnitude(pipe, blocks)
        pipe.cut()
        zeros = self._find_leading_one(pipe, magnitude, aligned.room)
        pipe.cut()
        d = self._pack(pipe, Unnormalised(flipped, magnitude, zeros, aligned.room), side)
        pipe.cut()
        return d.now

    def _unpack(self, pipe: Pipeline, a: data.View, b: data.View, request: data.View) -> tuple[Terms, Sideband]:
        """Stage 1 adds each product's exponents, and finds the special values.

        The sums stay relative to `base`, in 5 bits, so that the block scales are added once and not 32 times. A zero
        product gets 0, below any other, since it must have no say in the alignment.
        """
        m, operands = pipe.m, self.operands
        code = pipe.hold("format", formats.field(request, "a_format"))
        half = pipe.hold("half", accumulates_in_fp16(self.config, request))
        c, c_significand = _addend(m, request.c, half.now)
        flags = operands.flags(m, a, b, c)
        base, nan = Const(2 * (operands.min_exponent - 1), EXPONENT), flags.nan
        if self.config.scales:
            a_scale, b_scale = request.a_scale[:SCALE_BITS], request.b_scale[:SCALE_BITS]
            base = a_scale + b_scale + (base.value - 2 * SCALE_BIAS)
            nan |= a_scale.all() | b_scale.all()
        base, nan = pipe.hold("base", base), pipe.hold("nan", nan)
        negative, c_bits = pipe.hold("negative", flags.negative), pipe.hold("c_bits", c_significand)
        infinite = pipe.hold("infinite", flags.infinite | c.exp.all())
        sign = pipe.hold("sign", flags.infinite_sign)
        terms = Terms([], [], base, negative, c_bits, pipe.hold("c_field", formats.nominal_exponent(c)))
        for k, (x, y) in enumerate(zip(operands.lanes(a), operands.lanes(b), strict=True)):
            exponent = (x.exp + y.exp)[: self._exponent_bits]
            terms.exponents.append(pipe.hold(f"p{k}_exp", Mux(x.sig.any() & y.sig.any(), exponent, 0)))
            terms.factors.append((pipe.hold(f"a{k}", x.sig), pipe.hold(f"b{k}", y.sig)))
        return terms, Sideband(code, half, nan, infinite, sign)

    def _find_largest(self, pipe: Pipeline, terms: Terms, side: Sideband) -> Search:
        """Stage 2 finds the products' largest exponent, in one stage for each 5 bits, and starts to multiply.

        A zero C takes the rule's floor as its exponent, which no other C is below.
        """
        floors = [self._per_rule(side.code, lambda rule, fmt=fmt: rule.floor(fmt)) for fmt in (FP16, FP32)]
        c_exponent = pipe.hold(
            "c_exponent", Mux(terms.c_bits.now.any(), terms.c_field.now - FP32.bias, Mux(side.half.now, *floors))
        )
        c_relative = pipe.hold("c_relative", c_exponent.now - terms.base.now)
        largest = _maximum(pipe, terms.exponents, self._exponent_bits)
        return Search(largest, c_exponent, c_relative, _multiply(pipe, terms.factors))

    def _choose_alignment(self, pipe: Pipeline, terms: Terms, search: Search) -> Alignment:
        """Stage 3 compares that with C's exponent. A shift past the 15 kept bits leaves nothing, so it is clamped."""
        m, largest, c_relative = pipe.m, search.largest, search.c_relative
        products = [pipe.hold(f"p{k}_bits", finish()) for k, finish in enumerate(search.finish_products)]
        lead = named(m, "lead", largest.now - c_relative.now)
        products_lead = named(m, "products_lead", largest.now.any() & ~lead[-1])
        shift_bits = (self._align_bits + 2).bit_length()
        return Alignment(
            products,
            top=pipe.hold("top", Mux(products_lead, largest.now, logic.clamp(c_relative.now, self._relative_bits))),
            c_shift=pipe.hold("c_shift", Mux(products_lead, logic.clamp(lead, shift_bits), 0)),
            exponent=pipe.hold("exponent", Mux(products_lead, largest.now + terms.base.now, search.c_exponent.now)),
        )

    def _align(self, pipe: Pipeline, terms: Terms, alignment: Alignment, side: Sideband) -> Rows:
        """Stage 4 moves each term right, and truncates it to 15 bits: 13 of fraction, and 2 as a product is below 4.

        The rule truncates magnitudes, so the sign comes afterwards, as a ones' complement.
        """
        m, negative, most, whole = pipe.m, terms.negative, self._align_bits, self.term_integer_bits
        kept = self._per_rule(side.code, lambda rule: 2 ** (most + whole) - 2 ** (most - rule.align_bits))
        kept = named(m, "kept", kept)
        rows, signs_by_place = [], defaultdict(list)
        for k, product in enumerate(alignment.products):
            bits = max(self._rules[fmt].align_bits for fmt in self.operands.lane_formats[k]) + whole
            place = len(kept) - bits
            distance = named(m, f"p{k}_distance", (alignment.top.now - terms.exponents[k].now)[: self._relative_bits])
            magnitude = _aligned(m, f"p{k}_aligned", product.now, bits, distance) & kept[place:]
            rows.append((pipe.hold(f"p{k}_term", logic.invert_if(negative.now[k], magnitude)), place))
            signs_by_place[place].append(negative.now[k])
        c_term = _aligned(m, "c_aligned", terms.c_bits.now, most + 1, alignment.c_shift.now) & kept
        rows.append((pipe.hold("c_term", c_term), 0))
        for place, signs in signs_by_place.items():  # What each ones' complement lacks at its low end.
            rows.append((pipe.hold(f"ones{place}", logic.count_ones(m, f"count{place}", signs)), place))
        negatives = pipe.hold("negatives", logic.count_ones(m, "count", list(negative.now)))
        room = (alignment.exponent.now + (self.integer_bits - 1 - FP32.min_exponent))[: EXPONENT.width - 1]
        return Rows(rows, negatives, len(kept), pipe.hold("room", room))

    def _compress(self, pipe: Pipeline, aligned: Rows) -> SplitSum:
        """Stage 5 adds them, in 22 bits: the fraction's 13, 8 for a sum below 130, and a sign."""
        width = self._align_bits + self.integer_bits + 1
        rows = [term.now.shift_left(place) for term, place in aligned.terms]
        # This row stands for the negative terms' sign bits, and also takes away 1 for the next stage.
        rows.append(~resized(aligned.negatives.now.shift_left(aligned.term_bits), width))
        rows = logic.carry_save(pipe.m, "terms", rows, down_to=2, width=width)
        return SplitSum(pipe, "total", rows[0], rows[1], width=width, block=self.adder_block_bits)

    def _take_magnitude(self, pipe: Pipeline, blocks: SplitSum) -> tuple[Held, Held]:
        """Stage 6. The blocks hold s - 1. Inverted that is -s, and with a carry in it is s: one adder gives both."""
        less_one = blocks.join()
        flipped = pipe.hold("flipped", less_one[-1])
        return flipped, pipe.hold("magnitude", Mux(less_one[-1], ~less_one, blocks.join(Const(1, 1)))[:-1])

    def _find_leading_one(self, pipe: Pipeline, magnitude: Held, room: Held) -> Held:
        """Stage 7. A marker bit ends the count at FP32's smallest exponent, so a subnormal needs no second shift."""
        marker = Const(1 << len(magnitude.now) - 1) >> room.now
        return pipe.hold("zeros", logic.leading_zeros(pipe.m, "zeros", named(pipe.m, "marked", magnitude.now | marker)))

    def _pack(self, pipe: Pipeline, total: Unnormalised, side: Sideband) -> Held:
        """Stage 8 normalises, and truncates to the rule's bits. A rule that rounds takes one more for the increment."""
        m = pipe.m
        result, increment, overflows = self._normalised(m, total, side)
        is_special = named(m, "is_special", side.nan.now | side.infinite.now | overflows)
        result = named(m, "result", Mux(is_special, Mux(side.nan.now, NAN, INFINITY), result))
        sign = pipe.hold("result_sign", ~side.nan.now & (side.sign.now ^ (total.flipped.now & ~side.infinite.now)))
        if self._rounds:
            rounded = SplitSum(pipe, "rounded", result, Mux(is_special, 0, increment), width=len(result), block=11)
            pipe.cut()
            result = rounded.join()
        return pipe.hold("d", Cat(result, sign.now & result.any()))

    def _normalised(self, m: Module, total: Unnormalised, side: Sideband) -> tuple[Value, Value, Value]:
        """The truncated FP32 magnitude, what rounding adds to it, and whether it overflows."""
        magnitude, zeros, room, to_odd = total.magnitude.now, total.zeros.now, total.room.now, side.half.now
        precision = FP32.frac_bits + 2  # With the hidden bit and a guard bit.
        padded = Cat(Const(0, max(precision - len(magnitude), 0)), magnitude)
        leading, sticky = logic.shift_left_sticky(m, "normal", padded, zeros, precision)
        bits = named(m, "fraction_and_rest", Cat(sticky, leading[:-1]))
        field = named(m, "field", Mux(leading[-1], (room - zeros + 1)[: len(room)], 0))

        def increment(rule: Aligned) -> Value | int:
            if rule.rounding is not Rounding.NEAREST_EVEN:
                return 0
            last = len(bits) - rule.kept_bits
            up = rounds_up_to_even(bits[last], bits[last - 1], bits[: last - 1].any())
            return up.shift_left(FP32.frac_bits - rule.kept_bits)

        mask = self._per_rule(side.code, lambda rule: 2**FP32.frac_bits - 2 ** (FP32.frac_bits - rule.kept_bits))
        fraction = Mux(to_odd, bits[2:] | bits[:2].any(), bits[2:] & mask)
        overflows = field >= 2**FP32.exp_bits - 1
        return Cat(fraction, field[: FP32.exp_bits]), Mux(to_odd, 0, self._per_rule(side.code, increment)), overflows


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
    """Bit by bit from the top, dropping the values that fall behind. It may make cuts.

    That takes two gates for each bit of each value, where a tree would take a comparator and a multiplexer.
    """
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
