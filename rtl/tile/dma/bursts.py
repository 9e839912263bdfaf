"""The rows of a copy as AXI bursts."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal
from amaranth.lib import stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile.constants import FRAGMENT_SIZE
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.pipeline import StreamPipeline
from bwgmma.rtl.lib.slices import optional_skid, ready_for_next, skid_after
from bwgmma.rtl.lib.streams import assign, fires, stream_of
from bwgmma.rtl.tile.dma.axi import INCREMENTING
from bwgmma.rtl.tile.plan import COUNT_BITS, GLOBAL_BITS, in_bytes

BURST_BITS = 4  # At most 16 beats, which even AXI3 takes.
PAGE_BITS = 12 - FRAGMENT_SIZE
HALF = GLOBAL_BITS // 2
ROWS = {
    "global_address": GLOBAL_BITS,
    "stride": GLOBAL_BITS,
    "last_row": COUNT_BITS,
    "last_fragment": COUNT_BITS,
    "long_bursts": 1,
}
BURST = {"address": GLOBAL_BITS, "length": BURST_BITS, "last": 1}


class Bursts(Block):
    """One burst a cycle. `length` is one less than its beats, and `last` marks a copy's last burst.

    No burst crosses a multiple of 16 beats. With `long_bursts` only AXI's own limit holds, a multiple of 4 KiB, and
    rows that touch each other share a burst.
    """

    i: stream.Interface
    o: stream.Interface

    def __init__(self) -> None:
        super().__init__({"i": In(stream_of(ROWS)), "o": Out(stream_of(BURST))})

    def build(self, m: Module) -> None:
        rows = skid_after(m, "rows_skid", self._rows(m))
        self._join(m, optional_skid(m, "pieces_skid", self._cut(m, rows)))

    def _cut(self, m: Module, rows: stream.Interface) -> stream.Interface:
        """Each row in pieces. `room` is the length to which a piece could grow."""
        pieces = stream_of({**BURST, "room": BURST_BITS, "touches_next": 1}).create(path=("pieces",))
        row: Any = Signal(rows.payload.shape(), reset_less=True)
        address, left = row.address, row.last_fragment
        may_cross = named(m, "may_cross", row.long_bursts & ~address[BURST_BITS:PAGE_BITS].all())
        room = named(m, "room", Mux(may_cross, 2**BURST_BITS - 1, ~address[:BURST_BITS]))
        ends_row = named(m, "ends_row", ~left[BURST_BITS:].any() & (left[:BURST_BITS] <= room))
        is_last = ends_row & row.last
        assign(m, pieces.p, address=address, length=Mux(ends_row, left, room), last=is_last, room=room)
        assign(m, pieces.p, touches_next=row.touches_next & ~is_last)
        m.d.comb += rows.ready.eq(~pieces.valid | (pieces.ready & ends_row))
        with m.If(rows.ready):
            m.d.sync += [pieces.valid.eq(rows.valid), row.eq(rows.payload)]
        with m.Elif(fires(pieces)):
            following = Cat(Mux(may_cross, address[:BURST_BITS], 0), address[BURST_BITS:] + 1)
            m.d.sync += [address.eq(following), left.eq(left - room - 1)]
        return pieces

    def _join(self, m: Module, pieces: stream.Interface) -> None:
        """A burst waits to see the next piece, and takes it in if it fits."""
        held: Any = Signal(pieces.payload.shape(), reset_less=True)
        is_held = Signal()
        spare = Signal(BURST_BITS, reset_less=True)
        joins = named(m, "joins", is_held & held.touches_next & (pieces.p.length < spare))
        assign(m, self.o.p, **{name: held[name] for name in BURST})
        m.d.comb += [
            self.o.valid.eq(is_held & (~held.touches_next | (pieces.valid & ~joins))),
            pieces.ready.eq(~is_held | joins | fires(self.o)),
        ]
        with m.If(~is_held | fires(self.o)):
            m.d.sync += [is_held.eq(pieces.valid), held.eq(pieces.payload), spare.eq(pieces.p.room - pieces.p.length)]
        with m.Elif(pieces.valid & joins):
            m.d.sync += [held.length.eq(held.length + pieces.p.length + 1), spare.eq(spare - pieces.p.length - 1)]
            m.d.sync += [held.last.eq(pieces.p.last), held.touches_next.eq(pieces.p.touches_next)]

    def _rows(self, m: Module) -> stream.Interface:
        """The address's upper half runs a stage behind its lower half, which halves the carry chain."""
        given = self.i.payload
        early = stream_of({}).create()
        flags = dict.fromkeys(("last", "long_bursts", "touches_next"), 1)
        rows = stream_of({"address": GLOBAL_BITS, "last_fragment": COUNT_BITS, **flags}).create()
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
        touches_next = copy.long_bursts & (copy.stride == copy.last_fragment + 1)
        rest = pipe.hold("rest", Cat(copy.last_fragment, left == 0, copy.long_bursts, touches_next))
        held_low = pipe.hold("low", low[:HALF])
        pipe.cut()
        m.d.comb += rows.payload.eq(Cat(held_low.now, high, rest.now))
        pipe.finish(1)
        return rows


def bursts_of(m: Module, command: Any) -> tuple[stream.Interface, stream.Interface]:
    """The handshake that takes the command, and its bursts."""
    m.submodules.bursts = bursts = Bursts()
    assign(m, bursts.i.p, **{name: command[name] for name in ROWS})
    return bursts.i, optional_skid(m, "bursts_skid", bursts.o)


def address_channel(m: Module, bus: Any, prefix: str, burst: Any, attributes: Any) -> stream.Interface:
    """Drives AR or AW from registers. Returns the handshake by which it takes `burst`."""
    taken, offered = stream_of({}).create(path=("burst",)), stream_of({}).create(path=(prefix,))
    pipe = StreamPipeline(m, taken, offered)
    address, length = pipe.hold("burst_address", burst.address), pipe.hold("burst_length", burst.length)
    cache, prot = (pipe.hold(f"burst_{name}", attributes[prefix + name]) for name in ("cache", "prot"))
    pipe.cut()
    pipe.finish(1)
    fields = {
        "addr": in_bytes(address.now),
        "len": length.now,
        "size": Const(FRAGMENT_SIZE),
        "burst": INCREMENTING,
        "cache": cache.now,
        "prot": prot.now,
        "valid": offered.valid,
    }
    m.d.comb += [getattr(bus, prefix + name).eq(value) for name, value in fields.items()]
    m.d.comb += offered.ready.eq(getattr(bus, f"{prefix}ready"))
    return taken
