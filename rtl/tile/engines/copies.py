"""The two copy engines. All bursts have one ID, so data and responses come back in order."""

from typing import Any

from amaranth.hdl import Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile.constants import FRAGMENT_SIZE
from bwgmma.model.tile.isa import FRAGMENT
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.slices import optional_register
from bwgmma.rtl.lib.streams import assign, fires, fork, join, queue_of, route, stream_of
from bwgmma.rtl.tile.dma.axi import ATTRIBUTES, AXI_READ, AXI_WRITE
from bwgmma.rtl.tile.dma.block import BLOCK, BlockAddresses, only, strobes_of
from bwgmma.rtl.tile.dma.bursts import BURST_BITS, ROWS, address_channel, bursts_of
from bwgmma.rtl.tile.engines.engine import Commands, Engine
from bwgmma.rtl.tile.frontend.operands import Wires, last_fragment, last_row
from bwgmma.rtl.tile.memory.access import read, write
from bwgmma.rtl.tile.memory.pairs import read_pair
from bwgmma.rtl.tile.plan import FAULT_INFO, Plan

OUTSTANDING_WRITES = 64  # Reads need no record, so they have no limit.


class CopyEngine(Engine):
    """`error` offers the instruction of a transfer that failed. `waiting` says that the bus holds it up."""

    full_depth = 4
    keeps_order = True
    bus: Any
    attributes: data.View
    local: Any
    error: stream.Interface
    waiting: Signal

    def __init__(self, plan: Plan, reads: dict[str, int], writes: dict[str, int], bus: dict[str, Any]) -> None:
        own = {"bus": Out(wiring.Signature(bus)), "error": Out(stream.Signature(FAULT_INFO)), "waiting": Out(1)}
        own["attributes"] = In(ATTRIBUTES)
        super().__init__(plan, reads, writes, plan.local_bits, **own)

    @classmethod
    def command_layout(cls, plan: Plan) -> data.StructLayout:
        """A bus error comes long after dispatch, so a copy carries what the status would say of it."""
        return data.StructLayout({"local": plan.local_bits, **ROWS, **BLOCK, "fault_info": FAULT_INFO})

    @staticmethod
    def _fields(x: Wires, tiled: Value) -> dict[str, Value]:
        transfer, fills_rows = x.transfer(), x.op["load_tiles"] & ~x.flag("load_tiles", "keep")
        return {
            "local": x.start("copy_in", "local"),
            **transfer,
            "long_bursts": tiled,
            "block_last_row": Mux(fills_rows, last_row(x["rd"]), transfer["last_row"]),
            "block_last_fragment": Mux(tiled, last_fragment(x["rd"]), transfer["last_fragment"]),
            "last_byte": Mux(tiled, x["extent"][:FRAGMENT_SIZE] - 1, FRAGMENT - 1),
            **{name: Mux(tiled, x[name], 0) for name in ("tile_width", "tile_height")},
        }

    def _local_steps(self, m: Module, given: data.View, *, fills: bool) -> tuple[stream.Interface, stream.Interface]:
        """The handshake that takes the command, and its steps. Only a load needs to know whose each step is."""
        tag = FAULT_INFO if fills else 0
        m.submodules.addresses = addresses = BlockAddresses(self._plan.local_bits, tag, fills)
        command = Signal(addresses.i.payload.shape(), name="block")
        assign(m, command, **{name: given[name] for name in ("local", "last_row", "last_fragment", *BLOCK)})
        assign(m, command, tag=given.fault_info)
        commands = queue_of(m, "commands", command, self._depth)
        wiring.connect(m, commands.o, addresses.i)
        return commands.i, addresses.o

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
        return [(x.is_any("tcgen05_cp", "copy_in", "load_tiles"), cls._fields(x, x.op["load_tiles"]))]

    def build(self, m: Module) -> None:
        bus, given = self.bus, self.command.payload
        (rows, bursts), (block, steps) = bursts_of(m, given), self._local_steps(m, given, fills=True)
        fork(m, self.command, rows, block)
        fork(m, bursts, address_channel(m, bus, "ar", bursts.payload, self.attributes))

        # Beats go straight to their place, with no buffer. A bank that is taken holds up the bus through `rready`.
        beats = stream_of({}).create()
        needs_beat = named(m, "needs_beat", steps.valid & steps.p.is_global)
        m.d.comb += [beats.valid.eq(bus.rvalid | ~needs_beat), bus.rready.eq(beats.ready & needs_beat)]
        write(m, "beat", steps, beats, only(strobes_of(steps.payload), bus.rdata), self.local, FRAGMENT_SIZE)
        self._report(m, bus.rvalid & bus.rready & bus.rresp[1], steps.p.tag)
        m.d.comb += [self.done.eq(self.local.finished), self.waiting.eq(needs_beat & ~bus.rvalid)]


