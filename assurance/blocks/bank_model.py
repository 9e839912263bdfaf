"""The rules of a banked memory, cycle by cycle: who is served, and what a read gives."""

from collections.abc import Callable
from dataclasses import dataclass, field

from assurance.blocks.replay import Cycle
from bwgmma.model.tile.isa import FRAGMENT

BITS = 8 * FRAGMENT
ALL = 2**BITS - 1
URGENT_AFTER, OVERDUE_AFTER = 63, 2


@dataclass
class Access:
    """By the address of each fragment that it touches: the fragment's place in the port, its strobes and its data."""

    fragments: dict[int, tuple[int, int, int]]
    last: int = 0
    waited: int = 0


@dataclass
class Posted:
    """A write that waits beside a RAM with one port."""

    address: int
    waited: int = 0


@dataclass
class BankModel:
    """`held` has each port's request, with the ports in order of priority."""

    bank_of: Callable[[int], int]
    single_port: bool
    held: dict[str, Access | None]
    _contents: dict[int, tuple[int, int]] = field(default_factory=dict)  # A fragment, and its bits never written.
    _posted: dict[int, Posted] = field(default_factory=dict)
    _due: Cycle = field(default_factory=Cycle)

    def step(self) -> Cycle:
        """The outputs of this cycle. It empties the ports that it serves."""
        cycle, self._due = self._due, Cycle()
        reads, writes = (
            {port: each for port, each in self.held.items() if each and port.startswith(kind)}
            for kind in ("read", "write")
        )
        asked = {bank for access in reads.values() for bank in self._banks(access)}
        overdue = {bank for bank, each in self._posted.items() if each.waited >= OVERDUE_AFTER}
        emptied = {bank for bank in self._posted if bank in overdue or bank not in asked}
        unready = {each.address for each in self._posted.values()}
        reading = self._served(reads, lambda at: self.bank_of(at) in overdue or at in unready)
        writing = self._served(writes, lambda at: self.bank_of(at) in self._posted.keys() - emptied)
        written = {address for access in writing.values() for address in access.fragments}
        for port in self.held:
            if port.startswith("read"):
                self._due.wanted[f"{port}_arrived"] = port in reading
            else:
                cycle.wanted[f"{port}_written"] = port in writing
                cycle.wanted[f"{port}_finished"] = port in writing and writing[port].last
        for port, access in reading.items():
            self._read(port, access, written)
        for access in writing.values():
            self._write(access)
        self._due.wanted["rams_read"] = sum(1 << bank for each in reading.values() for bank in self._banks(each))
        self._due.wanted["rams_written"] = sum(1 << self.bank_of(address) for address in written)
        if self.single_port:
            kept = {bank: Posted(x.address, x.waited + 1) for bank, x in self._posted.items() if bank not in emptied}
            self._posted = kept | {self.bank_of(address): Posted(address) for address in written}
        self.held |= dict.fromkeys(reading | writing)
        for port, access in self.held.items():
            cycle.wanted[f"{port}_request_ready"] = not access
            if access:
                access.waited += 1
        cycle.wanted["conflict"] = any(self.held.values())
        return cycle

    def _banks(self, access: Access) -> set[int]:
        return set(map(self.bank_of, access.fragments))

    def _served(self, accesses: dict[str, Access], is_refused: Callable[[int], bool]) -> dict[str, Access]:
        """Urgent ones come first. One is served if none before it wants one of its banks, even in vain."""
        served, wanted = {}, set[int]()
        for port, access in sorted(accesses.items(), key=lambda each: each[1].waited < URGENT_AFTER):
            if not self._banks(access) & wanted and not any(map(is_refused, access.fragments)):
                served[port] = access
            wanted |= self._banks(access)
        return served

    def _read(self, port: str, access: Access, being_written: set[int]) -> None:
        data = unknown = 0
        for address, (place, *_) in access.fragments.items():
            value, unwritten = self._contents.get(address, (0, ALL))
            data |= value << BITS * place
            unknown |= (ALL if address in being_written else unwritten) << BITS * place
        self._due.wanted[f"{port}_data"], self._due.unknown[f"{port}_data"] = data, unknown

    def _write(self, access: Access) -> None:
        for address, (_, strobes, data) in access.fragments.items():
            mask = sum(0xFF << 8 * byte for byte in range(FRAGMENT) if strobes >> byte & 1)
            value, unwritten = self._contents.get(address, (0, ALL))
            self._contents[address] = value & ~mask | data & mask, unwritten & ~mask
