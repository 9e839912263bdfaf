"""A memory of a few RAMs, shared by ports that each move up to a few fragments a cycle."""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile.isa import FRAGMENT
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named, one_hot_select, select
from bwgmma.rtl.lib.ram import Ram
from bwgmma.rtl.lib.slices import optional_register
from bwgmma.rtl.lib.streams import fires, stream_of
from bwgmma.rtl.lib.style import optional_stages
from bwgmma.rtl.tile.memory.posted import PostedBank

FRAGMENT_BITS = 8 * FRAGMENT
PATIENCE_BITS = 6  # A port that has waited 63 cycles goes first.
BankBits = tuple[tuple[int, ...], ...]


def read_port(address_bits: int, width: int) -> wiring.Signature:
    """`wanted` has a bit for each fragment from `address` on; the others read as zero. Latency 2 or more."""
    request = stream_of({"address": address_bits, "wanted": width})
    return wiring.Signature({"request": Out(request), "data": In(width * FRAGMENT_BITS), "arrived": In(1)})


def write_port(address_bits: int, width: int) -> wiring.Signature:
    """`written` pulses as a request takes effect, and `finished` with it if that one is marked `last`."""
    request = stream_of(
        {"address": address_bits, "strobes": width * FRAGMENT, "data": width * FRAGMENT_BITS, "last": 1}
    )
    return wiring.Signature({"request": Out(request), "written": In(1), "finished": In(1)})


@dataclass
class _Access:
    """A port's registered request. Slot s holds its fragment whose address is s modulo the port's width."""

    pending: Signal
    granted: Signal
    turn: Signal  # The slot of the first fragment.
    slots: list[data.View]


class SharedMemory(Block):
    """Ports of these widths, in fragments. `conflict` says that one of them waits for another.

    `rams_read` and `rams_written` have a bit for each RAM, a cycle after its access.
    """

    is_generic = True
    reads: list[Any]
    writes: list[Any]
    conflict: Signal
    rams_read: Signal
    rams_written: Signal

    def __init__(self, address_bits: int, reads: tuple[int, ...], writes: tuple[int, ...], rams: int) -> None:
        self._widths = {"read": reads, "write": writes}
        ports = {f"read{n}": In(read_port(address_bits, width)) for n, width in enumerate(reads)}
        ports |= {f"write{n}": In(write_port(address_bits, width)) for n, width in enumerate(writes)}
        super().__init__({**ports, "conflict": Out(1), "rams_read": Out(rams), "rams_written": Out(rams)})
        self.reads, self.writes = ([getattr(self, name) for name in ports if kind in name] for kind in self._widths)

    def _report(self, m: Module, rams: list[Any]) -> None:
        m.d.sync += [
            self.rams_read.eq(Cat(ram.read_enable for ram in rams)),
            self.rams_written.eq(Cat(ram.write_enable.any() for ram in rams)),
        ]


