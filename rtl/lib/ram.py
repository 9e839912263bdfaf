"""The one kind of memory in the design."""

from amaranth.hdl import Module, Signal
from amaranth.lib import memory
from amaranth.lib.wiring import In, Out

from bwgmma.rtl.lib.block import Block


class Ram(Block):
    """One write port and one synchronous read port; a block RAM or an SRAM macro can take its place.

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
        self._width, self._depth, self._enables = width, depth, enables
        self.bits = width * depth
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
        m.submodules.words = words = memory.Memory(shape=self._width, depth=self._depth, init=[])
        write = words.write_port(granularity=self._width // self._enables)
        read = words.read_port()
        m.d.comb += [
            write.en.eq(self.write_enable),
            write.addr.eq(self.write_address),
            write.data.eq(self.write_data),
            read.en.eq(self.read_enable),
            read.addr.eq(self.read_address),
            self.read_data.eq(read.data),
        ]
