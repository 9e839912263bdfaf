"""A copy as bursts on `m_axi`, as rtl/tile/dma/ cuts it."""

import functools
from typing import NamedTuple

from bwgmma.model.tile.constants import FRAGMENT
from bwgmma.model.tile.memory import PAGE

MAX_BEATS = 16


class Rows(NamedTuple):
    """In global memory. A load that fills its block with zeros takes a cycle for each fragment of them."""

    height: int
    beats: int
    stride: int  # Bytes.
    is_tiled: bool  # Its bursts may cross any border but a page's, and join rows that touch.
    zeros_after_each: int = 0
    zeros_after_all: int = 0

    @property
    def extent(self) -> int:
        """Bytes from the start of the first to the end of the last."""
        return self.stride * (self.height - 1) + self.beats * FRAGMENT


# Bytes from the start of the copy's first page; beats; the cycle in which it is made, from the first row's;
# and the cycles after its last beat in which the tile takes no other.
Burst = tuple[int, int, int, int]


@functools.lru_cache(maxsize=1 << 13)
def bursts_of(rows: Rows, offset: int) -> tuple[Burst, ...]:
    """`offset` is that of the first row in its page. A piece of a row is made in each cycle."""
    border = PAGE if rows.is_tiled else MAX_BEATS * FRAGMENT
    touches = rows.is_tiled and rows.stride == rows.beats * FRAGMENT
    bursts: list[Burst] = []
    made = spare = 0
    for row in range(rows.height):
        address, left = offset + row * rows.stride, rows.beats
        while left:
            room = min((border - address % border) // FRAGMENT, MAX_BEATS)
            beats = min(left, room)
            pause = rows.zeros_after_each if beats == left else 0
            if touches and beats <= spare:
                start, joined, _, paused = bursts[-1]
                bursts[-1] = start, joined + beats, made, paused + pause
                spare -= beats
            else:
                bursts.append((address, beats, made, pause))
                spare = room - beats
            address, left, made = address + beats * FRAGMENT, left - beats, made + 1
    start, beats, made, pause = bursts[-1]
    return (*bursts[:-1], (start, beats, made, pause + rows.zeros_after_all))