class BankedMemory(SharedMemory):
    """Each bit of a bank's number is the parity of some bits of a fragment's address.

    `bank_bits` starts with (0,), (1,), ... up to the widest port. The first of each is left out of the RAMs' addresses.
    Ports that want different banks proceed together. Otherwise the earlier port goes first.
    """

    def __init__(
        self,
        fragments: int,
        bank_bits: BankBits,
        reads: tuple[int, ...],
        writes: tuple[int, ...],
        single_port: bool = False,
    ) -> None:
        address_bits, self._bank_bits = (fragments - 1).bit_length(), bank_bits
        self._row_bits = [bit for bit in range(address_bits) if all(bit != each[0] for each in bank_bits)]
        self._single_port = single_port
        super().__init__(address_bits, reads, writes, 1 << len(bank_bits))

    def build(self, m: Module) -> None:
        kind = PostedBank if self._single_port else Ram
        banks: list[Any] = [kind(FRAGMENT_BITS, 1 << len(self._row_bits), FRAGMENT) for _ in self.rams_read]
        for n, bank in enumerate(banks):
            m.submodules[f"bank{n}"] = bank
        reads = [
            self._accept(m, f"r{n}", port.request, width, {"wanted": 1})
            for n, (port, width) in enumerate(zip(self.reads, self._widths["read"], strict=True))
        ]
        parts = {"strobes": FRAGMENT, "data": FRAGMENT_BITS}
        writes = [
            self._accept(m, f"w{n}", port.request, width, parts)
            for n, (port, width) in enumerate(zip(self.writes, self._widths["write"], strict=True))
        ]
        refusals = _share_ports(m, banks, reads, writes) if self._single_port else {}
        for name, accesses in (("r", reads), ("w", writes)):
            _arbitrate(m, name, accesses, refusals.get(name, [Const(0)] * len(accesses)))
        self._report(m, banks)
        m.d.comb += self.conflict.eq(Cat(each.pending & ~each.granted for each in reads + writes).any())

        for n, bank in enumerate(banks):
            readers, writers = _users(m, f"bank{n}_r", reads, n), _users(m, f"bank{n}_w", writes, n)
            m.d.comb += [
                bank.read_enable.eq(Cat(chosen for chosen, _ in readers).any()),
                bank.read_address.eq(one_hot_select((chosen, slot.row) for chosen, slot in readers)),
                bank.write_enable.eq(one_hot_select((chosen, slot.strobes) for chosen, slot in writers)),
                bank.write_address.eq(one_hot_select((chosen, slot.row) for chosen, slot in writers)),
                bank.write_data.eq(one_hot_select((chosen, slot.data) for chosen, slot in writers)),
            ]
        for n, (port, access) in enumerate(zip(self.reads, reads, strict=True)):
            _deliver(m, f"r{n}", port, access, banks)
        for n, (port, access) in enumerate(zip(self.writes, writes, strict=True)):
            last = Signal(name=f"w{n}_last", reset_less=True)
            with m.If(fires(port.request)):
                m.d.sync += last.eq(port.request.p.last)
            m.d.comb += [port.written.eq(access.granted), port.finished.eq(access.granted & last)]

    def _accept(self, m: Module, name: str, request: stream.Interface, width: int, parts: dict[str, int]) -> _Access:
        layout = data.StructLayout({"wanted": 1, "bank": len(self._bank_bits), "row": len(self._row_bits)} | parts)
        slots = [Signal(layout, name=f"{name}_slot{s}", reset_less=True) for s in range(width)]
        turn, line = (request.p.address[: (width - 1).bit_length()], request.p.address[(width - 1).bit_length() :])
        access = _Access(
            Signal(name=f"{name}_pending"),
            Signal(name=f"{name}_granted"),
            Signal(len(turn), name=f"{name}_turn", reset_less=True),
            [layout(slot) for slot in slots],
        )
        m.d.comb += request.ready.eq(~access.pending | access.granted)
        with m.If(request.ready):
            m.d.sync += access.pending.eq(request.valid)
        # Fragments are rotated to their slots here, so that a bank is wired to one slot of each port and not to all.
        next_line = named(m, f"{name}_next_line", (line + 1)[: len(line)])
        with m.If(fires(request)):
            m.d.sync += access.turn.eq(turn)
            for s, register in enumerate(slots):
                address = Cat(Const(s, len(turn)), Mux(turn > s, next_line, line) if s < width - 1 else line)
                fields = {
                    part: select(
                        turn, [request.p[part].word_select((s - first) % width, bits) for first in range(width)]
                    )
                    for part, bits in parts.items()
                }
                fields.setdefault("wanted", fields.get("strobes", Const(0)).any())
                fields |= {
                    "bank": Cat(Cat(address[bit] for bit in bits).xor() for bits in self._bank_bits),
                    "row": Cat(address[bit] for bit in self._row_bits),
                }
                m.d.sync += Value.cast(register).eq(Cat(fields[field] for field, _ in layout))
        return access


