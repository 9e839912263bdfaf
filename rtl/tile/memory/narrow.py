"""TMEM and SMEM behind one read and one write of a fragment a cycle: enough for a slow array, with no crossbar."""

from itertools import combinations

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream

from bwgmma.model.tile.isa import FRAGMENT
from bwgmma.rtl.lib.logic import named, one_hot_select, word_at
from bwgmma.rtl.lib.pipeline import Held, Pipeline
from bwgmma.rtl.lib.ram import Ram
from bwgmma.rtl.lib.slices import skid_after
from bwgmma.rtl.lib.streams import assign, count_up, fires, stream_of
from bwgmma.rtl.tile.memory.banks import FRAGMENT_BITS, SharedMemory
from bwgmma.rtl.tile.plan import Plan

PARTS = {"wanted": 1, "strobes": FRAGMENT, "data": FRAGMENT_BITS}


class NarrowMemory(SharedMemory):
    """Ports have local addresses. They take turns, a fragment at a time."""

    def __init__(self, plan: Plan, reads: tuple[int, ...], writes: tuple[int, ...]) -> None:
        self._plan = plan
        super().__init__(plan.local_bits, reads, writes, 2)

    def build(self, m: Module) -> None:
        rams = [Ram(FRAGMENT_BITS, 2**bits, FRAGMENT) for bits in (self._plan.tmem_bits, self._plan.smem_bits)]
        m.submodules.tmem, m.submodules.smem = rams
        reads, writes = (
            [_fragments(m, f"{kind}{n}", port.request, self._widths[kind][n]) for n, port in enumerate(ports)]
            for kind, ports in (("read", self.reads), ("write", self.writes))
        )
        self._report(m, rams)
        self._read(m, rams, *_take_turns(m, "read", reads))
        self._write(m, rams, *_take_turns(m, "write", writes))
        m.d.sync += self.conflict.eq(Cat(each.valid & ~each.ready for each in reads + writes).any())

    def _read(self, m: Module, rams: list[Ram], granted: Value, request: data.View) -> None:
        pipe = Pipeline(m)
        reader, address = Held(pipe, "reader", granted, reset=True), pipe.hold("read_address", request.address)
        enables = pipe.hold("read_enables", request.wanted << request.address[-1])
        is_final = pipe.hold("read_is_final", request.final)
        pipe.cut()

        for ram, enable in zip(rams, enables.now, strict=True):
            m.d.comb += [ram.read_enable.eq(enable), ram.read_address.eq(address.now)]
        pipe.cut()

        words = [pipe.hold(f"word{n}", ram.read_data) for n, ram in enumerate(rams)]  # A block RAM is slow to answer.
        pipe.cut()

        fragment = pipe.hold("fragment", one_hot_select(zip(enables.now, (word.now for word in words), strict=True)))
        pipe.cut()

        for n, port in enumerate(self.reads):
            earlier = Signal(len(port.data) - FRAGMENT_BITS, name=f"read{n}_earlier", reset_less=True)
            pipe.load(earlier, port.data[FRAGMENT_BITS:], when=reader.now[n])
            m.d.comb += [port.data.eq(Cat(earlier, fragment.now)), port.arrived.eq(reader.now[n] & is_final.now)]

    def _write(self, m: Module, rams: list[Ram], granted: Value, request: data.View) -> None:
        pipe = Pipeline(m)
        address, fragment = pipe.hold("write_address", request.address), pipe.hold("write_data", request.data)
        strobes = [pipe.hold(f"strobes{n}", Mux(request.address[-1] == n, request.strobes, 0)) for n in range(2)]
        written = Held(pipe, "written", Mux(request.final, granted, 0), reset=True)
        finished = Held(pipe, "finished", Mux(request.final & request.last, granted, 0), reset=True)
        pipe.cut()

        for ram, each in zip(rams, strobes, strict=True):
            m.d.comb += [ram.write_enable.eq(each.now), ram.write_address.eq(address.now)]
            m.d.comb += ram.write_data.eq(fragment.now)
        for n, port in enumerate(self.writes):
            m.d.comb += [port.written.eq(written.now[n]), port.finished.eq(finished.now[n])]


def _fragments(m: Module, name: str, request: stream.Interface, width: int) -> stream.Interface:
    """A request for each fragment of a wide one. `final` marks the last of them."""
    fields = {key: PARTS.get(key, field.width) for key, field in request.payload.shape()}
    narrow, position = stream_of({**fields, "final": 1}).create(path=(name,)), Signal(range(width), name=f"{name}_at")
    count_up(m, position, width, fires(narrow))
    values = {key: word_at(position, request.p[key], PARTS[key]) if key in PARTS else request.p[key] for key in fields}
    assign(m, narrow.p, **values | {"address": request.p.address + position, "final": position == width - 1})
    m.d.comb += [narrow.valid.eq(request.valid), request.ready.eq(narrow.ready & narrow.p.final)]
    return skid_after(m, f"{name}_skid", narrow)


def _take_turns(m: Module, name: str, requests: list[stream.Interface]) -> tuple[Value, data.View]:
    """Serves whichever was served longest ago. Returns a bit for each, and its request or zeros."""
    behind: list[list[Value]] = [[] for _ in requests]
    for (x, first), (y, second) in combinations(enumerate(requests), 2):
        second_leads = Signal(name=f"{name}{y}_leads{x}")
        m.d.sync += second_leads.eq(fires(first) | (second_leads & ~fires(second)))
        behind[x].append(second.valid & second_leads)
        behind[y].append(first.valid & ~second_leads)
    m.d.comb += [each.ready.eq(~Cat(others).any()) for each, others in zip(requests, behind, strict=True)]
    granted = named(m, f"{name}_granted", Cat(map(fires, requests)))
    chosen = one_hot_select(zip(granted, (each.payload.as_value() for each in requests), strict=True))
    return granted, requests[0].payload.shape()(named(m, f"{name}_chosen", chosen))
