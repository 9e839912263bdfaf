"""The bridge from the tile's `m_axi` to LiteDRAM.

LiteDRAM's own AXI front end answers OKAY to any address, loses data behind a controller wider than the bus, and turns
the SDRAM round between reading and writing after every burst.
"""

from typing import Any

from litex.gen import LiteXModule
from litex.soc.interconnect import stream
from litex.soc.interconnect.axi import RESP_DECERR, RESP_OKAY
from migen import Array, If, Mux, Replicate, Signal, log2_int

from bwgmma.model.tile.constants import FRAGMENT, FRAGMENT_SIZE

BEAT_BITS = 8 * FRAGMENT
READS_IN_FLIGHT = 64  # In beats: well over the controller's latency.
WRITES_IN_FLIGHT = 32
BEATS_IN_A_TURN = 256  # The most that one direction moves while the other waits.


class _Module(LiteXModule):
    """Migen makes these two on demand, which a type checker cannot see."""

    comb: Any
    sync: Any


class SdramBridge(_Module):
    """Serves the tile's `axi` from a new port of LiteDRAM's `crossbar`, as `size` bytes from the address `origin`.

    A burst that is not wholly within those gets DECERR, and never reaches the SDRAM. A write is answered once the
    controller has taken its data. Bursts must be as the tile makes them: of one ID, incrementing, and of whole beats.
    """

    def __init__(self, axi: Any, crossbar: Any, origin: int, size: int) -> None:
        # LiteDRAM's converter serves narrower controllers well. With a wider one, each beat is a lane of a word.
        controller_bits = crossbar.controller.data_width
        if controller_bits < BEAT_BITS and BEAT_BITS % controller_bits:
            raise ValueError(f"a controller of {controller_bits} bits does not divide the tile's beat of {BEAT_BITS}")
        port = crossbar.get_port(data_width=max(controller_bits, BEAT_BITS))
        lane_bits = (port.data_width // BEAT_BITS).bit_length() - 1  # LiteX too leaves out bits past a power of two.
        size = min(size, FRAGMENT << (port.address_width + lane_bits))

        self.reads = _Reads(axi, port, _Beats(axi.ar, origin, size, lane_bits))
        self.writes = _Writes(axi, port, _Beats(axi.aw, origin, size, lane_bits))
        self._take_turns(port.cmd)

    def _take_turns(self, command: Any) -> None:
        """Turning the SDRAM round takes many cycles, so a direction keeps its turn for as long as it has beats."""
        reads, writes = self.reads, self.writes
        is_writing, moved = Signal(), Signal(max=BEATS_IN_A_TURN)
        self.comb += [
            command.valid.eq(Mux(is_writing, writes.asks, reads.asks)),
            command.addr.eq(Mux(is_writing, writes.beats.word, reads.beats.word)),
            command.we.eq(is_writing),
            reads.granted.eq(command.valid & command.ready & ~is_writing),
            writes.granted.eq(command.valid & command.ready & is_writing),
        ]
        other_asks = Mux(is_writing, reads.asks, writes.asks)
        turn_is_over = ~command.valid | (command.ready & (moved == BEATS_IN_A_TURN - 1))
        self.sync += [
            If(command.valid & command.ready, moved.eq(moved + 1)),
            If(other_asks & turn_is_over, is_writing.eq(~is_writing), moved.eq(0)),
        ]


class _Beats(_Module):
    """The beats of an address channel's bursts, one at a time. Each lies in a `lane` of a `word` of the controller."""

    def __init__(self, bursts: Any, origin: int, size: int, lane_bits: int) -> None:
        self.valid, self.ready, self.last, self.refused = Signal(), Signal(), Signal(), Signal()
        self.lanes = 1 << lane_bits
        place, remaining = Signal(len(bursts.addr) - FRAGMENT_SIZE), Signal.like(bursts.len)
        self.word, self.lane = place[lane_bits:], place[:lane_bits] if lane_bits else 0

        first, start, end = bursts.addr[FRAGMENT_SIZE:], origin // FRAGMENT, (origin + size) // FRAGMENT
        after = Signal(len(place) + 1)  # One bit more, so that it cannot wrap.
        self.comb += [
            after.eq(first + bursts.len + 1),
            self.last.eq(remaining == 0),
            bursts.ready.eq(~self.valid | (self.ready & self.last)),
        ]
        self.sync += If(
            bursts.ready,
            self.valid.eq(bursts.valid),
            self.refused.eq((first < start) | (after > end)),
            place.eq(first - start),
            remaining.eq(bursts.len),
        ).Elif(self.ready, place.eq(place + 1), remaining.eq(remaining - 1))

    @property
    def lane_layout(self) -> tuple[str, int]:
        return "lane", max(1, log2_int(self.lanes))


class _Reads(_Module):
    """The controller cannot hold back read data, so a beat takes its place in `owed` before it `asks` for them."""

    def __init__(self, axi: Any, port: Any, beats: _Beats) -> None:
        self.beats, self.asks, self.granted = beats, Signal(), Signal()
        self.owed = owed = stream.SyncFIFO([("refused", 1)], READS_IN_FLIGHT)
        self.asked = asked = stream.SyncFIFO([beats.lane_layout], READS_IN_FLIGHT)
        self.arrived = arrived = stream.SyncFIFO([("data", BEAT_BITS)], READS_IN_FLIGHT, buffered=True)

        can_go = beats.valid & owed.sink.ready
        self.comb += [
            self.asks.eq(can_go & ~beats.refused),
            beats.ready.eq(self.granted | (can_go & beats.refused)),
            owed.sink.valid.eq(beats.ready),
            owed.sink.refused.eq(beats.refused),
            owed.sink.last.eq(beats.last),
            asked.sink.valid.eq(self.granted),
            asked.sink.lane.eq(beats.lane),
        ]

        lanes = Array(port.rdata.data[n * BEAT_BITS : (n + 1) * BEAT_BITS] for n in range(beats.lanes))
        self.comb += [
            port.rdata.ready.eq(1),
            asked.source.ready.eq(port.rdata.valid),
            arrived.sink.valid.eq(port.rdata.valid),
            arrived.sink.data.eq(lanes[asked.source.lane]),
        ]

        refused, answered = owed.source.refused, axi.r.valid & axi.r.ready
        self.comb += [
            axi.r.valid.eq(owed.source.valid & (refused | arrived.source.valid)),
            axi.r.data.eq(Mux(refused, 0, arrived.source.data)),
            axi.r.resp.eq(Mux(refused, RESP_DECERR, RESP_OKAY)),
            axi.r.last.eq(owed.source.last),
            owed.source.ready.eq(answered),
            arrived.source.ready.eq(answered & ~refused),
        ]


class _Writes(_Module):
    """The controller takes write data when it chooses, valid or not, so a beat `asks` only once its data are here."""

    def __init__(self, axi: Any, port: Any, beats: _Beats) -> None:
        self.beats, self.asks, self.granted = beats, Signal(), Signal()
        self.owed = owed = stream.SyncFIFO([("refused", 1)], WRITES_IN_FLIGHT)  # An entry for each burst.
        # The buffer takes two cycles, and a command at least three to come through the controller.
        layout = [("data", BEAT_BITS), ("strobes", FRAGMENT), beats.lane_layout]
        self.asked = asked = stream.SyncFIFO(layout, WRITES_IN_FLIGHT, buffered=True)

        can_go = beats.valid & axi.w.valid & asked.sink.ready & owed.sink.ready
        self.comb += [
            self.asks.eq(can_go & ~beats.refused),
            beats.ready.eq(self.granted | (can_go & beats.refused)),
            axi.w.ready.eq(beats.ready),
            owed.sink.valid.eq(beats.ready & beats.last),
            owed.sink.refused.eq(beats.refused),
            asked.sink.valid.eq(self.granted),
            asked.sink.data.eq(axi.w.data),
            asked.sink.strobes.eq(axi.w.strb),
            asked.sink.lane.eq(beats.lane),
            asked.sink.last.eq(beats.last),
        ]

        self.comb += [
            port.wdata.valid.eq(asked.source.valid),
            port.wdata.data.eq(Replicate(asked.source.data, beats.lanes)),
            asked.source.ready.eq(port.wdata.ready),
        ]
        for n in range(beats.lanes):
            enables = port.wdata.we[n * FRAGMENT : (n + 1) * FRAGMENT]
            self.comb += enables.eq(Mux(asked.source.lane == n, asked.source.strobes, 0))

        landed = Signal(max=WRITES_IN_FLIGHT + 1)  # Bursts that the controller has taken whole, and are unanswered.
        lands = asked.source.valid & asked.source.ready & asked.source.last
        refused, answered = owed.source.refused, axi.b.valid & axi.b.ready
        self.sync += landed.eq(landed + lands - (answered & (refused == 0)))
        self.comb += [
            axi.b.valid.eq(owed.source.valid & (refused | (landed != 0))),
            axi.b.resp.eq(Mux(refused, RESP_DECERR, RESP_OKAY)),
            owed.source.ready.eq(answered),
        ]
