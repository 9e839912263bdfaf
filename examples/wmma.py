"""A WMMA-style 16x16x16 FP16 product, written as the tile's instructions.

A, B, C and D are windows of larger matrices, with strides of their own; A and B are row- or column-major.
"""

import sys
from typing import NamedTuple

import numpy as np

from bwgmma import PRESETS, TileConfig
from bwgmma.model.formats import FP16
from bwgmma.model.tile.isa import SMEM_BASE
from bwgmma.model.tile.machine import TileModel
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.requests import Link, Request, issue

SIZE = 16
TMEM_A, TMEM_C = 0, 1024
ROW = 64  # The bytes of 32 FP16 numbers, which is a row of an operand, or of 16 FP32 numbers.


class Window(NamedTuple):
    address: int
    stride: int  # Bytes from one row to the next, or from one column to the next.
    column_major: bool = False


def _load_half_rows(local: int, window: Window) -> list[Request]:
    """16 lines of 16 numbers into lines of 32, whose other half stays zero."""
    return [
        issue("copy_in", local + ROW * n, window.address + window.stride * n, 1 << 16 | 2 * SIZE) for n in range(SIZE)
    ]


def _zeros(local: int) -> list[Request]:
    return [issue("store_word", local + offset) for offset in range(0, SIZE * ROW, 4)]


def load_b(b: Window) -> list[Request]:
    if b.column_major:
        return [*_zeros(SMEM_BASE), issue("set_b_transposed", 1), *_load_half_rows(SMEM_BASE, b)]
    rows = issue("copy_in", SMEM_BASE, b.address, SIZE << 16 | 2 * SIZE)
    return [*_zeros(SMEM_BASE), issue("set_b_transposed", 0), issue("set_load_stride", b.stride), rows]


def load_a(a: Window, memory: GlobalMemory) -> list[Request]:
    """The tile cannot transpose A, so the host gathers a column-major one, two numbers to a word."""
    if not a.column_major:
        return [*_zeros(TMEM_A), *_load_half_rows(TMEM_A, a)]
    columns = np.stack([memory.read(a.address + a.stride * k, 2 * SIZE).view("<u2") for k in range(SIZE)])
    words = np.ascontiguousarray(columns.T).view("<u4")
    return [
        *_zeros(TMEM_A),
        *(issue("store_word", TMEM_A + ROW * m + 4 * n, int(word)) for (m, n), word in np.ndenumerate(words)),
    ]


def wmma(tile: Link, memory: GlobalMemory, d: Window, a: Window, b: Window, c: Window) -> None:
    """D = A @ B + C, with C and D row-major FP32."""
    whole = SIZE << 16 | ROW
    program = [
        *(issue(f"set_{name}_format", FP16.port_code) for name in "ab"),
        issue("set_depth", SIZE),
        *load_a(a, memory),
        *load_b(b),
        issue("set_load_stride", c.stride),
        issue("copy_in", TMEM_C, c.address, whole),
        issue("bwgmma", TMEM_A, SMEM_BASE, TMEM_C),
        issue("set_store_stride", d.stride),
        issue("copy_out", TMEM_C, d.address, whole),
        issue("tcgen05_cp_wait"),
    ]
    if tile.exchange(program, answers=1).interrupt:
        raise RuntimeError("the tile faulted")


def demonstrate(tile: Link, memory: GlobalMemory, a_column_major: bool, b_column_major: bool) -> bool:
    """Whether the result equals numpy's, on whole numbers, whose sums are exact."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 10, (2, 24, 40)).astype(np.float16)
    c = rng.integers(-9, 10, (20, 24)).astype(np.float32)
    for address, matrix in ((0x1000, a), (0x2000, b), (0x3000, c)):
        memory.write(address, matrix)
    windows = Window(0x1000 + 2 * 80 + 16, 80, a_column_major), Window(0x2000 + 32, 80, b_column_major)
    wmma(tile, memory, Window(0x4000, 128), *windows, Window(0x3000 + 96, 96))
    left, right = a[2:18, 8:24].astype(np.float32), b[:16, 16:32].astype(np.float32)
    wanted = (left.T if a_column_major else left) @ (right.T if b_column_major else right) + c[1:17, :16]
    return np.array_equal(memory.read(0x4000, 16 * 128).view(np.float32).reshape(16, 32)[:, :16], wanted)


def main(config: TileConfig = PRESETS["fp16"]) -> int:
    with GlobalMemory([range(0x1000, 0x5000)]) as memory:
        results = {
            (a, b): demonstrate(TileModel(config, memory), memory, a, b) for a in (False, True) for b in (False, True)
        }
    for (a, b), equal in results.items():
        a_order, b_order = ("columns" if column_major else "rows" for column_major in (a, b))
        print(f"A by {a_order}, B by {b_order}: {'equal to' if equal else 'NOT'} numpy's")
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
