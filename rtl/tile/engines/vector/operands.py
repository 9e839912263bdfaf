"""A factor or an addend from TMEM, as a number for each lane."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model import softmax_constants as const
from bwgmma.model.config import TILE_M, TILE_N
from bwgmma.model.formats import BF16, FP32
from bwgmma.model.tile.constants import FRAGMENT, FRAGMENT_SIZE, log2
from bwgmma.model.tile.vector_modes import Operand
from bwgmma.model.vector_constants import MOST_COLUMNS
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.detours import Detour, with_detours
from bwgmma.rtl.lib.logic import named, resized
from bwgmma.rtl.lib.pipeline import StreamPipeline
from bwgmma.rtl.lib.slices import optional_skid
from bwgmma.rtl.lib.streams import assign, fork, stream_of
from bwgmma.rtl.softmax.running_sum import STATE, as_float
from bwgmma.rtl.softmax.total import Reciprocal
from bwgmma.rtl.tile.engines.vector.commands import chosen_loops, element_size, is_spread, walk
from bwgmma.rtl.tile.memory.access import read
from bwgmma.rtl.tile.memory.addresses import Loop, generate_addresses
from bwgmma.rtl.tile.plan import Plan
from bwgmma.rtl.vector.numbers import numbers

WORD_SIZE = 2
TOTAL_BITS = const.RUNNING_SUM_BITS + const.SUM_BITS - const.RUNNING_SUM_FRACTION_BITS


def widened(piece: Value, is_narrow: Value, lanes: int) -> Value:
    halves = Cat(piece.word_select(n, BF16.bits).shift_left(FP32.bits - BF16.bits) for n in range(lanes))
    return Mux(is_narrow.any(), halves, piece[: FP32.bits * lanes])


def read_operand(
    m: Module, plan: Plan, name: str, given: data.View, port: Any, lanes: int, by_state: Value
) -> tuple[stream.Interface, stream.Interface]:
    """The handshake that takes the command, and the operand: a number for each lane and what `clears` them.

    One that all lanes share comes once for each row, or `by_tiles` for each row of a tile.
    """
    kind, is_narrow = given.mode[name], given.mode[f"{name}_bf16"]
    spread, size = named(m, f"{name}_is_spread", is_spread(kind)), element_size(is_narrow)
    last_row, last_tile = given.last_row[: log2(TILE_M)], given.last_tile[: log2(MOST_COLUMNS // TILE_N)]
    tile_row, is_each = Const(TILE_N) << size, kind == Operand.EACH
    of_lanes = walk(
        given,
        Loop(TILE_N // lanes - 1, Const(lanes) << size),
        Loop(last_tile, Mux(is_each, tile_row * TILE_M, tile_row)),
        Loop(last_row, Mux(is_each, tile_row, 0)),
    )
    rows = Loop(last_row, Mux(by_state, FRAGMENT, Mux(kind == Operand.ROW, 2**WORD_SIZE, 0)))
    shared = walk(given, Loop(0, 0), Loop(Mux(given.by_tiles.any(), last_tile, 0), 0), rows)
    word = resized(Mux(kind == Operand.BLOCK, given.mode.word, 0), FRAGMENT_SIZE - WORD_SIZE)
    tag = {"is_constant": kind == Operand.CONSTANT, "constant": given[name][: 32 * plan.config.vector]}
    addresses = generate_addresses(
        m,
        f"{name}_addresses",
        None,
        Cat(Const(0, WORD_SIZE), word, given[name][FRAGMENT_SIZE:][: plan.tmem_bits]),
        Mux(spread, size + log2(lanes), Mux(by_state, FRAGMENT_SIZE, WORD_SIZE)),
        chosen_loops(spread, of_lanes, shared),
        gapless=not plan.config.is_narrow,
        tag=tag | {"spread": spread, "is_narrow": is_narrow, "by_state": by_state, "divides": by_state & given.divides},
    )
    smallest = WORD_SIZE if plan.config.vector else FRAGMENT_SIZE
    pieces = read(m, f"{name}_reader", addresses.o, port, smallest, blank=addresses.o.p.tag.is_constant)
    return addresses.i, optional_skid(m, f"{name}_skid", _as_lanes(m, name, pieces, lanes))


def _as_lanes(m: Module, name: str, pieces: stream.Interface, lanes: int) -> stream.Interface:
    piece, tag = resized(pieces.p.data, max(FP32.bits * lanes, STATE.size)), pieces.p.step.tag
    state = STATE(piece[: STATE.size])
    shared = Mux(tag.is_constant, tag.constant, Mux(tag.by_state, state.correction, piece[: FP32.bits]))
    direct = Signal(data.StructLayout({"values": numbers(lanes), "clears": 1}), name=f"{name}_values")
    assign(m, direct, values=Mux(tag.spread, widened(piece, tag.is_narrow, lanes), shared.replicate(lanes)))
    if name != "factor":
        return with_detours(m, f"{name}s", pieces, direct)
    m.submodules.divisors = divisors = Divisors(lanes)
    assign(m, divisors.i.p, total=state.total, boost=state.boost)
    return with_detours(m, f"{name}s", pieces, direct, Detour(divisors, tag.divides))


class Divisors(Block):
    """The factor that divides a row by its sum of P, and takes its boost out.

    One reciprocal serves all lanes; dividers would be far larger.
    """

    i: stream.Interface
    o: stream.Interface

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._reciprocal = Reciprocal(TOTAL_BITS, data.StructLayout({"is_empty": 1, "boost": const.BOOST_BITS}))
        self.latency = self._reciprocal.latency + 1
        result = stream_of({"values": numbers(lanes), "clears": 1})
        given = stream_of({"total": const.RUNNING_SUM_BITS, "boost": const.BOOST_BITS})
        super().__init__({"i": In(given), "o": Out(result)})

    def build(self, m: Module) -> None:
        m.submodules.reciprocal = reciprocal = self._reciprocal
        total, found = self.i.p.total, reciprocal.o.payload
        fork(m, self.i, reciprocal.i)
        m.d.comb += reciprocal.i.p.total.eq(total.shift_left(TOTAL_BITS - len(total)))
        assign(m, reciprocal.i.p.tag, is_empty=total[const.RUNNING_SUM_FRACTION_BITS :] == 0, boost=self.i.p.boost)
        pipe = StreamPipeline(m, reciprocal.o, self.o)
        inverse = pipe.hold("inverse", as_float(found.inverse, -const.P_EXPONENT - found.tag.boost))
        clears = pipe.hold("clears", found.tag.is_empty)
        pipe.cut()
        assign(m, self.o.p, values=inverse.now[: FP32.bits].replicate(self._lanes), clears=clears.now)
        pipe.finish(1)
