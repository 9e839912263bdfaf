"""Puts a program's instructions in the order in which they can start, so that no full queue holds up another.

The tile keeps any order correct. Estimates of time decide only how well the engines overlap.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.isa import FRAGMENT, reset_settings
from bwgmma.model.tile.requests import Request, issue

# Cycles that an instruction takes beyond those for which it occupies its engine.
LATENCY = {"array": 42, "load": 48, "store": 48, "softmax": 60, "vector": 24}


@dataclass
class _Buffer:
    written: int = 0
    read: int = 0
    writer: str = ""


@dataclass
class Schedule:
    """Buffers are named by their local addresses, and must not overlap."""

    config: TileConfig
    _tasks: list[tuple[int, int, Request, dict[str, int]]] = field(default_factory=list)
    _free: dict[str, int] = field(default_factory=lambda: dict.fromkeys(LATENCY, 0))
    _buffers: dict[int, _Buffer] = field(default_factory=dict)

    def add(
        self, engine: str, cycles: int, request: Request, reads: Iterable[int], writes: Iterable[int], **settings: int
    ) -> None:
        sources, targets = ([self._buffers.setdefault(name, _Buffer()) for name in each] for each in (reads, writes))
        start = max([self._free[engine], *(each.written for each in sources), *(each.read for each in targets)])
        for each in targets:
            if not engine == each.writer == "array":  # The array follows itself row by row.
                start = max(start, each.written)
        self._free[engine], done = start + cycles, start + cycles + LATENCY[engine]
        for each in sources:
            each.read = max(each.read, done)
        for each in targets:
            each.written, each.writer = done, engine
        self._tasks.append((start, len(self._tasks), request, settings))

    def copy_in(self, local: int, address: int, rows: int, row_bytes: int, stride: int) -> None:
        request = issue("copy_in", local, address, rows << 16 | row_bytes)
        self.add("load", rows * row_bytes // FRAGMENT, request, (), (local,), load_stride=stride)

    def copy_out(self, local: int, address: int, rows: int, row_bytes: int, stride: int) -> None:
        request = issue("copy_out", local, address, rows << 16 | row_bytes)
        self.add("store", rows * row_bytes // FRAGMENT, request, (local,), (), store_stride=stride)

    def requests(self) -> list[Request]:
        """For a tile fresh from reset. The last one is a wait."""
        present, program = reset_settings(self.config), []
        for _, _, request, settings in sorted(self._tasks):
            for name, value in settings.items():
                if present[name] != value:
                    present[name] = value
                    program.append(issue(f"set_{name}", value))
            program.append(request)
        return [*program, issue("tcgen05_cp_wait")]


class Slots:
    """Buffers that are reused in turn, each remembering what it holds."""

    def __init__(self, addresses: Sequence[int]) -> None:
        self._addresses, self._next = addresses, 0
        self._holding: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self._addresses)

    def take(self, content: Hashable) -> tuple[int, bool]:
        """Where the content is, and whether it has yet to be put there."""
        if content in self._holding:
            return self._holding[content], False
        if len(self._holding) == len(self):
            del self._holding[next(iter(self._holding))]
        self._holding[content] = address = self._addresses[self._next]
        self._next = (self._next + 1) % len(self)
        return address, True


def slots_in(start: int, room: int, size: int) -> Slots:
    return Slots(range(start, start + room - size + 1, size))
