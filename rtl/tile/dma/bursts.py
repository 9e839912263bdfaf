"""The rows of a copy as AXI bursts."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal
from amaranth.lib import stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile.constants import FRAGMENT_SIZE
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.pipeline import StreamPipeline
from bwgmma.rtl.lib.slices import optional_skid, ready_for_next
from bwgmma.rtl.lib.streams import assign, fires, stream_of
from bwgmma.rtl.tile.dma.axi import INCREMENTING, NORMAL_BUFFERABLE
from bwgmma.rtl.tile.plan import COUNT_BITS, GLOBAL_BITS, in_bytes

BURST_BITS = 4  # No burst crosses a multiple of 16 beats, and so none crosses 4 KiB.
HALF = GLOBAL_BITS // 2
ROWS = {"global_address": GLOBAL_BITS, "stride": GLOBAL_BITS, "last_row": COUNT_BITS, "last_fragment": COUNT_BITS}


class Bursts(Block):
    """One burst a cycle. `length` is one less than its beats, and `last` marks a copy's last burst."""

    i: stream.Interface
    o: stream.Interface

    def __init__(self) -> None:
        burst = {"address": GLOBAL_BITS, "length": BURST_BITS, "last": 1}
        super().__init__({"i": In(stream_of(ROWS)), "o": Out(stream_of(burst))})

    def build(self, m: Module) -> None:
        rows = optional_skid(m, "rows_skid", self._rows(m))
        address = Signal(GLOBAL_BITS, reset_less=True)
        left = Signal(COUNT_BITS, reset_less=True)
        last_row = Signal(reset_less=True)
        room = named(m, "room", ~address[:BURST_BITS])
        ends_row = named(m, "ends_row", ~left[BURST_BITS:].any() & (left[:BURST_BITS] <= room))
        assign(m, self.o.p, address=address, length=Mux(ends_row, left, room), last=ends_row & last_row)
        m.d.comb += rows.ready.eq(~self.o.valid | (self.o.ready & ends_row))
        with m.If(rows.ready):
            m.d.sync += [self.o.valid.eq(rows.valid), Cat(address, left, last_row).eq(rows.payload)]
        with m.Elif(fires(self.o)):
            m.d.sync += [address.eq((address[BURST_BITS:] + 1) << BURST_BITS), left.eq(left - room - 1)]

    def _rows(self, m: Module) -> stream.Interface:
        """The address's upper half runs a stage behind its lower half, which halves the carry chain."""
        given = self.i.payload
        early = stream_of({}).create()
        rows = stream_of({"address": GLOBAL_BITS, "last_fragment": COUNT_BITS, "last": 1}).create()
        copy: Any = Signal(given.shape(), reset_less=True)
        low = Signal(HALF + 1, reset_less=True)
        left = Signal(COUNT_BITS, reset_less=True)
        first = Signal(reset_less=True)
        m.d.comb += self.i.ready.eq(ready_for_next(early.valid, early.ready & (left == 0)))
        with m.If(self.i.ready):
            m.d.sync += [
                early.valid.eq(self.i.valid),
                copy.eq(given),
                low.eq(given.global_address[:HALF]),
                left.eq(given.last_row),
                first.eq(1),
            ]
        with m.Elif(fires(early)):
            m.d.sync += [low.eq(low[:HALF] + copy.stride[:HALF]), left.eq(left - 1), first.eq(0)]
            m.d.sync += early.valid.eq(left != 0)

        pipe = StreamPipeline(m, early, rows)
        high = Signal(GLOBAL_BITS - HALF, reset_less=True)
        pipe.load(high, Mux(first, copy.global_address[HALF:], high + copy.stride[HALF:] + low[HALF]), when=early.valid)
        rest, held_low = pipe.hold("rest", Cat(copy.last_fragment, left == 0)), pipe.hold("low", low[:HALF])
        pipe.cut()
        m.d.comb += rows.payload.eq(Cat(held_low.now, high, rest.now))
        pipe.finish(1)
        return rows


def bursts_of(m: Module, command: Any) -> tuple[stream.Interface, stream.Interface]:
    """The handshake that takes the command, and its bursts."""
    m.submodules.bursts = bursts = Bursts()
    assign(m, bursts.i.p, **{name: command[name] for name in ROWS})
    return bursts.i, optional_skid(m, "bursts_skid", bursts.o)


def address_channel(m: Module, bus: Any, prefix: str, burst: Any) -> stream.Interface:
    """Drives AR or AW from registers. Returns the handshake by which it takes `burst`."""
    taken, offered = stream_of({}).create(path=("burst",)), stream_of({}).create(path=(prefix,))
    pipe = StreamPipeline(m, taken, offered)
    address, length = pipe.hold("burst_address", burst.address), pipe.hold("burst_length", burst.length)
    pipe.cut()
    pipe.finish(1)
    fields = {
        "addr": in_bytes(address.now),
        "len": length.now,
        "size": Const(FRAGMENT_SIZE),
        "burst": INCREMENTING,
        "cache": NORMAL_BUFFERABLE,
        "valid": offered.valid,
    }
    m.d.comb += [getattr(bus, prefix + name).eq(value) for name, value in fields.items()]
    m.d.comb += offered.ready.eq(getattr(bus, f"{prefix}ready"))
    return taken