def _share_ports(m: Module, banks: list[PostedBank], reads: list[_Access], writes: list[_Access]) -> dict[str, Any]:
    """Tells each bank whether a read is waiting. Returns for each access whether a bank refuses it."""

    def wishes(access: _Access) -> list[tuple[Value, data.View, PostedBank]]:
        slots = [access.slots[n % len(access.slots)] for n in range(len(banks))]
        return [(slot.wanted & (slot.bank == n), slot, banks[n]) for n, slot in enumerate(slots)]

    for n, bank in enumerate(banks):
        m.d.comb += bank.is_wanted.eq(Cat(each.pending & wishes(each)[n][0] for each in reads).any())
    return {
        "r": [Cat(wants & bank.refuses(slot.row) for wants, slot, bank in wishes(each)).any() for each in reads],
        "w": [Cat(wants & ~bank.takes_write for wants, _, bank in wishes(each)).any() for each in writes],
    }


def _arbitrate(m: Module, name: str, accesses: list[_Access], refused: list[Value]) -> None:
    # A port gets all of its banks in one cycle or none, so nothing holds a bank while it waits for another.
    waited = [Signal(PATIENCE_BITS, name=f"{name}{n}_waited") for n in range(len(accesses))]
    urgent = [named(m, f"{name}{n}_urgent", count.all()) for n, count in enumerate(waited)]
    blocked: list[list[Value]] = [[each] for each in refused]
    for late, second in enumerate(accesses):
        for early, first in enumerate(accesses[:late]):
            step = min(len(first.slots), len(second.slots))
            pairs = [
                (x, y) for s, x in enumerate(first.slots) for t, y in enumerate(second.slots) if (s - t) % step == 0
            ]
            same_bank = Cat(x.wanted & y.wanted & (x.bank == y.bank) for x, y in pairs).any()
            clash = named(m, f"{name}{early}_meets{late}", first.pending & second.pending & same_bank)
            overtakes = urgent[late] & ~urgent[early]
            blocked[early].append(clash & overtakes)
            blocked[late].append(clash & ~overtakes)
    for access, reasons, count, is_urgent in zip(accesses, blocked, waited, urgent, strict=True):
        m.d.comb += access.granted.eq(access.pending & ~reduce(or_, reasons))
        m.d.sync += count.eq(Mux(access.pending & ~access.granted, count + ~is_urgent, 0))


def _users(m: Module, name: str, accesses: list[_Access], bank: int) -> list[tuple[Value, data.View]]:
    """The slot of each port that can reach a bank, and whether it does now."""
    slots = [access.slots[bank % len(access.slots)] for access in accesses]
    return [
        (named(m, f"{name}{n}", access.granted & slot.wanted & (slot.bank == bank)), slot)
        for n, (access, slot) in enumerate(zip(accesses, slots, strict=True))
    ]


def _deliver(m: Module, name: str, port: Any, access: _Access, banks: list[Any]) -> None:
    """The data goes from the RAMs straight to a register of the reader. An FPGA has one more, on the way."""

    def delayed(label: str, value: Value, *, reset: bool = False) -> Signal:
        register = Signal(len(value), name=f"{name}_{label}", reset_less=not reset)
        m.d.sync += register.eq(value)
        return register

    width, fragments = len(access.slots), []
    for s, slot in enumerate(access.slots):
        sources = banks[s::width]
        chosen = delayed(
            f"bank{s}", Cat(slot.wanted & (slot.bank[len(access.turn) :] == n) for n in range(len(sources)))
        )
        fragment = one_hot_select(zip(chosen, (bank.read_data for bank in sources), strict=True))
        fragments.append(optional_register(m, f"{name}_fragment{s}", named(m, f"{name}_fragment{s}", fragment)))
    turn = optional_register(m, f"{name}_turn_read", delayed("turn_read", access.turn))
    was_read = delayed("read", access.granted, reset=True)
    m.d.comb += [
        port.arrived.eq(delayed("arrived", was_read, reset=True) if optional_stages() else was_read),
        port.data.eq(Cat(select(turn, fragments[n:] + fragments[:n]) for n in range(width))),
    ]
