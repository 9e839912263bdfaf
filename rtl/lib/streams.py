"""Queues, forks and joins of valid/ready streams."""

from collections.abc import Mapping
from typing import Any

from amaranth.hdl import Cat, Module, Mux, Shape, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named, one_hot_select
from bwgmma.rtl.lib.ram import Ram
from bwgmma.rtl.lib.style import Style, present_style


def stream_of(fields: Mapping[str, Any]) -> stream.Signature:
    return stream.Signature(data.StructLayout(dict(fields)))


def fires(port: stream.Interface) -> Value:
    return port.valid & port.ready


def fork(m: Module, source: stream.Interface, *sinks: stream.Interface) -> None:
    """Each transfer goes to all sinks in one cycle. No sink's `ready` may depend on its `valid`."""
    m.d.comb += source.ready.eq(Cat(sink.ready for sink in sinks).all())
    for sink in sinks:
        others = [other.ready for other in sinks if other is not sink]
        m.d.comb += sink.valid.eq(Cat(source.valid, *others).all())


def join(
    m: Module, each: stream.Interface, shared: stream.Interface, sink: stream.Interface, release: Value | int = 1
) -> None:
    """Each transfer of `each` waits for one of `shared`, which is taken along when `release` holds."""
    m.d.comb += [
        sink.valid.eq(each.valid & shared.valid),
        each.ready.eq(sink.ready & shared.valid),
        shared.ready.eq(sink.ready & each.valid & release),
    ]


def join_if(
    m: Module, name: str, each: stream.Interface, shared: stream.Interface, needs: Value, release: Value | int = 1
) -> stream.Interface:
    """The handshake of a `join` in which only some transfers of `each` need one of `shared`."""
    sink = stream_of({}).create(path=(name,))
    m.d.comb += [
        sink.valid.eq(each.valid & (shared.valid | ~needs)),
        each.ready.eq(fires(sink)),
        shared.ready.eq(fires(sink) & needs & release),
    ]
    return sink


def join_all(m: Module, sink: stream.Interface, *sources: stream.Interface) -> None:
    """One transfer of each source makes one of the sink."""
    m.d.comb += sink.valid.eq(Cat(source.valid for source in sources).all())
    for source in sources:
        others = [other.valid for other in sources if other is not source]
        m.d.comb += source.ready.eq(Cat(sink.ready, *others).all())


def route(m: Module, source: stream.Interface, *sinks: tuple[stream.Interface, Value | int]) -> None:
    """Like `fork`, to those sinks whose condition holds. With none, the transfer is dropped."""
    free = [sink.ready | ~Value.cast(wanted) for sink, wanted in sinks]
    m.d.comb += source.ready.eq(source.valid & Cat(free).all())  # The conditions mean nothing without it.
    for n, (sink, wanted) in enumerate(sinks):
        m.d.comb += sink.valid.eq(Cat(source.valid, wanted, *free[:n], *free[n + 1 :]).all())


def steer(
    m: Module, source: stream.Interface, condition: Value, chosen: stream.Interface, other: stream.Interface
) -> None:
    """Each transfer goes to one of two sinks. Neither's `valid` depends on a `ready`, so their ways may meet again."""
    m.d.comb += [
        chosen.valid.eq(source.valid & condition),
        other.valid.eq(source.valid & ~condition),
        source.ready.eq(source.valid & Mux(condition, chosen.ready, other.ready)),
    ]


def assign(m: Module, target: Any, **fields: Any) -> None:
    m.d.comb += [target[name].eq(value) for name, value in fields.items()]


def count_up(m: Module, counter: Signal, limit: int, when: Value) -> None:
    """Counts from 0 to `limit - 1` and starts again."""
    with m.If(when):
        m.d.sync += counter.eq(Mux(counter == limit - 1, 0, counter + 1))


def gathered(m: Module, name: str, part: Value, count: int, when: Value) -> Value:
    """The last `count` parts, with the present one on top."""
    earlier = Signal(len(part) * (count - 1), name=name, reset_less=True)
    whole = Cat(earlier, part)
    with m.If(when):
        m.d.sync += earlier.eq(whole[len(part) :])
    return whole


