"""The tile's corner cases: each instruction, each fault, and each hazard between two engines."""

import itertools
from collections import deque
from collections.abc import Sequence

import numpy as np

from assurance.corners import Bins
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.isa import INSTRUCTIONS, Fault, instruction_of
from bwgmma.model.tile.machine import TileModel
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.requests import Answer, Request
from bwgmma.model.tile.spans import Span

ACCESSES = list(
    dict.fromkeys(
        (each.engine, verb)
        for each in INSTRUCTIONS.values()
        for verb, does in (("reads", each.sources), ("writes", each.destination))
        if does
    )
)
NEAR = 4  # Instructions this close in a program are in the tile together.
Access = tuple[str, str]


def _hazard(first: Access, second: Access) -> str:
    return f"{' '.join(second)} what {' '.join(first)}"


class Watcher(TileModel):
    """Follows a testbench's requests. A span counts as written if its bytes change."""

    def __init__(self, config: TileConfig, memory: GlobalMemory) -> None:
        super().__init__(config, memory)
        hazards = [_hazard(x, y) for x, y in itertools.product(ACCESSES, ACCESSES) if "writes" in (x[1], y[1])]
        faults = [f"fault {fault.name.lower()}" for fault in Fault if fault]
        self.bins: Bins = dict.fromkeys([*INSTRUCTIONS, *faults, *hazards], False)
        self._touched: list[tuple[Span, np.ndarray]] = []
        self._recent: deque[list[tuple[Access, Span]]] = deque(maxlen=NEAR)
        self._faulted = False

    def follow(self, requests: Sequence[Request]) -> Bins:
        self.exchange(requests)
        return self.bins

    def in_tmem(self, address: int, size: int) -> Span:
        return self._noted(super().in_tmem(address, size))

    def in_smem(self, address: int, size: int) -> Span:
        return self._noted(super().in_smem(address, size))

    def _noted(self, span: Span) -> Span:
        self._touched.append((span, span.data.copy()))
        return span

    def _record(self, fault: Fault, word: int) -> None:
        self.bins[f"fault {fault.name.lower()}"] = self._faulted = True
        super()._record(fault, word)

    def execute(self, request: Request) -> Answer | None:
        self._touched, self._faulted = [], False
        answer, instruction = super().execute(request), instruction_of(request.word)
        if instruction and not self._faulted:
            self.bins[instruction.name] = True
            accesses = [
                ((instruction.engine, "reads" if np.array_equal(span.data, before) else "writes"), span)
                for span, before in self._touched
            ]
            for (first, x), (second, y) in itertools.product(itertools.chain(*self._recent), accesses):
                if x.overlaps(y) and _hazard(first, second) in self.bins:
                    self.bins[_hazard(first, second)] = True
            self._recent.append(accesses)
        return answer
