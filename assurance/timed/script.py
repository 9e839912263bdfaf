"""What the host does in one stretch of the timed bench, and the global memory that it starts from."""

import random
from collections.abc import Iterator

import numpy as np

from assurance.timed.drafts import Draft, Drafter
from bwgmma.model.tile import registers
from bwgmma.model.tile.config import KIB, TileConfig
from bwgmma.model.tile.isa import FRAGMENT, SMEM_BASE
from bwgmma.model.tile.requests import Request, issue, shape
from bwgmma.tb.benches import programs

CONFIG = TileConfig()
TMEM, SMEM = range(CONFIG.tmem_bytes), range(SMEM_BASE, SMEM_BASE + CONFIG.smem_bytes)
DATA, OUTPUT = range(0x3000_0000, 0x3002_0000), range(0x7000_0000, 0x7010_0000)
LONG_JOBS = range(0x6100_0000, 0x6102_0000)
MOST_ROW = 32 * KIB


class Sampled(Request):
    """A read whose value depends on time, so the model does not know it."""


# A number ends a batch of requests, and lets a busy tile run for up to so many cycles.
Steps = Iterator[Request | int]


class Script:
    def __init__(self, seed: int) -> None:
        self.seed, self.rng = seed, random.Random(seed)
        self.drafter = Drafter(self.rng, CONFIG, DATA, OUTPUT)
        self.ranges = [*programs.RANGES, DATA, OUTPUT, LONG_JOBS]
        self.contents = programs.first_contents(seed) | {DATA.start: self.numbers(len(DATA))}
        self._recorded = 0

    def numbers(self, size: int) -> np.ndarray:
        """Bytes that are finite in every operand format, and near 1 as BF16 and as FP32."""
        rng = np.random.default_rng(self.rng.getrandbits(32))
        codes = (rng.normal(size=size // 2).astype(np.float32).view(np.uint32) >> 16).astype("<u2").view(np.uint8)
        return np.where(codes & 0x7C == 0x7C, codes ^ 0x10, codes)

    def fill(self, span: range) -> Steps:
        for start, size in _rows(span):
            yield issue("copy_in", start, self.rng.choice(DATA[:-size:FRAGMENT]), shape(1, size))

    def record(self, span: range) -> Steps:
        """Keeps a result from being overwritten."""
        for start, size in _rows(span):
            at = self._recorded if self._recorded + size <= len(programs.RECORD) else 0
            self._recorded = at + size
            yield issue("copy_out", start, programs.RECORD[at], shape(1, size))

    def send(self, *drafts: Draft) -> Steps:
        for draft in drafts:
            yield from self.drafter.requests(draft)

    def verdict(self, *names: str) -> Iterator[Request]:
        for name in ("fault", *names):
            yield issue("read_register", registers.REGISTERS[name].offset)
        yield issue("clear_fault")


def _rows(span: range) -> Iterator[tuple[int, int]]:
    first, end = span.start // FRAGMENT * FRAGMENT, -(-span.stop // FRAGMENT) * FRAGMENT
    return ((start, min(MOST_ROW, end - start)) for start in range(first, end, MOST_ROW))
