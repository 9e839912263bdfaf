"""The softmax engine: gathers rows of scores, masks them, and lays P out as A operands."""

import functools
from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value, signed
from amaranth.lib import data, stream, wiring

from bwgmma.model.config import TILE_K, TILE_M, TILE_N
from bwgmma.model.formats import E4M3, FP16, FP32, PORT_CODE_BITS
from bwgmma.model.softmax_constants import BOOST_BITS, OUT_SCALE_BITS, P_EXPONENT, RUNNING_SUM_BITS
from bwgmma.model.tile.constants import FRAGMENT_SIZE, fragments, log2
from bwgmma.model.tile.formulas import SCORE_FRAGMENTS
from bwgmma.model.tile.isa import FRAGMENT, MOST_KEYS, STATE_BYTES
from bwgmma.rtl.lib.logic import named, word_at
from bwgmma.rtl.lib.pipeline import StreamPipeline
from bwgmma.rtl.lib.slices import optional_skid, paced
from bwgmma.rtl.lib.streams import assign, fires, fork, join_all, queue_of, route, short_queue, stream_of
from bwgmma.rtl.softmax.running_sum import STATE, NextState, weight_of
from bwgmma.rtl.softmax.total import RowSum
from bwgmma.rtl.softmax.unit import Softmax
from bwgmma.rtl.tile.engines.engine import Commands, Engine
from bwgmma.rtl.tile.frontend.operands import Wires
from bwgmma.rtl.tile.memory.access import Completion, in_fragments, read, write
from bwgmma.rtl.tile.memory.addresses import AddressGenerator, Header, Loop
from bwgmma.rtl.tile.memory.banks import FRAGMENT_BITS
from bwgmma.rtl.tile.plan import Plan, in_bytes

MINUS_INFINITY = FP32.sign_mask | FP32.overflow_code
# The rows between the reading of their state, or their maximum's finding, and their new state. Shorter rows wait.
TOTALS, CARRIED = 8, 5
STATE_HEADER = 2  # After the mask's two fragments.
ROW_SETTINGS = ("scale", "out_scale", "format", "online", "boosts", "hides")
EARLIER = data.StructLayout({"total": RUNNING_SUM_BITS, "boost": BOOST_BITS})


