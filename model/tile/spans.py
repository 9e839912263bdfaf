"""The memory that an instruction touches, and the faults that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bwgmma.model.formats import Format
from bwgmma.model.matrices import unpack
from bwgmma.model.tile.isa import FRAGMENT, Fault


class Refused(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def require(condition: object, fault: Fault) -> None:
    if not condition:
        raise Refused(fault)


@dataclass(frozen=True)
class Span:
    memory: np.ndarray
    start: int
    size: int
    alignment: int = FRAGMENT

    @property
    def data(self) -> np.ndarray:
        return self.memory[self.start : self.start + self.size]

    def codes(self, fmt: Format) -> np.ndarray:
        return unpack(self.data.copy(), fmt.storage_bits) & (2 ** (fmt.bits + fmt.ignored_bits) - 1)

    def numbers(self, fmt: Format) -> np.ndarray:
        return self.data.copy().view(fmt.dtype)

    def store(self, *parts: np.ndarray) -> None:
        self.data[:] = np.frombuffer(b"".join(part.tobytes() for part in parts), np.uint8)

    def overlaps(self, other: "Span") -> bool:
        return self.memory is other.memory and max(self.start, other.start) < min(
            self.start + self.size, other.start + other.size
        )


def check(written: Span | None, read: Sequence[Span] = (), in_place: Sequence[Span] = ()) -> None:
    """`in_place` are sources that may start where the destination does."""
    spans = [*read, *in_place, *([written] if written else [])]
    require(all(span.start % span.alignment == 0 for span in spans), Fault.MISALIGNED)
    require(all(0 <= span.start <= len(span.memory) - span.size for span in spans), Fault.RANGE)
    if written:
        apart = [*read, *(span for span in in_place if span.start != written.start)]
        require(not any(map(written.overlaps, apart)), Fault.OVERLAP)
