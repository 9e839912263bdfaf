"""A slow array's own pace. With all 16 rows its operands have so much time that it never waits; with few it does."""

import functools

from bwgmma.model.config import TILE_M, TILE_N
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.constants import fragments
from bwgmma.model.timing import latencies
from bwgmma.model.timing.array import ROW_OF_C, TO_LAND, Products, groups_of, row_bytes
from bwgmma.model.timing.banks import PLACES, Port, Traffic, read_port, reader_places, write_port


@functools.lru_cache(maxsize=1 << 10)
def column_of(config: TileConfig, products: Products) -> tuple[float, Traffic]:
    """The cycles of one column among many, and its accesses to TMEM."""
    rows, passes, pace = products.rows, products.passes, TILE_N // config.dot_units
    is_kept = rows <= config.short_rows and groups_of(config, products.fmt) == 1
    # The passes on one C follow each other, and two on different ones may be under way together.
    through_tmem = pace + latencies.array(config.dot) + latencies.turning(config, ROW_OF_C) + TO_LAND
    waiting = through_tmem / 2 if passes == 1 else latencies.array(config.dot) if is_kept else through_tmem
    one_pass = max(rows * pace, _storing_b(config, products), waiting)
    if config.is_narrow:
        of_c = fragments(ROW_OF_C) / (passes if is_kept else 1)
        one_pass = max(one_pass, 1 + _reads_of_b(config, products) + rows * (_width(config) + of_c))
    return passes * one_pass, _traffic(config, products, is_kept, one_pass / rows)


def first_b(config: TileConfig, products: Products) -> int:
    """The cycles that the first B takes to load. In a narrow memory it takes turns with the first rows of A and C."""
    ahead = min(products.rows, reader_places(config, PLACES)) * (_width(config) + fragments(ROW_OF_C))
    return max(_storing_b(config, products), (_reads_of_b(config, products) + ahead) * config.is_narrow)


def _storing_b(config: TileConfig, products: Products) -> int:
    """A RAM takes a column of B at once, but a row only a column's part at a time."""
    if products.is_w4:
        return TILE_N * config.array.expander_turns
    return TILE_N * TILE_N if config.array.keeps_b_in_ram and not products.is_transposed else TILE_N


def _width(config: TileConfig) -> int:
    """A port reads so many fragments of a narrow memory, wanted or not."""
    return fragments(config.dot.operand_bits // 8)


def _reads_of_b(config: TileConfig, products: Products) -> int:
    """Four-bit weights come as the multipliers, and then as pairs of columns."""
    return (1 + TILE_N // 2 if products.is_w4 else TILE_N) * (_width(config) << config.sparse)


def _traffic(config: TileConfig, products: Products, is_kept: bool, pace: float) -> Traffic:
    """A step is a row. It reads and writes C in each pass, unless the array keeps the sums."""
    groups, row = groups_of(config, products.fmt), row_bytes(config, products.fmt)
    piece, c_row = row // groups, TILE_N * products.c_format.bits // 8
    steps = [(n, m) for n in range(products.passes) for m in range(products.rows)]
    a = read_port(config, [(n // groups * TILE_M + m) * row + n % groups * piece for n, m in steps], piece)
    is_blank = products.from_zero and not config.is_narrow
    c = read_port(config, [None if (is_kept if n else is_blank) else m * c_row for n, m in steps], c_row)
    d = write_port(config, [None if is_kept and n else m * c_row for n, m in steps], c_row)
    if not config.is_narrow:
        return Traffic((a, c), (d,), pace)
    b = Port(((0, 0),) * _reads_of_b(config, products), products.rows, 1, a.places, a.delay)  # SMEM shares the port.
    return Traffic((a, b, c), (d,), pace)
