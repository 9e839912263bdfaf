"""A batch of matrix products as a program for the tile."""

import itertools
from typing import NamedTuple

import numpy as np

from bwgmma.model.config import TILE_K, TILE_M, TILE_N
from bwgmma.model.matrices import Matrices, pack, pad
from bwgmma.model.profiles import Product
from bwgmma.model.tile.config import KIB, TileConfig
from bwgmma.model.tile.isa import FRAGMENT, SMEM_BASE
from bwgmma.model.tile.requests import issue
from bwgmma.programs.layout import Image, Program
from bwgmma.programs.schedule import Schedule, Slots, slots_in

POSITION_BYTES = TILE_M * TILE_K // 4


class Blocking(NamedTuple):
    """In tiles. A block of C stays in TMEM for all of K, and a panel of B's columns in SMEM if it fits."""

    rows: int
    columns: int
    panel: int
    c_quarters: int  # Of TMEM.


def product_settings(product: Product) -> dict[str, int]:
    return {"a_format": product.a.port_code, "b_format": product.b.port_code, "c_format": product.c.port_code}


def array_cycles(config: TileConfig, product: Product) -> int:
    return TILE_M * TILE_N // config.dot_units * TILE_K // product.rule.group


def _choose(m: int, n: int, k: int, a_slots: int, b_slots: int, c_slots: int, spare_quarters: int) -> Blocking:
    """A tile takes the bus as long as two operations take the array. `c_slots` are those of one quarter."""
    if 4 * k <= a_slots or (m <= 2 and m * k <= a_slots):
        # A stays, and tiles of C are finished one after another, so that their copies out start early.
        quarters = 1 + max(a_slots - 4 * k, 0) * spare_quarters // a_slots
        return Blocking(2 if c_slots > 1 else 1, 1, n if n * k <= b_slots else max(b_slots // 2 // k, 1), quarters)
    if 4 * k <= b_slots and m > 4:
        columns = max(min(4, c_slots // 2), 1)
        return Blocking(1, columns, columns, 1)
    # Nothing stays, so the block of C is as large as can be.
    tiles = max(c_slots * spare_quarters * 5 // 6, 1)
    rows = min(m, 4, tiles)
    return Blocking(rows, tiles // rows, tiles // rows, spare_quarters)


def gemm_program(config: TileConfig, operands: Matrices, c: np.ndarray | None, product: Product) -> Program:
    (batch, m, k), n = operands.a.shape, operands.b.shape[2]
    sparse, image = operands.positions is not None, Image()
    a_row, b_column = TILE_K * product.a.storage_bits // 8, (TILE_K << sparse) * product.b.storage_bits // 8
    b_row, c_row = TILE_N * product.b.storage_bits // 8, TILE_N * product.c.bits // 8
    # B stays as the caller has it, unless a row of its tile would be less than a fragment.
    transposed = abs(operands.b.strides[1]) < abs(operands.b.strides[2]) or b_row < FRAGMENT
    a = image.place(pack(operands.a, product.a.storage_bits), TILE_M, a_row)
    b_tile = (TILE_N, b_column) if transposed else (TILE_K << sparse, b_row)
    b = image.place(pack(operands.b.mT if transposed else operands.b, product.b.storage_bits), *b_tile)
    addend = None if c is None else image.place(pack(c.view(product.c.code_dtype), product.c.bits), TILE_M, c_row)
    d = image.reserve((batch, m, n * product.c.bits // 8), TILE_M, c_row)
    sides = {}
    if operands.scales:
        for name, scales in zip(("a_scales", "b_scales"), (operands.scales[0].mT, operands.scales[1]), strict=True):
            sides[name] = image.place(scales.view(np.uint8), 1, FRAGMENT)
    m_tiles, n_tiles, k_tiles = -(-m // TILE_M), -(-n // TILE_N), -(-k // TILE_K)
    if operands.positions is not None:
        tiled = pad(operands.positions, TILE_M, TILE_K).reshape(batch, m_tiles, TILE_M, k_tiles, TILE_K)
        sides["positions"] = image.place(
            pack(tiled.transpose(0, 3, 1, 2, 4).reshape(batch, k_tiles, -1), 2), 1, POSITION_BYTES
        )

    quarter, a_size, c_size = config.tmem_bytes // 4, TILE_M * a_row, TILE_M * c_row
    b_slots, spare = slots_in(SMEM_BASE, config.smem_bytes, TILE_N * b_column), 3 - bool(sides)
    blocking = _choose(m_tiles, n_tiles, k_tiles, spare * quarter // a_size, len(b_slots), quarter // c_size, spare)
    a_room = config.tmem_bytes - max(blocking.c_quarters * quarter, c_size) - quarter * bool(sides)
    a_slots, c_start = slots_in(0, a_room, a_size), a_room + quarter * bool(sides)
    # Neighbours in turn get different banks, so that the array and a copy out seldom meet.
    c_places = range(c_start, config.tmem_bytes - c_size + 1, c_size)
    c_slots = Slots(sorted(c_places, key=lambda place: (place % KIB, place % quarter // (2 * KIB), place)))
    if not (len(a_slots) and len(b_slots)):
        raise ValueError(f"this tile's memories are too small for a product of {product.a.name} and {product.b.name}")
    assert len(c_slots) >= blocking.rows * blocking.columns
    side_slots: dict[str, Slots] = {  # In banks of their own, where TMEM is large enough.
        "a_scales": slots_in(a_room, quarter // 8, FRAGMENT),
        "b_scales": slots_in(a_room + quarter // 8, quarter // 8, FRAGMENT),
        "positions": slots_in(a_room + quarter // 4, quarter * 3 // 4, POSITION_BYTES),
    }

    schedule, cycles = Schedule(config), array_cycles(config, product)
    settings = product_settings(product) | {"b_transposed": int(transposed), "integer_saturate": int(product.saturate)}
    settings |= {"scaled": int(bool(operands.scales)), "sparse": int(sparse)}

    def multiply(which: int, i: int, j: int, step: int) -> None:
        target = c_slots.take((which, i, j))[0] if addend is None else addend.fetch(schedule, c_slots, which, i, j)
        left = a.fetch(schedule, a_slots, which, i, step)
        right = b.fetch(schedule, b_slots, which, *((j, step) if transposed else (step, j)))
        extra = {
            name: side.fetch(schedule, side_slots[name], which, step, j if name == "b_scales" else i)
            for name, side in sides.items()
        }
        request = issue("bwgmma_zero" if addend is None and step == 0 else "bwgmma", left, right, target)
        depth = min(k - step * TILE_K, TILE_K)
        schedule.add(
            "array", cycles, request, (left, right, *extra.values()), (target,), **settings, **extra, depth=depth
        )
        if step == k_tiles - 1:
            d.store(schedule, target, which, i, j)

    for which, panel, top in itertools.product(
        range(batch), range(0, n_tiles, blocking.panel), range(0, m_tiles, blocking.rows)
    ):
        rows, panel_end = range(top, min(top + blocking.rows, m_tiles)), min(panel + blocking.panel, n_tiles)
        for first in range(panel, panel_end, blocking.columns):
            columns = range(first, min(first + blocking.columns, panel_end))
            for step, j, i in itertools.product(range(k_tiles), columns, rows):
                multiply(which, i, j, step)
    return Program(schedule.requests(), image, d, (batch, m, n), product.c.dtype)
