"""The local side of a copy: where each fragment of the global rows lies in a block of tiles."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile.constants import FRAGMENT, FRAGMENT_SIZE
from bwgmma.model.tile.isa import SETTINGS
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.slices import ready_for_next
from bwgmma.rtl.lib.streams import assign, fires, stream_of
from bwgmma.rtl.tile.memory.addresses import SIZE_BITS
from bwgmma.rtl.tile.plan import COUNT_BITS, in_bytes

# Counts are one less. A plain copy has tiles of one fragment, and its block is all in global memory.
BLOCK = {
    "block_last_row": COUNT_BITS,
    "block_last_fragment": COUNT_BITS,
    "last_byte": FRAGMENT_SIZE,
    **{name: SETTINGS[name].high.bit_length() for name in ("tile_width", "tile_height")},
}
PART = {"is_global": 1, "last_byte": FRAGMENT_SIZE}


class BlockAddresses(Block):
    """A step for each fragment, in the order of the global rows. With `fills`, also for the rest of the block."""

    is_generic = True
    i: stream.Interface
    o: stream.Interface

    def __init__(self, local_bits: int, tag: Any, fills: bool) -> None:
        self._local_bits, self._fills = local_bits, fills
        command = {"local": local_bits, "last_row": COUNT_BITS, "last_fragment": COUNT_BITS, **BLOCK, "tag": tag}
        step = {"address": local_bits + FRAGMENT_SIZE, "size": SIZE_BITS, "ends": 1, **PART, "tag": tag}
        super().__init__({"i": In(stream_of(command)), "o": Out(stream_of(step))})

    def build(self, m: Module) -> None:
        given, bits = self.i.payload, self._local_bits
        copy: Any = Signal(given.shape(), reset_less=True)
        address, row_start, band_start = (Signal(bits, name=name, reset_less=True) for name in ("at", "row", "band"))
        fragment = Signal(COUNT_BITS, reset_less=True)
        row = Signal(COUNT_BITS, name="row_count", reset_less=True)
        past_fragments = Signal(reset_less=True)
        past_rows = Signal(reset_less=True)
        across, down = (_ones(given[name], SETTINGS[name].high) for name in ("tile_width", "tile_height"))
        # Each is one less than its distance, and the adders' carry-in makes that up. A band is a row of tiles.
        distances = {
            "to_next_row": across,
            "rows_of_tile": down,
            "to_next_tile": down << given.tile_width,
            "to_next_band": given.block_last_fragment << given.tile_height | down,
        }
        kept = {name: Signal(min(len(value), bits), name=name, reset_less=True) for name, value in distances.items()}

        ends_global_row = named(m, "ends_global_row", fragment == copy.last_fragment)
        ends_row = named(m, "ends_row", fragment == copy.block_last_fragment) if self._fills else ends_global_row
        is_last_global_row = named(m, "is_last_global_row", row == copy.last_row)
        ends = named(m, "ends", ends_row & ((row == copy.block_last_row) if self._fills else is_last_global_row))
        assign(
            m,
            self.o.p,
            address=in_bytes(address),
            size=FRAGMENT_SIZE,
            ends=ends,
            is_global=~(past_fragments | past_rows) if self._fills else 1,
            last_byte=Mux(ends_global_row, copy.last_byte, FRAGMENT - 1),
            tag=copy.tag,
        )
        m.d.comb += self.i.ready.eq(ready_for_next(self.o.valid, self.o.ready & ends))

        ends_tile, ends_band = _is_last(fragment, kept["to_next_row"]), _is_last(row, kept["rows_of_tile"])
        next_band = named(m, "next_band", _beyond(band_start, kept["to_next_band"]))
        next_row = named(m, "next_row", Mux(ends_band, next_band, _beyond(row_start, kept["to_next_row"])))
        with m.If(self.i.ready):
            m.d.sync += [self.o.valid.eq(self.i.valid), copy.eq(given)]
            m.d.sync += [each.eq(given.local) for each in (address, row_start, band_start)]
            m.d.sync += [kept[name].eq(value) for name, value in distances.items()]
            m.d.sync += Cat(fragment, row, past_fragments, past_rows).eq(0)
        with m.Elif(fires(self.o) & ends_row):
            m.d.sync += [self.o.valid.eq(~ends), address.eq(next_row), row_start.eq(next_row), row.eq(row + 1)]
            m.d.sync += [Cat(fragment, past_fragments).eq(0), past_rows.eq(past_rows | is_last_global_row)]
            with m.If(ends_band):
                m.d.sync += band_start.eq(next_band)
        with m.Elif(fires(self.o)):
            m.d.sync += address.eq(_beyond(address, Mux(ends_tile, kept["to_next_tile"], 0)))
            m.d.sync += [fragment.eq(fragment + 1), past_fragments.eq(past_fragments | ends_global_row)]


def strobes_of(step: data.View) -> Value:
    """The bytes of a step's fragment that are in global memory."""
    return Cat(step.is_global & (step.last_byte >= byte) for byte in range(FRAGMENT))


def only(strobes: Value, fragment: Value) -> Value:
    return fragment & Cat(bit.replicate(8) for bit in strobes)


def _ones(count: Value, most: int) -> Value:
    return Cat(count > n for n in range(most))


def _is_last(count: Value, ones: Value) -> Value:
    return (count[: len(ones)] | ~ones).all()


def _beyond(start: Value, one_less: Value) -> Value:
    return (Cat(Const(1), start) + Cat(Const(1), one_less))[1 : len(start) + 1]
