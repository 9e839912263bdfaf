"""The two copy engines. All bursts have one ID, so data and responses come back in order."""

from typing import Any

from amaranth.hdl import Module, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import Out

from bwgmma.model.tile.isa import FRAGMENT
from bwgmma.rtl.logic import named
from bwgmma.rtl.streams import fires, fork, join, queue_of, stream_of
from bwgmma.rtl.tile.access import read, write
from bwgmma.rtl.tile.axi import AXI_READ, AXI_WRITE
from bwgmma.rtl.tile.bursts import BURST_BITS, address_channel, bursts_of
from bwgmma.rtl.tile.plan import CULPRIT, Engine, Plan, in_bytes
from bwgmma.rtl.tile.walker import FRAGMENT_SIZE, Loop

OUTSTANDING_WRITES = 64  # Reads need no record, so they have no limit.


class CopyEngine(Engine):
    """`error` offers the instruction of a transfer that failed. `waiting` says that the bus holds it up."""

    bus: Any
    local: Any
    error: stream.Interface
    waiting: Signal

    def __init__(self, plan: Plan, name: str) -> None:
        self._depth = plan.entries[name]
        loads = name == "load"
        local = ({}, {"local": 1}) if loads else ({"local": 1}, {})
        own = {
            "bus": Out(wiring.Signature(AXI_READ if loads else AXI_WRITE)),
            "error": Out(stream.Signature(CULPRIT)),
            "waiting": Out(1),
        }
        super().__init__(plan, plan.engine(name, *local, plan.local_bits) | own)

    def _local_steps(
        self, m: Module, commands: stream.Interface, tag: dict[str, Any] | None = None
    ) -> stream.Interface:
        given = commands.payload
        row = Loop(given.last_row, in_bytes(given.last_fragment + 1))
        return self._walk(
            m,
            "walker",
            commands,
            in_bytes(given.local),
            FRAGMENT_SIZE,
            [Loop(given.last_fragment, FRAGMENT), row],
            tag=tag,
        ).o

    def _report(self, m: Module, failed: Value, culprit: data.View) -> None:
        """While one error waits, later ones could never be the earliest."""
        with m.If(~self.error.valid):
            m.d.sync += self.error.valid.eq(failed)
        with m.Elif(self.error.ready):
            m.d.sync += self.error.valid.eq(0)
        held = Signal(CULPRIT.size, reset_less=True)
        with m.If(~self.error.valid):
            m.d.sync += held.eq(culprit)
        m.d.comb += self.error.payload.eq(held)


class LoadEngine(CopyEngine):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, "load")

    def build(self, m: Module) -> None:
        bus, given = self.bus, self.command.payload
        (rows, bursts), commands = bursts_of(m, given, self._fpga), queue_of(m, "commands", given, self._depth)
        fork(m, self.command, rows, commands.i)
        fork(m, bursts, address_channel(m, bus, "ar", bursts.payload))

        steps = self._local_steps(m, commands.o, {"culprit": commands.o.p.culprit})
        beats = stream_of({}).create()
        m.d.comb += [beats.valid.eq(bus.rvalid), bus.rready.eq(beats.ready)]
        write(m, "beat", steps, beats, bus.rdata, self.local, FRAGMENT_SIZE)
        self._report(m, fires(beats) & bus.rresp[1], steps.p.tag.culprit)
        m.d.comb += [self.done.eq(self.local.finished), self.waiting.eq(steps.valid & ~bus.rvalid)]


class StoreEngine(CopyEngine):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, "store")

    def build(self, m: Module) -> None:
        bus, given = self.bus, self.command.payload
        (rows, bursts), commands = bursts_of(m, given, self._fpga), queue_of(m, "commands", given, self._depth)
        culprits = queue_of(m, "culprits", given.culprit, self._depth)
        fork(m, self.command, rows, commands.i, culprits.i)
        burst = bursts.payload
        lengths, unanswered = (
            queue_of(m, "lengths", burst.length, 4),
            queue_of(m, "unanswered", burst.last, OUTSTANDING_WRITES),
        )
        fork(m, bursts, address_channel(m, bus, "aw", burst), lengths.i, unanswered.i)

        fragments = read(m, "reader", self._local_steps(m, commands.o), self.local, FRAGMENT_SIZE)
        beats = stream_of({}).create()
        sent = Signal(BURST_BITS)
        last = named(m, "last_beat", sent == lengths.o.payload)
        join(m, fragments, lengths.o, beats, release=last)
        with m.If(fires(beats)):
            m.d.sync += sent.eq((sent + 1) * ~last)
        answered = named(m, "answered", bus.bvalid & bus.bready)
        self._report(m, answered & bus.bresp[1], culprits.o.payload)
        m.d.comb += [
            bus.wvalid.eq(beats.valid),
            beats.ready.eq(bus.wready),
            bus.wdata.eq(fragments.p.data),
            bus.wstrb.eq(-1),
            bus.wlast.eq(last),
            bus.bready.eq(unanswered.o.valid & culprits.o.valid),
            unanswered.o.ready.eq(answered),
            culprits.o.ready.eq(self.done),
            self.done.eq(answered & unanswered.o.payload),
            self.waiting.eq(bus.wvalid & ~bus.wready),
        ]
