"""The two copy engines. All bursts have one ID, so data and responses come back in order."""

from typing import Any

from amaranth.hdl import Module, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import Out

from bwgmma.model.tile.constants import FRAGMENT_SIZE
from bwgmma.model.tile.isa import FRAGMENT
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.streams import fires, fork, join, queue_of, stream_of
from bwgmma.rtl.tile.dma.axi import AXI_READ, AXI_WRITE
from bwgmma.rtl.tile.dma.bursts import BURST_BITS, ROWS, address_channel, bursts_of
from bwgmma.rtl.tile.engines.engine import Commands, Engine
from bwgmma.rtl.tile.frontend.operands import Wires
from bwgmma.rtl.tile.memory.access import read, write
from bwgmma.rtl.tile.memory.addresses import Loop
from bwgmma.rtl.tile.plan import FAULT_INFO, Plan, in_bytes

OUTSTANDING_WRITES = 64  # Reads need no record, so they have no limit.


class CopyEngine(Engine):
    """`error` offers the instruction of a transfer that failed. `waiting` says that the bus holds it up."""

    full_depth = 4
    keeps_order = True
    bus: Any
    local: Any
    error: stream.Interface
    waiting: Signal

    def __init__(self, plan: Plan, reads: dict[str, int], writes: dict[str, int], bus: dict[str, Any]) -> None:
        own = {"bus": Out(wiring.Signature(bus)), "error": Out(stream.Signature(FAULT_INFO)), "waiting": Out(1)}
        super().__init__(plan, reads, writes, plan.local_bits, **own)

    @classmethod
    def command_layout(cls, plan: Plan) -> data.StructLayout:
        """A bus error comes long after dispatch, so a copy carries what the status would say of it."""
        return data.StructLayout({"local": plan.local_bits, **ROWS, "fault_info": FAULT_INFO})

    @staticmethod
    def _fields(x: Wires) -> dict[str, Value]:
        return {"local": x.start("copy_in", "local"), **x.transfer()}

    def _local_steps(
        self, m: Module, commands: stream.Interface, tag: dict[str, Any] | None = None
    ) -> stream.Interface:
        given = commands.payload
        row = Loop(given.last_row, in_bytes(given.last_fragment + 1))
        return self._addresses(
            m,
            "addresses",
            commands,
            in_bytes(given.local),
            FRAGMENT_SIZE,
            [Loop(given.last_fragment, FRAGMENT), row],
            tag=tag,
        ).o

    def _report(self, m: Module, failed: Value, fault_info: data.View) -> None:
        """While one error waits, later ones could never be the earliest."""
        with m.If(~self.error.valid):
            m.d.sync += self.error.valid.eq(failed)
        with m.Elif(self.error.ready):
            m.d.sync += self.error.valid.eq(0)
        held = Signal(FAULT_INFO.size, reset_less=True)
        with m.If(~self.error.valid):
            m.d.sync += held.eq(fault_info)
        m.d.comb += self.error.payload.eq(held)


class LoadEngine(CopyEngine):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, {}, {"local": 1}, AXI_READ)

    @classmethod
    def commands(cls, x: Wires) -> Commands:
        return [(x.is_any("tcgen05_cp", "copy_in"), cls._fields(x))]

    def build(self, m: Module) -> None:
        bus, given = self.bus, self.command.payload
        (rows, bursts), commands = bursts_of(m, given), queue_of(m, "commands", given, self._depth)
        fork(m, self.command, rows, commands.i)
        fork(m, bursts, address_channel(m, bus, "ar", bursts.payload))

        # Beats go straight to their place, with no buffer. A bank that is taken holds up the bus through `rready`.
        steps = self._local_steps(m, commands.o, {"fault_info": commands.o.p.fault_info})
        beats = stream_of({}).create()
        m.d.comb += [beats.valid.eq(bus.rvalid), bus.rready.eq(beats.ready)]
        write(m, "beat", steps, beats, bus.rdata, self.local, FRAGMENT_SIZE)
        self._report(m, fires(beats) & bus.rresp[1], steps.p.tag.fault_info)
        m.d.comb += [self.done.eq(self.local.finished), self.waiting.eq(steps.valid & ~bus.rvalid)]


class StoreEngine(CopyEngine):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, {"local": 1}, {}, AXI_WRITE)

    @classmethod
    def commands(cls, x: Wires) -> Commands:
        return [(x.is_any("tcgen05_cb", "copy_out"), cls._fields(x))]

    def build(self, m: Module) -> None:
        bus, given = self.bus, self.command.payload
        (rows, bursts), commands = bursts_of(m, given), queue_of(m, "commands", given, self._depth)
        fault_infos = queue_of(m, "fault_infos", given.fault_info, self._depth)
        fork(m, self.command, rows, commands.i, fault_infos.i)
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
        # A store is done only when its last response is back, since a wait promises that it has landed.
        answered = named(m, "answered", bus.bvalid & bus.bready)
        self._report(m, answered & bus.bresp[1], fault_infos.o.payload)
        m.d.comb += [
            bus.wvalid.eq(beats.valid),
            beats.ready.eq(bus.wready),
            bus.wdata.eq(fragments.p.data),
            bus.wstrb.eq(-1),
            bus.wlast.eq(last),
            bus.bready.eq(unanswered.o.valid & fault_infos.o.valid),
            unanswered.o.ready.eq(answered),
            fault_infos.o.ready.eq(self.done),
            self.done.eq(answered & unanswered.o.payload),
            self.waiting.eq(bus.wvalid & ~bus.wready),
        ]
