"""Address generation: nested loops, one step a cycle."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile.constants import FRAGMENT_SIZE
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named, one_hot_select
from bwgmma.rtl.lib.streams import assign, fires, fork, stream_of

SIZE_BITS = 3  # A piece is 2^size bytes.


class Loop(NamedTuple):
    last: Value | int  # One less than its count.
    stride: Value | int  # Bytes.


class Header(NamedTuple):
    """A fragment that comes before each turn of the outermost loop."""

    enabled: Value
    address: Value
    stride: Value | int


class AddressGenerator(Block):
    """The steps of one command after another. Loops are listed from the innermost.

    Bit n of `ends` is set where loops 0 to n all end. `first_turn` holds in the outermost loop's first turn.
    Unless it is `gapless`, a cycle passes between commands, and `i.ready` is a register.
    """

    is_generic = True
    i: stream.Interface
    o: stream.Interface

    def __init__(self, address_bits: int, count_bits: tuple[int, ...], headers: int, tag: Any, gapless: bool) -> None:
        self._loops, self._headers, self._gapless = len(count_bits), headers, gapless
        command = {
            "address": address_bits,
            "size": SIZE_BITS,
            **{f"last{n}": bits for n, bits in enumerate(count_bits)},
            "strides": data.ArrayLayout(address_bits, self._loops),
            "enabled": headers,
            "header_addresses": data.ArrayLayout(address_bits, headers),
            "header_strides": data.ArrayLayout(address_bits, headers),
            "tag": tag,
        }
        step = {
            "address": address_bits,
            "size": SIZE_BITS,
            "header": headers,
            "ends": self._loops,
            "first_turn": 1,
            "tag": tag,
        }
        super().__init__({"i": In(stream_of(command)), "o": Out(stream_of(step))})

    def build(self, m: Module) -> None:
        given, loops = self.i.payload, range(self._loops)
        command: Any = Signal(given.shape(), reset_less=True)
        starts = [Signal.like(given.address, name=f"start{n}", reset_less=True) for n in loops]  # Of each present turn.
        left = [Signal.like(given[f"last{n}"], name=f"left{n}", reset_less=True) for n in loops]
        headers = [Signal.like(given.address, name=f"header{n}", reset_less=True) for n in range(self._headers)]
        due = Signal(self._headers, reset_less=True)
        first_turn = Signal(reset_less=True)

        header = named(m, "header", Cat(bit & ~due[:n].any() for n, bit in enumerate(due)))
        ends = named(m, "ends", Cat(Cat(due, *left[: n + 1]) == 0 for n in loops))
        address = Mux(due.any(), one_hot_select(zip(header, headers, strict=True)), starts[0]) if headers else starts[0]
        size = Mux(due.any(), FRAGMENT_SIZE, command.size)
        assign(
            m, self.o.p, address=address, size=size, header=header, ends=ends, first_turn=first_turn, tag=command.tag
        )
        ending = named(m, "ending", self.o.ready & ends[-1])
        m.d.comb += self.i.ready.eq(~self.o.valid | (ending & self._gapless))

        # Each loop adds its stride to the start of its own turn, so there is no multiplier.
        following = [named(m, f"following{n}", (starts[n] + command.strides[n])[:-1]) for n in loops]
        with m.If(self.i.ready):
            m.d.sync += [self.o.valid.eq(self.i.valid), command.eq(given), due.eq(given.enabled), first_turn.eq(1)]
            m.d.sync += [start.eq(given.address) for start in starts]
            m.d.sync += [count.eq(given[f"last{n}"]) for n, count in enumerate(left)]
            m.d.sync += [each.eq(first) for each, first in zip(headers, given.header_addresses, strict=True)]
        with m.Elif(fires(self.o)):
            m.d.sync += [self.o.valid.eq(~ending), due.eq(due & ~header)]
            for n, each in enumerate(headers):
                with m.If(header[n]):
                    m.d.sync += each.eq(each + command.header_strides[n])
            for n in loops:
                with m.If(~due.any() & ~ends[n] & (ends[n - 1] if n else 1)):
                    m.d.sync += [start.eq(following[n]) for start in starts[: n + 1]]
                    m.d.sync += [left[n].eq(left[n] - 1), *(left[k].eq(command[f"last{k}"]) for k in range(n))]
                    if n == loops[-1]:
                        m.d.sync += [due.eq(command.enabled), first_turn.eq(0)]


def generate_addresses(
    m: Module,
    name: str,
    commands: stream.Interface | None,
    address: Value,
    size: Value | int,
    loops: Sequence[Loop],
    *,
    gapless: bool,
    headers: Sequence[Header] = (),
    tag: dict[str, Any] | None = None,
) -> AddressGenerator:
    """One that takes `commands`, with its fields worked out from them. With None, the caller feeds it."""
    layout = data.StructLayout({key: value.shape() for key, value in (tag or {}).items()})
    count_bits = tuple(len(Value.cast(loop.last)) for loop in loops)
    m.submodules[name] = generator = AddressGenerator(len(address), count_bits, len(headers), layout, gapless)
    if commands is not None:
        fork(m, commands, generator.i)
    fields = generator.i.payload
    assign(m, fields, address=address, size=size, enabled=Cat(header.enabled for header in headers))
    assign(m, fields.tag, **(tag or {}))
    for n, loop in enumerate(loops):
        m.d.comb += [fields[f"last{n}"].eq(loop.last), fields.strides[n].eq(loop.stride)]
    for n, header in enumerate(headers):
        m.d.comb += [fields.header_addresses[n].eq(header.address), fields.header_strides[n].eq(header.stride)]
    return generator
