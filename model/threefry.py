"""The seeded generator: random bits that depend on a seed and an element's index alone."""

import numpy as np

from bwgmma.model.threefry_constants import KEY_PARITY, ROTATIONS, ROUNDS, ROUNDS_PER_KEY


def threefry2x32(key: tuple[int, int], low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two uint32 words for each counter (low, high)."""
    keys = (*key, key[0] ^ key[1] ^ KEY_PARITY)
    x, y = low + np.uint32(keys[0]), high + np.uint32(keys[1])
    for done in range(1, ROUNDS + 1):
        turn = ROTATIONS[(done - 1) % len(ROTATIONS)]
        x += y
        y = (y << turn | y >> 32 - turn) ^ x
        injection, rest = divmod(done, ROUNDS_PER_KEY)
        if rest == 0:
            x += np.uint32(keys[injection % 3])
            y += np.uint32((keys[(injection + 1) % 3] + injection) % 2**32)
    return x, y


def random_words(seed: int, offset: int, count: int) -> np.ndarray:
    """For each index from `offset` on, word `index % 2` of counter `index // 2` under key (seed, 0)."""
    skipped = offset % 2
    counters = np.arange((skipped + count + 1) // 2, dtype=np.uint64) + np.uint64(offset // 2)
    words = threefry2x32((seed, 0), counters.astype(np.uint32), (counters >> 32).astype(np.uint32))
    return np.stack(words, axis=-1).reshape(-1)[skipped : skipped + count]
