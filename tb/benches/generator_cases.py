"""Seeds and indices that send a long carry through one of the generator's adders.

Random ones hardly ever do. But each step of Threefry can be undone, so we choose a step's operands and work back.
"""

import numpy as np

from bwgmma.model.threefry_constants import KEY_PARITY, ROTATIONS, ROUNDS, ROUNDS_PER_KEY


def long_carries(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """uint32 seeds, and uint64 indices of even elements. About half of the indices have lost the bit that aims them."""
    seeds, x, y = rng.integers(0, 2**32, (3, count), np.uint32)
    keys = (seeds, np.zeros_like(seeds), seeds ^ np.uint32(KEY_PARITY))
    steps = [(done, is_key) for done in range(ROUNDS + 1) for is_key in (False, True)]
    steps = [(done, is_key) for done, is_key in steps if (done % ROUNDS_PER_KEY == 0 if is_key else done)]
    chosen = rng.integers(0, len(steps), count)
    for n, (done, is_key) in reversed(list(enumerate(steps))):
        # A sum whose low bits are all zeros has carried through every one of them.
        zeros = np.where(chosen == n, rng.integers(8, 32, count), 0).astype(np.uint32)
        # Ones above them are where that carry stops, though it could have run on.
        ones = np.where((chosen == n) & (rng.random(count) < 0.7), 2**32 - 1, 0).astype(np.uint32)
        x, y = (x | ones) >> zeros << zeros, (y | ones) >> zeros << zeros
        if is_key:
            injection = done // ROUNDS_PER_KEY
            x, y = x - keys[injection % 3], y - keys[(injection + 1) % 3] - np.uint32(injection)
        else:
            turn = ROTATIONS[(done - 1) % len(ROTATIONS)]
            y = np.where(chosen == n, rng.integers(0, 2**32, count, np.uint32), y) ^ x
            y = y >> turn | y << 32 - turn
            x = x - y
    return seeds, (y.astype(np.uint64) << np.uint64(32) | x) << np.uint64(1)
