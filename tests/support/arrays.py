"""Random arrays."""

import numpy as np


def small_integers(rng, *shape):
    """Their sums are exact, so numpy is the oracle."""
    return rng.integers(-8, 9, shape).astype(np.float32)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)
