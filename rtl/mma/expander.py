"""The arithmetic of four-bit weights: a column of codes becomes a column of E4M3."""

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.config import MmaConfig
from bwgmma.model.formats import E4M3
from bwgmma.model.w4_constants import CODE_BITS, GROUP, TABLE_BYTES
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.formats import element, is_nan, nominal_exponent, significand
from bwgmma.rtl.lib.logic import leading_zeros, named, select
from bwgmma.rtl.lib.pipeline import Held, Pipeline, StreamPipeline
from bwgmma.rtl.lib.rounder import Truncated
from bwgmma.rtl.lib.slices import isolated
from bwgmma.rtl.lib.streams import assign, count_up, fires, stream_of
from bwgmma.rtl.lib.style import optional_stages
from bwgmma.rtl.mma.stationary import b_stream

COLUMN_BITS, TABLE_BITS = GROUP * CODE_BITS, TABLE_BYTES * E4M3.bits
NAN = E4M3.sign_mask | E4M3.overflow_code


class Level(Block):
    """`entry * multiplier`, all in E4M3. The exact product is rounded to nearest even, and saturates."""

    advance: Signal
    entry: Signal
    multiplier: Signal
    weight: Signal

    def __init__(self) -> None:
        self.latency = 2 + optional_stages(3)
        super().__init__(
            {"advance": In(1), "entry": In(E4M3.bits), "multiplier": In(E4M3.bits), "weight": Out(E4M3.bits)}
        )

    def build(self, m: Module) -> None:
        pipe, x, y = Pipeline(m, self.advance), element(self.entry, E4M3), element(self.multiplier, E4M3)
        sign, has_nan = pipe.hold("sign", x.sign ^ y.sign), pipe.hold("has_nan", is_nan(x, E4M3) | is_nan(y, E4M3))
        x_significand, x_exponent = _normalised(pipe, "x", x)
        y_significand, y_exponent = _normalised(pipe, "y", y)
        pipe.optional_cut()

        product = pipe.hold("product", x_significand.now * y_significand.now)
        exponent = pipe.hold("exponent", (x_exponent.now + y_exponent.now - 2 * E4M3.bias)[:-1].as_signed())
        pipe.cut()

        # Unless it is zero, the product lies in [1, 4).
        bits = product.now
        is_zero = pipe.hold("is_zero", ~bits[-2:].any())
        leading = named(m, "leading", Mux(bits[-1], bits, Cat(0, bits[:-1])))
        cut = Truncated(pipe, leading, (exponent.now + bits[-1])[:-1].as_signed(), [E4M3], Cat())
        pipe.optional_cut()

        saturates = named(m, "saturates", cut.too_large.now | (cut.magnitude.now >= E4M3.largest_code))
        rounded = Mux(saturates, E4M3.largest_code, (cut.magnitude.now + cut.nearest_even_is_up())[:-1])
        weight = pipe.hold("weight", Mux(has_nan.now, NAN, Cat(Mux(is_zero.now, 0, rounded), sign.now)))
        pipe.cut()

        m.d.comb += self.weight.eq(weight.now)
        pipe.finish(self.latency)


def _normalised(pipe: Pipeline, name: str, number: data.View) -> tuple[Held, Held]:
    """The significand with its top bit set, unless it is zero; and the exponent's field, signed, to go with it."""
    bits = named(pipe.m, f"{name}_bits", significand(number))
    zeros = leading_zeros(pipe.m, f"{name}_zeros", bits)
    shifted = pipe.hold(f"{name}_significand", (bits << zeros)[: len(bits)])
    return shifted, pipe.hold(f"{name}_exponent", nominal_exponent(number) - zeros)


class Expander(Block):
    """`E4M3(table[code] * multiplier)` for the 32 codes of a column, as a transfer of B.

    The 16 entries are multiplied first and then each code picks one, which takes half as many multipliers.
    A column takes `expander_turns` cycles. Each turn has a part of the table, and serves the codes that lie in it.
    """

    i: stream.Interface
    o: stream.Interface

    def __init__(self, config: MmaConfig) -> None:
        self._turns = config.expander_turns
        self._levels = [Level() for _ in range(TABLE_BYTES // self._turns)]
        self.latency = self._levels[0].latency + optional_stages()
        column = stream_of({"codes": COLUMN_BITS, "multiplier": E4M3.bits, "table": TABLE_BITS})
        super().__init__({"i": In(column), "o": Out(b_stream(config))})

    def build(self, m: Module) -> None:
        turns = stream_of({}).create(path=("turns",))
        next_turn = Signal(range(self._turns))
        count_up(m, next_turn, self._turns, fires(turns))
        m.d.comb += [turns.valid.eq(self.i.valid), self.i.ready.eq(turns.ready & (next_turn == self._turns - 1))]

        pipe, given = StreamPipeline(m, turns, self.o), self.i.payload
        codes, turn = pipe.hold("codes", isolated(m, "column", self.i).codes), pipe.hold("turn", next_turn)
        entries = [given.table.word_select(n, E4M3.bits) for n in range(TABLE_BYTES)]
        for n, level in enumerate(self._levels):
            m.submodules[f"level{n}"] = level
            m.d.comb += [
                level.advance.eq(pipe.advance),
                level.entry.eq(select(next_turn, entries[n :: len(self._levels)])),
                level.multiplier.eq(given.multiplier),
            ]
        pipe.cut(self._levels[0].latency)

        column = Cat(self._weight(pipe, k, codes.now.word_select(k, CODE_BITS), turn.now) for k in range(GROUP))
        pipe.keep_if(turn.now == self._turns - 1)
        pipe.optional_cut()

        assign(m, self.o.p, data=column, format=E4M3.port_code, transposed=1)
        pipe.finish(self.latency)

    def _weight(self, pipe: Pipeline, lane: int, code: Value, turn: Value) -> Value:
        """On an FPGA it is a register, which loads in its code's turn."""
        low_bits = CODE_BITS - len(turn)
        picked = select(code[:low_bits], [level.weight for level in self._levels])
        if not optional_stages():
            return picked
        weight = Signal(E4M3.bits, name=f"weight{lane}", reset_less=True)
        pipe.load(weight, picked, when=code[low_bits:] == turn)
        return weight
