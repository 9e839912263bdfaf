"""Any rearrangement of elements as a few boxes, which a small CPU can go through quickly."""

from collections.abc import Iterator, Sequence

import numpy as np

from bwgmma.images.format import Box


def boxes_of(counters: Sequence[np.ndarray], is_wanted: np.ndarray | None = None) -> list[Box]:
    """The three counters have one shape, and an element for each visit. Its longest axes become the loops."""
    order = np.argsort(counters[0].shape, kind="stable")
    visits = np.stack([each.transpose(order).ravel() for each in counters], axis=1).astype(np.int64)
    if is_wanted is not None:
        visits = visits[is_wanted.transpose(order).ravel()]
    if not len(visits):
        return []
    lines = np.array([(*visits[first], count, *steps) for first, count, steps in _runs(visits, visits[:, :0])])
    starts, inner_loops = lines[:, :3], lines[:, 3:]
    boxes = []
    for first, outer, steps in _runs(starts, inner_loops):
        inner, *inner_steps = inner_loops[first].tolist()
        boxes.append(Box(outer, inner, *np.stack([starts[first], steps, inner_steps], axis=1).ravel().tolist()))
    return boxes


def _runs(moving: np.ndarray, fixed: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """The first row, the count and the steps of each run of rows that move evenly and agree in what is fixed."""
    steps = np.diff(moving, axis=0, append=moving[-1:])
    is_last = np.append(np.diff(fixed, axis=0).any(axis=1), True)
    ends = np.flatnonzero(is_last[1:] | np.diff(steps, axis=0).any(axis=1)) + 1
    first = 0
    while first < len(moving):
        last = first if is_last[first] else int(ends[ends.searchsorted(first, "right")])
        yield first, last - first + 1, steps[first] * (last > first)
        first = last + 1


def visits_of(box: Box) -> list[np.ndarray]:
    """Each of the three counters, as [outer, inner]."""
    outer, inner = np.arange(box.outer)[:, None], np.arange(box.inner)
    counters = np.array(box[2:], np.int64).astype(np.int32).reshape(3, 3).tolist()
    return [start + outer * outer_step + inner * inner_step for start, outer_step, inner_step in counters]
