"""The two kinds of memory in the design. A block RAM or an SRAM macro can take the place of either."""

from amaranth.hdl import Module, Signal, Value
from amaranth.lib import memory
from amaranth.lib.wiring import In, Out

from bwgmma.rtl.lib.block import Block


class Ram(Block):
    """One write port and one synchronous read port.

    `read_data` holds its value until the next read. No user reads a word in the cycle that writes it, or
    relies on a word that it has not written. Each bit of `write_enable` covers an equal part of a word.
    """

    is_generic = True
    write_enable: Signal
    write_address: Signal
    write_data: Signal
    read_enable: Signal
    read_address: Signal
    read_data: Signal

    def __init__(self, width: int, depth: int, enables: int = 1) -> None:
        self.bits = width * depth
        self._depth = depth
        super().__init__(
            {
                "write_enable": In(enables),
                "write_address": In(range(depth)),
                "write_data": In(width),
                "read_enable": In(1),
                "read_address": In(range(depth)),
                "read_data": Out(width),
            }
        )

    def build(self, m: Module) -> None:
        _store(m, self, self._depth, self.write_address, self.read_address)


class SinglePortRam(Block):
    """As `Ram`, with one address. No user reads and writes in one cycle, or looks at `read_data` after a write."""

    is_generic = True
    address: Signal
    write_enable: Signal
    write_data: Signal
    read_enable: Signal
    read_data: Signal

    def __init__(self, width: int, depth: int, enables: int = 1) -> None:
        self.bits = width * depth
        self._depth = depth
        super().__init__(
            {
                "address": In(range(depth)),
                "write_enable": In(enables),
                "write_data": In(width),
                "read_enable": In(1),
                "read_data": Out(width),
            }
        )

    def build(self, m: Module) -> None:
        _store(m, self, self._depth, self.address, self.address)


def _store(m: Module, ram: Ram | SinglePortRam, depth: int, write_address: Value, read_address: Value) -> None:
    width = len(ram.write_data)
    m.submodules.words = words = memory.Memory(shape=width, depth=depth, init=[])
    write = words.write_port(granularity=width // len(ram.write_enable))
    read = words.read_port()
    m.d.comb += [
        write.en.eq(ram.write_enable),
        write.addr.eq(write_address),
        write.data.eq(ram.write_data),
        read.en.eq(ram.read_enable),
        read.addr.eq(read_address),
        ram.read_data.eq(read.data),
    ]