class _Ring:
    """The pointers of a store with this many places, behind a queue's output register."""

    def __init__(self, m: Module, places: int) -> None:
        self._m, self._places = m, places
        self.head = Signal(range(places), name="head")
        self.tail = Signal(range(places), name="tail")
        # Registers of their own, so that no comparison lies on the path of a handshake.
        self.full = Signal(name="full")
        self.empty = Signal(name="empty", init=1)

    def move(self, push: Value, pop: Value) -> None:
        m = self._m
        stored = Signal(range(self._places + 1))
        count_up(m, self.tail, self._places, push)
        count_up(m, self.head, self._places, pop)
        with m.If(push != pop):
            m.d.sync += [
                stored.eq(Mux(push, stored + 1, stored - 1)),
                self.full.eq(push & (stored == self._places - 1)),
                self.empty.eq(pop & (stored == 1)),
            ]


class Queue(Block):
    """First in, first out, in a RAM, with one more place at its output. Latency 2; every output is a register."""

    is_generic = True
    latency = 2
    i: stream.Interface
    o: stream.Interface

    def __init__(self, shape: Any, depth: int) -> None:
        assert depth >= 2
        self._width, self._depth = Shape.cast(shape).width, depth
        super().__init__({"i": In(stream.Signature(shape)), "o": Out(stream.Signature(shape))})

    def build(self, m: Module) -> None:
        m.submodules.ram = ram = Ram(self._width, self._depth)
        ring = _Ring(m, self._depth)
        # The RAM's read register is the queue's output, so it reads only when that is free.
        output_free = named(m, "output_free", self.o.ready | ~self.o.valid)
        push, pop = named(m, "push", fires(self.i)), named(m, "pop", output_free & ~ring.empty)
        ring.move(push, pop)
        with m.If(output_free):
            m.d.sync += self.o.valid.eq(~ring.empty)
        m.d.comb += [
            self.i.ready.eq(~ring.full),
            ram.write_enable.eq(push),
            ram.write_address.eq(ring.tail),
            ram.write_data.eq(self.i.payload),
            ram.read_enable.eq(pop),
            ram.read_address.eq(ring.head),
            self.o.payload.eq(ram.read_data),
        ]


class Buffer(Block):
    """First in, first out, in exactly this many rows of flops. Latency 1; every output is a register."""

    is_generic = True
    latency = 1
    i: stream.Interface
    o: stream.Interface

    def __init__(self, shape: Any, places: int) -> None:
        assert places >= 2
        self._width, self._spares = Shape.cast(shape).width, places - 1
        super().__init__({"i": In(stream.Signature(shape)), "o": Out(stream.Signature(shape))})

    def build(self, m: Module) -> None:
        shown = Signal(self._width, reset_less=True)
        spares = [Signal(self._width, name=f"spare{n}", reset_less=True) for n in range(self._spares)]
        ring, taken = _Ring(m, self._spares), named(m, "taken", fires(self.i))
        output_free = named(m, "output_free", self.o.ready | ~self.o.valid)
        ring.move(named(m, "push", taken & ~(output_free & ring.empty)), named(m, "pop", output_free & ~ring.empty))
        # A word that goes straight to the output is stored as well, which keeps the late `ready` off these enables.
        for n, spare in enumerate(spares):
            with m.If(taken & (ring.tail == n)):
                m.d.sync += spare.eq(self.i.payload)
        sources = [(~ring.empty & (ring.head == n), spare) for n, spare in enumerate(spares)]
        with m.If(output_free):
            m.d.sync += self.o.valid.eq(~ring.empty | self.i.valid)
        with m.If(output_free & (~ring.empty | self.i.valid)):
            m.d.sync += shown.eq(one_hot_select([*sources, (ring.empty, Value.cast(self.i.payload))]))
        m.d.comb += [self.i.ready.eq(~ring.full), self.o.payload.eq(shown)]


def short_queue() -> type[Buffer | Queue]:
    """In standard cells a short RAM would be flops anyway. In an FPGA it is far cheaper than multiplexers."""
    return Queue if present_style() is Style.FPGA else Buffer


def queue_of(m: Module, name: str, payload: Any, depth: int) -> Buffer | Queue:
    """A short queue whose input has this payload. The caller makes the handshake."""
    m.submodules[name] = queue = short_queue()(payload.shape(), depth)
    m.d.comb += queue.i.payload.eq(payload)
    return queue