class SoftmaxEngine(Engine):
    """In online softmax a row's earlier maximum goes in as one more score, so its weight is the correction."""

    full_depth = 2
    scores: Any
    p: Any
    state: Any

    def __init__(self, plan: Plan) -> None:
        self._lanes = lanes = plan.config.lanes
        reads, writes = {"scores": fragments(4 * lanes)}, {"p": fragments(2 * lanes), "state": 1}
        super().__init__(plan, reads, writes, plan.tmem_bits)

    @classmethod
    def command_layout(cls, plan: Plan) -> data.StructLayout:
        return data.StructLayout(
            {
                **dict.fromkeys(("scores", "result", "previous", "mask", "stride"), plan.tmem_bits),
                **dict.fromkeys(("online", "boosts", "hides", "first", "masked"), 1),
                "last_key": log2(MOST_KEYS),
                **dict.fromkeys(("diagonal", "window_start"), signed(log2(MOST_KEYS) + 2)),
                "scale": 32,
                "out_scale": signed(OUT_SCALE_BITS),
                "format": PORT_CODE_BITS,
            }
        )

    @classmethod
    def commands(cls, x: Wires) -> Commands:
        plain = {
            "scores": x.start("tmem_softmax", "scores"),
            "result": x.start("tmem_softmax", "p"),
            "last_key": TILE_K - 1,
            "diagonal": MOST_KEYS,
            "window_start": -MOST_KEYS,
            "format": x["p_format"],
            **{name: x[name] for name in ("stride", "scale", "out_scale")},
        }
        first, start = x.op["softmax_first"], functools.partial(x.start, "softmax_next")
        online = {
            **{name: start(name) for name in ("scores", "result", "mask")},
            **{name: x[name] for name in ("masked", "diagonal", "window_start", "scale")},
            "stride": SCORE_FRAGMENTS,
            "previous": Mux(first, start("scores"), start("previous")),  # The first block reads that and ignores it.
            "online": 1,
            "boosts": x["boost"],
            "hides": x["hiding"],
            "first": first,
            "last_key": x["keys"] - 1,
            "out_scale": P_EXPONENT,
            "format": E4M3.port_code,
        }
        return [(x.op["tmem_softmax"], plain), (x.is_any("softmax_first", "softmax_next"), online)]

    def build(self, m: Module) -> None:
        lanes, given = self._lanes, self.command.payload
        m.submodules.unit = unit = Softmax(self._plan.config.softmax, online=True)
        m.submodules.completion = completion = Completion(self._depth)
        addresses = self._scores_addresses(m, given)
        p_commands, states = (
            queue_of(m, "p_commands", given, self._depth),
            queue_of(m, "states", given.result, self._depth),
        )
        route(m, self.command, (addresses.i, 1), (p_commands.i, 1), (completion.i, 1), (states.i, given.online))
        m.d.comb += [
            completion.i.p.has_second.eq(given.online),
            completion.first.eq(self.p.finished),
            completion.second.eq(self.state.finished),
            self.done.eq(completion.done),
        ]
        pieces = read(m, "reader", addresses.o, self.scores, log2(4 * lanes))
        rows = stream.Signature(unit.i.payload.shape()).create(path=("rows",))
        totals = self._feed(m, pieces, rows)
        wiring.connect(m, optional_skid(m, "rows_skid", rows), unit.i)

        # The sum is of the rounded P, which is what multiplies V, so the rounding cancels in the mean.
        m.submodules.added = added = RowSum(lanes, MOST_KEYS * 2, 0)  # A NaN's code counts as nearly 2.
        p = stream_of({}).create()
        results = optional_skid(m, "results_skid", unit.o)
        route(m, results, (p, 1), (added.i, results.p.online))
        pieces_port = in_fragments(m, "p", self.p) if self._plan.config.is_fast and lanes < FRAGMENT else self.p
        write(m, "p", self._p_addresses(m, p_commands.o).o, p, results.p.p, pieces_port, log2(lanes))
        m.d.comb += added.i.p.last.eq(results.p.last)
        m.d.comb += [
            weight.eq(weight_of(results.p.p.word_select(n, E4M3.bits))) for n, weight in enumerate(added.i.p.weights)
        ]

        m.submodules.next_state = next_state = NextState(added.width)
        carried = queue_of(m, "carried", unit.carried.payload, CARRIED)
        fork(m, unit.carried, carried.i)
        sums = paced(m, "sums", added.o)
        join_all(m, next_state.i, carried.o, totals, sums)
        earlier = totals.payload
        assign(m, next_state.i.p, carried=carried.o.p, total=earlier.total, boost=earlier.boost, added=sums.p.total)
        steps = self._addresses(
            m, "state_addresses", states.o, in_bytes(states.o.payload), FRAGMENT_SIZE, [Loop(TILE_M - 1, FRAGMENT)]
        ).o
        write(m, "state", steps, next_state.o, next_state.o.payload.as_value(), self.state, FRAGMENT_SIZE)

    def _scores_addresses(self, m: Module, given: data.View) -> AddressGenerator:
        lanes, is_long = self._lanes, given.last_key >= FRAGMENT_BITS
        loops = [
            Loop(TILE_N // lanes - 1, 4 * lanes),
            Loop(Cat(1, given.last_key[log2(TILE_K) :]), in_bytes(given.stride)),
            Loop(TILE_M - 1, 4 * TILE_N),
        ]
        mask_stride = Mux(is_long, 2 * FRAGMENT, FRAGMENT)
        headers = [
            Header(given.masked, in_bytes(given.mask), mask_stride),
            Header(given.masked & is_long, in_bytes(given.mask + 1), mask_stride),
            Header(given.online, in_bytes(given.previous), FRAGMENT),
        ]
        tag = {name: given[name] for name in (*ROW_SETTINGS, "first", "masked", "last_key", "diagonal", "window_start")}
        return self._addresses(
            m, "score_addresses", None, in_bytes(given.scores), log2(4 * lanes), loops, headers=headers, tag=tag
        )

    def _feed(self, m: Module, pieces: stream.Interface, unit: stream.Interface) -> stream.Interface:
        """Sends the unit its rows. Returns the earlier total and boost of each online row."""
        lanes, step = self._lanes, pieces.p.step
        tag, is_state = step.tag, step.header[STATE_HEADER]
        mask = [Signal(FRAGMENT_BITS, name=f"mask{n}", reset_less=True) for n in range(STATE_HEADER)]
        piece = Signal(range(MOST_KEYS // lanes))
        row = Signal(range(TILE_M))
        with m.If(fires(pieces)):
            for n, part in enumerate(mask):
                with m.If(step.header[n]):
                    m.d.sync += part.eq(pieces.p.data)
            with m.If(step.header == 0):
                m.d.sync += [piece.eq(Mux(step.ends[1], 0, piece + 1)), row.eq(row + step.ends[1])]

        state = STATE(pieces.p.data[:FRAGMENT_BITS])
        m.submodules.totals = totals = short_queue()(EARLIER, TOTALS)
        m.d.comb += totals.i.payload.eq(Mux(tag.first, 0, Cat(state.total, state.boost)))
        scores = stream_of({}).create()
        route(m, pieces, (scores, step.header[:STATE_HEADER] == 0), (totals.i, is_state))

        pipe = StreamPipeline(m, scores, unit)
        key = piece.shift_left(log2(lanes))
        reach = pipe.hold("reach", tag.diagonal + row - key)
        hidden = pipe.hold("hidden", tag.window_start + row - key)
        left = pipe.hold("left", Mux(is_state, -tag.first, tag.last_key - key))  # The state has one score, or none.
        shown = pipe.hold("shown", Mux(tag.masked & ~is_state, word_at(piece, Cat(mask), lanes), 2**lanes - 1))
        unlimited = pipe.hold("unlimited", is_state)
        words, last = pipe.hold("words", pieces.p.data[: 32 * lanes]), pipe.hold("last", step.ends[1])
        settings = {name: pipe.hold(name, tag[name]) for name in ROW_SETTINGS}
        pipe.cut()

        in_window = [unlimited.now | ((hidden.now <= n) & (reach.now >= n)) for n in range(lanes)]
        visible = [shown.now[n] & (left.now >= n) & in_window[n] for n in range(lanes)]
        masked = pipe.hold(
            "masked", Cat(Mux(seen, words.now.word_select(n, 32), MINUS_INFINITY) for n, seen in enumerate(visible))
        )
        pipe.cut()

        assign(m, unit.p, scores=masked.now, last=last.now, **{name: each.now for name, each in settings.items()})
        pipe.finish(2)
        return totals.o

    def _p_addresses(self, m: Module, commands: stream.Interface) -> AddressGenerator:
        lanes, given = self._lanes, commands.payload
        wide: Value = named(m, "wide", given.format == FP16.port_code)
        loops = [
            Loop(TILE_K // lanes - 1, Const(lanes) << wide),
            Loop(given.last_key[log2(TILE_K) :], TILE_M * TILE_K),
            Loop(TILE_M - 1, Const(TILE_K) << wide),
        ]
        first = (given.result + Mux(given.online, fragments(STATE_BYTES), 0))[: len(given.result)]
        return self._addresses(m, "p_addresses", commands, in_bytes(first), log2(lanes) + wide, loops)
