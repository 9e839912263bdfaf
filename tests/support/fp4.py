"""Builds and products for the tests of FP4."""

import dataclasses

import numpy as np

from bwgmma import DotConfig
from bwgmma.model.formats import E2M1, SCALE_DTYPE
from bwgmma.model.profiles import ScaleFormat
from bwgmma.tb.benches import products

DOTS = {"fp4": DotConfig(profile="fp4"), "exact": DotConfig((E2M1,), accumulators=("fp32", "fp16"), scales=True)}


def random_product(rng, config, tops):
    product = rng.choice(np.array([each for each in products.products_of(config.dot) if each.a == E2M1], object))
    m, n, k = (int(rng.integers(1, rng.choice([40, top]))) for top in tops)
    sparse = config.sparse and k % 2 == 0 and rng.random() < 0.4
    operands, c = products.random_tiles(rng, rng.choice([1, 1, 2]), m, k, product, n=n, sparse=sparse)
    if rng.random() < 0.8:
        fmt = ScaleFormat(rng.choice(config.dot.scale_formats(E2M1)))
        operands = products.with_run_scales(rng, operands, fmt, rng.choice([16, 16, 32]))
        # A NaN or an Inf would hide the rest of its sum.
        scales = [np.where(np.isnan(each), np.ones_like(each), each) for each in operands.scales]
        if fmt is ScaleFormat.E8M0:
            scales = [(each.view(np.uint8) % 16 + 120).view(SCALE_DTYPE) for each in scales]
        operands = dataclasses.replace(operands, scales=tuple(scales))
    return operands, c if rng.random() < 0.5 else None, product
