"""The BWGMMA array: a tile of B stays in place while rows of A and C stream past it."""

from amaranth.hdl import Cat, Module, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.config import TILE_K, TILE_N, MmaConfig
from bwgmma.model.formats import E4M3, FP32
from bwgmma.rtl.block import Block
from bwgmma.rtl.dot import Dot
from bwgmma.rtl.logic import named, select
from bwgmma.rtl.streams import Queue, count_up, fires, stream_of

B_TRANSFERS = TILE_N  # B arrives as fast as A does: TILE_K codes at a time.
CODES = data.ArrayLayout(E4M3.bits, TILE_K)
WORDS = data.ArrayLayout(FP32.bits, TILE_N)


class Mma(Block):
    """`d = c + a @ B` for one row a transfer, profile `exact`.

    `b` takes a 32x16 tile in row-major order while the tile before it is in use. `i.last` marks a tile's
    last row; an operation of 16x16x32 is 16 rows. A row takes `16 / dot_units` cycles.

    The dot units never stall: a row only starts when its result has a place in the output queue.
    """

    b: stream.Interface
    i: stream.Interface
    o: stream.Interface

    def __init__(self, config: MmaConfig) -> None:
        self._units = config.dot_units
        self._steps = TILE_N // config.dot_units
        self.latency = self._steps + Dot.latency + Queue.latency
        super().__init__(
            {
                "b": In(stream_of({"data": CODES})),
                "i": In(stream_of({"a": CODES, "c": WORDS, "last": 1})),
                "o": Out(stream_of({"d": WORDS})),
            }
        )

    def build(self, m: Module) -> None:
        row = Signal(self.i.payload.shape(), reset_less=True)
        working, step = Signal(), Signal(range(self._steps))
        finishing = named(m, "finishing", working & (step == self._steps - 1))
        count_up(m, step, self._steps, working)
        m.d.sync += working.eq(fires(self.i) | (working & ~finishing))
        with m.If(fires(self.i)):
            m.d.sync += row.eq(self.i.payload)

        columns, b_ready = self._hold_b(m, retire=finishing & row.last)
        dots = [Dot() for _ in range(self._units)]
        for n, dot in enumerate(dots):
            m.submodules[f"dot{n}"] = dot
            served = range(n, TILE_N, self._units)
            m.d.comb += [
                dot.i.valid.eq(working),
                dot.i.p.a.eq(row.a),
                dot.i.p.b.eq(select(step, [columns[column] for column in served])),
                dot.i.p.c.eq(select(step, [row.c[column] for column in served])),
            ]
        has_room = self._queue_results(m, dots[0].o.valid, Cat(dot.o.p.d for dot in dots))
        m.d.comb += self.i.ready.eq((finishing | ~working) & b_ready & has_room)

    def _hold_b(self, m: Module, retire: Value) -> tuple[list[Signal], Value]:
        """The columns of the tile in use, and whether a row accepted now will find its tile."""
        waiting = [Signal(CODES, name=f"b_waiting{n}", reset_less=True) for n in range(B_TRANSFERS)]
        columns = [Signal(TILE_K * E4M3.bits, name=f"b_column{n}", reset_less=True) for n in range(TILE_N)]
        b_position, b_complete, b_in_use = Signal(range(B_TRANSFERS)), Signal(), Signal()

        vacant = named(m, "b_vacant", ~b_in_use | retire)
        swap = named(m, "b_swap", vacant & b_complete)
        b_ready = named(m, "b_available", ~vacant | b_complete)
        load = named(m, "b_load", fires(self.b))
        m.d.comb += self.b.ready.eq(~b_complete | swap)
        count_up(m, b_position, B_TRANSFERS, load)
        m.d.sync += [
            b_in_use.eq(b_ready),
            b_complete.eq((b_complete & ~swap) | (load & (b_position == B_TRANSFERS - 1))),
        ]
        for n, part in enumerate(waiting):
            with m.If(load & (b_position == n)):
                m.d.sync += part.eq(self.b.p.data)
        codes = [code for part in waiting for code in part]
        with m.If(swap):
            m.d.sync += [column.eq(Cat(codes[n::TILE_N])) for n, column in enumerate(columns)]
        return columns, b_ready

    def _queue_results(self, m: Module, valid: Value, results: Value) -> Value:
        """Gathers the steps of a row for the output. Returns whether one more row has a place."""
        places = self.latency // self._steps + 2
        m.submodules.results = queue = Queue(WORDS, places)
        gathered = Signal(range(self._steps))
        earlier = Signal(len(results) * (self._steps - 1), reset_less=True)
        so_far = Cat(earlier, results)
        count_up(m, gathered, self._steps, valid)
        with m.If(valid):
            m.d.sync += earlier.eq(so_far[len(results) :])
        m.d.comb += [
            queue.i.valid.eq(valid & (gathered == self._steps - 1)),
            queue.i.payload.eq(so_far),
            self.o.valid.eq(queue.o.valid),
            self.o.p.d.eq(queue.o.payload),
            queue.o.ready.eq(self.o.ready),
        ]
        in_flight = Signal(range(places + 1))
        m.d.sync += in_flight.eq(in_flight + fires(self.i) - fires(self.o))
        return in_flight != places
