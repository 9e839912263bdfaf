"""Softmax's error bound."""

import numpy as np

import bwgmma
from bwgmma.model.rounding import narrow_to_odd
from tests.support.oracles import bits, float64_softmax


def assert_within_bound(scores, fmt, scale=1.0, out_scale=1.0, backend="model"):
    got = bits(bwgmma.softmax(scores, to=fmt.name, scale=scale, out_scale=out_scale, backend=backend))
    valid = (scores < np.inf).all(axis=-1)
    assert (got[~valid] == fmt.magnitude_mask).all()
    p = out_scale * float64_softmax(scores[valid], float(np.float32(scale)))
    low, high = (bits(narrow_to_odd(p * (1 + e)).astype(fmt.dtype)) for e in (-(2.0**-13), 2.0**-13))
    assert ((low <= got[valid]) & (got[valid] <= high)).all()
