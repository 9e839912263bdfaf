"""The mean error of each rounding mode, in steps of the result."""

import numpy as np

import bwgmma
from benchmarks.common import table
from bwgmma.model.modes import Rounding

COUNT = 1 << 22
# UE5M3, which has every mode. Each is (low, high, the format's step there).
INPUTS = {
    "Uniform in [1, 2)": (1, 2, 2**-3),
    "Always 1.03": (1.03, 1.03, 2**-3),
    "Uniform below 2^-14 (subnormal)": (0, 2**-14, 2**-17),
}


def run() -> None:
    rows = []
    for mode in Rounding:
        errors = []
        for low, high, step in INPUTS.values():
            x = np.random.default_rng(0).uniform(low, high, COUNT).astype(np.float32)
            y = bwgmma.convert(x, "ue5m3", rounding=mode.name.lower(), seed=1 if mode.is_random else None)
            errors.append(f"{(y.astype(np.float64) - x).mean() / step:+.4f}")
        rows.append((f"`{mode.name.lower()}`", *errors))
    table(("Rounding", *INPUTS), rows)
