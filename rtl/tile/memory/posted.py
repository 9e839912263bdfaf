"""A bank whose RAM has one port, which halves its area. A write waits beside it for a cycle without a read."""

from amaranth.hdl import Module, Mux, Signal, Value
from amaranth.lib.wiring import In, Out

from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.ram import SinglePortRam

PATIENCE = 2  # The array reads a bank in at most this many cycles in a row.


class PostedBank(Block):
    """The ports of a `Ram`. A write needs `takes_write`. A read needs `is_wanted`, and a row that is not refused."""

    is_generic = True
    write_enable: Signal
    write_address: Signal
    write_data: Signal
    read_enable: Signal
    read_address: Signal
    read_data: Signal
    is_wanted: Signal
    takes_write: Signal
    holds: Signal
    held_address: Signal
    is_overdue: Signal

    def __init__(self, width: int, depth: int, enables: int) -> None:
        self._ram = SinglePortRam(width, depth, enables)
        address = range(depth)
        inputs = {"write_enable": enables, "write_address": address, "write_data": width}
        inputs |= {"read_enable": 1, "read_address": address, "is_wanted": 1}
        outputs = {"read_data": width, "takes_write": 1, "holds": 1, "held_address": address, "is_overdue": 1}
        super().__init__({name: In(x) for name, x in inputs.items()} | {name: Out(x) for name, x in outputs.items()})

    def refuses(self, row: Value) -> Value:
        return self.is_overdue | (self.holds & (row == self.held_address))

    def build(self, m: Module) -> None:
        m.submodules.ram = ram = self._ram
        strobes = Signal.like(self.write_enable, name="strobes", reset_less=True)
        address = Signal.like(self.write_address, name="address", reset_less=True)
        word = Signal.like(self.write_data, name="word", reset_less=True)
        waited = Signal(PATIENCE)
        writes = named(m, "writes", self.holds & (self.is_overdue | ~self.is_wanted))
        takes = named(m, "takes", self.write_enable.any())
        m.d.sync += [self.holds.eq(takes | ~self.takes_write), waited.eq(Mux(self.takes_write, 0, waited << 1 | 1))]
        with m.If(takes):
            m.d.sync += [strobes.eq(self.write_enable), address.eq(self.write_address), word.eq(self.write_data)]
        m.d.comb += [
            self.takes_write.eq(~self.holds | writes),
            self.held_address.eq(address),
            self.is_overdue.eq(waited[-1]),
            ram.address.eq(Mux(writes, address, self.read_address)),
            ram.write_enable.eq(Mux(writes, strobes, 0)),
            ram.write_data.eq(word),
            ram.read_enable.eq(self.read_enable),
            self.read_data.eq(ram.read_data),
        ]
