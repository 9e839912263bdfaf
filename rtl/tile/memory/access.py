"""Pieces of memory as streams. A piece is 2^size bytes, aligned to its size or to a fragment."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile.constants import FRAGMENT_SIZE
from bwgmma.model.tile.isa import FRAGMENT
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.slices import gated
from bwgmma.rtl.lib.streams import assign, fires, join_all, queue_of, route, short_queue, stream_of
from bwgmma.rtl.lib.style import Style, present_style
from bwgmma.rtl.tile.memory.banks import FRAGMENT_BITS, read_port, write_port

ROUND_TRIP = 4  # From a step until its place in the queues is free again: enough for a read every cycle.
MORE_ON_AN_FPGA = 4  # There the way is longer, and places cost next to nothing.


class Reader(Block):
    """Reads the piece of each step, to the low end of `data`. With `blank`, it reads nothing and gives zeros.

    No piece is smaller than 2^smallest bytes. It has `places` for so many, or by default what the full rate needs.
    """

    is_generic = True
    i: stream.Interface
    blank: Signal
    o: stream.Interface
    port: Any

    def __init__(self, step: Any, width: int, smallest: int, places: int = ROUND_TRIP) -> None:
        self._width, self._smallest = width, smallest
        self._places = places + MORE_ON_AN_FPGA * (present_style() is Style.FPGA)
        result = stream_of({"data": width * FRAGMENT_BITS, "step": step})
        port = read_port(step["address"].width - FRAGMENT_SIZE, width)
        super().__init__({"i": In(stream.Signature(step)), "blank": In(1), "o": Out(result), "port": Out(port)})

    def build(self, m: Module) -> None:
        step, request, places = self.i.payload, self.port.request, self._places
        # The memory cannot be stalled, so each read has its place in the queues before it starts.
        steps, arrived = queue_of(m, "steps", step, places), queue_of(m, "arrived", self.port.data, places)
        in_flight = Signal(range(places + 1))
        m.d.sync += in_flight.eq(in_flight + fires(self.i) - fires(self.o))
        has_place = named(m, "has_place", in_flight != places)
        wanted = Cat(1, *(step.size >= FRAGMENT_SIZE + n.bit_length() for n in range(1, self._width)))
        assign(m, request.p, address=step.address[FRAGMENT_SIZE:], wanted=Mux(self.blank, 0, wanted))
        m.d.comb += [
            request.valid.eq(self.i.valid & has_place),
            self.i.ready.eq(request.ready & has_place),
            steps.i.valid.eq(fires(self.i)),
            arrived.i.valid.eq(self.port.arrived),
        ]
        join_all(m, self.o, steps.o, arrived.o)
        first = arrived.o.payload[:FRAGMENT_BITS]
        for bit in reversed(range(self._smallest, FRAGMENT_SIZE)):
            half = 8 << bit
            first = Cat(Mux(steps.o.p.address[bit], first[half : 2 * half], first[:half]), first[half:])
        assign(m, self.o.p, data=Cat(first, arrived.o.payload[FRAGMENT_BITS:]), step=steps.o.payload)


def read(
    m: Module,
    name: str,
    steps: stream.Interface,
    port: Any,
    smallest: int,
    *,
    blank: Value | int = 0,
    allowed: Value | int = 1,
    places: int = ROUND_TRIP,
) -> stream.Interface:
    """The stream of the steps' pieces. A step waits until it is `allowed`."""
    m.submodules[name] = reader = Reader(steps.payload.shape(), len(port.request.p.wanted), smallest, places)
    wiring.connect(m, reader.port, wiring.flipped(port))
    wiring.connect(m, gated(m, f"{name}_steps", steps, allowed), reader.i)
    m.d.comb += reader.blank.eq(blank)
    return reader.o


def write(
    m: Module,
    name: str,
    steps: stream.Interface,
    source: stream.Interface,
    piece: Value,
    port: Any,
    smallest: int,
    *,
    finishes: Value | int = 1,
) -> None:
    """Writes `piece` for each transfer of `source`, where its step says. The steps' end counts if it `finishes`."""
    step, request = steps.payload, port.request
    join_all(m, request, steps, source)
    first = Cat(piece, Cat(0).replicate(FRAGMENT_BITS))[:FRAGMENT_BITS]
    for bit in range(smallest, FRAGMENT_SIZE):  # Copies of a small piece fill the fragment.
        half = 8 << bit
        first = named(
            m,
            f"{name}_over{half}",
            Cat(first[:half], Mux(step.size <= bit, first[:half], first[half : 2 * half]), first[2 * half :]),
        )
    agrees = [(step.size > bit, step.address[bit]) for bit in range(FRAGMENT_SIZE)]
    strobes = [
        Cat(
            1,
            *(whole | (set_bit == (byte >> bit & 1)) for bit, (whole, set_bit) in enumerate(agrees) if bit >= smallest),
        ).all()
        for byte in range(FRAGMENT)
    ]
    later = [
        (step.size >= FRAGMENT_SIZE + n.bit_length()).replicate(FRAGMENT)
        for n in range(1, len(request.p.strobes) // FRAGMENT)
    ]
    assign(
        m,
        request.p,
        address=step.address[FRAGMENT_SIZE:],
        strobes=Cat(*strobes, *later),
        data=Cat(first, piece[FRAGMENT_BITS:]),
        last=step.ends[-1] & finishes,
    )


def in_fragments(m: Module, name: str, port: Any) -> Any:
    """A write port for small pieces that fill fragments from their low ends. The memory sees only whole ones."""
    inner: Any = write_port(len(port.request.p.address), len(port.request.p.strobes) // FRAGMENT).create(path=(name,))
    piece, parts = inner.request.payload, []
    for n in range(FRAGMENT - 1):
        given, earlier = piece.data.word_select(n, 8), Signal(8, name=f"{name}_byte{n}", reset_less=True)
        with m.If(inner.request.valid & piece.strobes[n]):
            m.d.sync += earlier.eq(given)
        parts.append(Mux(piece.strobes[n], given, earlier))
    route(m, inner.request, (port.request, piece.strobes[FRAGMENT - 1]))
    strobes, data = Cat(Const(-1, FRAGMENT), piece.strobes[FRAGMENT:]), Cat(*parts, piece.data[8 * len(parts) :])
    assign(m, port.request.p, address=piece.address, strobes=strobes, data=data, last=piece.last)
    return inner


class Completion(Block):
    """Pulses `done` for each command, in order, once its first writer and, if it has one, its second have."""

    is_generic = True
    i: stream.Interface
    first: Signal
    second: Signal
    done: Signal

    def __init__(self, depth: int) -> None:
        self._depth = depth
        super().__init__({"i": In(stream_of({"has_second": 1})), "first": In(1), "second": In(1), "done": Out(1)})

    def build(self, m: Module) -> None:
        m.submodules.commands = commands = short_queue()(self.i.payload.shape(), self._depth)
        wiring.connect(m, wiring.flipped(self.i), commands.i)
        # The two writers finish at their own pace, so each one's lead is counted.
        firsts = Signal(range(self._depth + 1))
        seconds = Signal(range(self._depth + 1))
        has_second = commands.o.p.has_second
        m.d.comb += [
            self.done.eq(commands.o.valid & firsts.any() & (seconds.any() | ~has_second)),
            commands.o.ready.eq(self.done),
        ]
        m.d.sync += [
            firsts.eq(firsts + self.first - self.done),
            seconds.eq(seconds + self.second - (self.done & has_second)),
        ]
