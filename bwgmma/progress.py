"""Work in pieces, which bounds memory and lets a long run show its progress."""

import itertools
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

QUIET_SECONDS = 3.0
PIECE = 1 << 15  # Elements at a time, few enough for the processor's cache.


def slices(count: int, size: int) -> list[slice]:
    size = max(size, 1)
    return [slice(low, min(low + size, count)) for low in range(0, count, size)]


def blocks(shape: tuple[int, ...], size: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cover an array of this shape in C order, each with at most `size` elements."""
    cuts = []
    for length in reversed(shape):
        cuts.insert(0, slices(length, size))
        size //= max(length, 1)
    return itertools.product(*cuts)


def pieces_of(values: np.ndarray, size: int) -> Iterator[np.ndarray]:
    values = np.atleast_1d(values)
    return (values[part] for part in blocks(values.shape, size))


class Progress:
    """A bar on standard error, which appears only once a run has proved long."""

    def __init__(self, label: str, *, shown: bool = True) -> None:
        self._bar = tqdm(
            desc=label,
            total=1.0,
            delay=QUIET_SECONDS,
            mininterval=1.0,
            miniters=0,
            disable=not shown,
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
        )
        self._start, self._share = 0.0, 1.0

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def pieces(self, count: int, size: int) -> Iterator[slice]:
        """Slices of `range(count)`. Calls may be nested."""
        start, share = self._start, self._share
        for part in slices(count, size):
            self._start, self._share = (start + share * part.start / count, share * (part.stop - part.start) / count)
            yield part
            self.report(1.0)
        self._start, self._share = start, share

    def report(self, fraction: float) -> None:
        """How much of the present piece is done."""
        self._bar.update(min(self._start + self._share * fraction, 1.0) - self._bar.n)
