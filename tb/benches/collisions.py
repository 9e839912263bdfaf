"""Short sequences in which engines meet: at one address, or at one bank."""

import random
from collections.abc import Callable, Iterator

from bwgmma.model.tile.config import KIB, TileConfig
from bwgmma.model.tile.isa import FRAGMENT, SMEM_BASE, reset_settings
from bwgmma.model.tile.requests import Request, issue

AREA = 2 * KIB  # Enough for any operand here.
SETTINGS = (
    *("a_format", "b_format", "c_format", "scaled", "sparse", "scale", "keys", "masked", "diagonal"),
    *("convert_from", "convert_to", "rounding", "mx", "convert_scale"),
)


def shape(rows: int, row_bytes: int) -> int:
    return rows << 16 | row_bytes


def _plain_settings(config: TileConfig) -> Iterator[Request]:
    return (issue(f"set_{name}", value) for name, value in reset_settings(config).items() if name in SETTINGS)


def hazard(rng: random.Random, config: TileConfig, source: int, target: int) -> Iterator[Request]:
    """Two instructions that share one area of TMEM and nothing else. `source` and `target` are global."""
    shared, *others = rng.sample(range(0, config.tmem_bytes, AREA), 3)
    accesses: list[Callable[[int], Request]] = [
        lambda own: issue("bwgmma_zero", shared, SMEM_BASE, own),
        lambda own: issue("bwgmma", own, SMEM_BASE, shared),
        lambda _: issue("copy_in", shared, source, shape(1, 512)),
        lambda _: issue("copy_out", shared, target, shape(1, 512)),
        lambda own: issue("softmax_first", shared, own),
        lambda own: issue("softmax_first", own, shared),
        lambda own: issue("convert_rows", shared, own, 8),
        lambda own: issue("convert_rows", own, shared, 16),
        lambda _: issue("tmem_ld", shared // FRAGMENT + rng.randrange(32)),
        lambda _: issue("store_word", shared + 4 * rng.randrange(128), rng.getrandbits(30)),
    ]
    yield from _plain_settings(config)
    yield from (issue("copy_in", each, source + 16 * n, shape(1, AREA)) for n, each in enumerate((shared, *others)))
    yield issue("tcgen05_cp_wait")
    yield from (rng.choice(accesses)(own) for own in others)


def crowd(rng: random.Random, config: TileConfig, source: int) -> Iterator[Request]:
    """The array takes the banks that softmax and the converter write to, so that their pipelines stall."""
    start = rng.randrange(0, config.tmem_bytes, 4 * AREA) + rng.choice([0, KIB])
    c, p, codes, scores = (start + n * AREA for n in (0, 1, 2, 3))
    scores -= start % AREA
    yield from _plain_settings(config)
    yield issue("set_rounding", rng.choice([0, 2 * config.generator]))
    yield issue("copy_in", scores, source, shape(1, AREA))
    for _ in range(2):
        yield from (issue("softmax_first", scores, p), issue("convert_rows", scores, codes, 16))
        yield from [issue("bwgmma_zero", scores, SMEM_BASE, c)] * config.dot_units