class StoreEngine(CopyEngine):
    def __init__(self, plan: Plan) -> None:
        self.reads: dict[str, int] = dict.fromkeys(("even", "odd") if plan.config.is_fast else ("local",), 1)
        super().__init__(plan, self.reads, {}, AXI_WRITE)

    @classmethod
    def commands(cls, x: Wires) -> Commands:
        return [(x.is_any("tcgen05_cb", "copy_out", "store_tiles"), cls._fields(x, x.op["store_tiles"]))]

    def build(self, m: Module) -> None:
        bus, given = self.bus, self.command.payload
        (rows, bursts), (block, steps) = bursts_of(m, given), self._local_steps(m, given, fills=False)
        fault_infos = queue_of(m, "fault_infos", given.fault_info, self._depth)
        fork(m, self.command, rows, block, fault_infos.i)
        burst = bursts.payload
        # Bursts are numbered, and `finals` has the number of each command's last one.
        asked, landed = (Signal(range(2 * OUTSTANDING_WRITES), name=name) for name in ("asked", "landed"))
        lengths, finals = queue_of(m, "lengths", burst.length, 5), queue_of(m, "finals", asked, self._depth)
        place = stream_of({}).create()
        route(
            m,
            bursts,
            (address_channel(m, bus, "aw", burst, self.attributes), 1),
            (lengths.i, 1),
            (place, 1),
            (finals.i, burst.last),
        )
        m.d.sync += [asked.eq(asked + fires(bursts)), landed.eq(landed + (bus.bvalid & bus.bready))]
        m.d.comb += place.ready.eq((asked ^ landed) != OUTSTANDING_WRITES)

        ports = [getattr(self, name) for name in self.reads]
        fragments = (
            read_pair(m, "reader", steps, ports) if ports[1:] else read(m, "reader", steps, ports[0], FRAGMENT_SIZE)
        )
        strobes = named(m, "strobes", strobes_of(fragments.p.step))
        beats = stream_of({}).create()
        sent = Signal(BURST_BITS)
        last = named(m, "last_beat", sent == lengths.o.payload)
        join(m, fragments, lengths.o, beats, release=last)
        with m.If(fires(beats)):
            m.d.sync += sent.eq((sent + 1) * ~last)
        # A store is done only when its last response is back, since a wait promises that it has landed.
        is_due = landed != optional_register(m, "asked", asked)  # Not before `finals` can show it.
        answered = named(m, "answered", bus.bvalid & bus.bready)
        self._report(m, answered & bus.bresp[1], fault_infos.o.payload)
        m.d.comb += [
            bus.wvalid.eq(beats.valid),
            beats.ready.eq(bus.wready),
            bus.wdata.eq(only(strobes, fragments.p.data)),  # The rest may never have been written.
            bus.wstrb.eq(strobes),
            bus.wlast.eq(last),
            bus.bready.eq(is_due & fault_infos.o.valid),
            finals.o.ready.eq(self.done),
            fault_infos.o.ready.eq(self.done),
            self.done.eq(answered & finals.o.valid & (finals.o.payload == landed)),
            self.waiting.eq(bus.wvalid & ~bus.wready),
        ]
