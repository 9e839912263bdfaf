"""The short cut through long jobs: a stretch of instructions that recurs is timed a few times, not every time.

Two stretches are alike if they have the same kinds of instructions, from the same places in the program, and so have
the stretches before them. Only their addresses differ. A job that never repeats itself is timed in full.
"""

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from bwgmma.model.timing.program import END, Issue
from bwgmma.model.timing.tile import TimedTile

MIN_LENGTH = 64  # Instructions. The tile holds at most 26, so a stretch hardly feels any but the one before it.
TIMED = frozenset({1, 2, *(4**n for n in range(2, 16))})  # The occurrences of a stretch that are timed.
_KIND = operator.itemgetter(1)


def run(tile: TimedTile, issues: Iterator[Issue]) -> list[int]:
    """Returns what `tile.tally()` would be at the job's end if every stretch were timed."""
    counts, samples = Counter[tuple[int, int]](), defaultdict[tuple[int, int], list[np.ndarray]](list)
    skipped: list[Issue] = []
    total, before = tile.tally(), 0
    for stretch, own in _stretches(issues):
        key, before = (before, own), own
        counts[key] += 1
        if counts[key] not in TIMED:
            skipped = stretch
            continue
        tile.issue(skipped)  # It leaves the queues as this stretch would find them.
        skipped, start = [], tile.tally()
        if _KIND(stretch[-1]) != END:
            tile.issue(stretch)
        else:
            tile.issue(stretch[:-1])
            tile.drain(stretch[-1][0])
        samples[key].append(tile.tally() - start)
    total = total + sum(np.sum(samples[key], axis=0) * count / len(samples[key]) for key, count in counts.items())
    return np.rint(total).astype(np.int64).tolist()


def _stretches(issues: Iterator[Issue]) -> Iterator[tuple[list[Issue], int]]:
    """Each with a hash of its kinds. A cut goes before the rarest kind in reach, so cuts keep step with the loops."""
    seen, held, kinds = Counter[int](), list[Issue](), list[int]()
    while True:
        more = list(itertools.islice(issues, 2 * MIN_LENGTH - len(held)))
        held += more
        kinds += (new := list(map(hash, map(_KIND, more))))
        if len(held) < 2 * MIN_LENGTH or _KIND(held[-1]) == END:
            yield held, hash(tuple(kinds))
            return
        seen.update(new)
        cut = kinds.index(min(kinds[MIN_LENGTH:], key=seen.__getitem__), MIN_LENGTH)
        yield held[:cut], hash(tuple(kinds[:cut]))
        del held[:cut], kinds[:cut]
