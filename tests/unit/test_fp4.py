"""FP4 with a scale for each 16 elements: the golden model's rules, and what the hardware refuses."""

import numpy as np
import pytest

import bwgmma
from bwgmma import DotConfig, TileConfig
from bwgmma.model import dot
from bwgmma.model.dot import scalar
from bwgmma.model.formats import E2M1, E4M3, SCALE_DTYPE
from bwgmma.model.profiles import ScaleFormat
from bwgmma.tb.benches import products
from tests.support.fp4 import DOTS
from tests.support.oracles import same_bits

KINDS = [("fp4", ScaleFormat.E8M0), ("fp4", ScaleFormat.E4M3), ("exact", ScaleFormat.E4M3)]


@pytest.mark.parametrize(("rule", "fmt"), KINDS)
def test_the_fast_code_equals_the_scalar_rule(rng, rule, fmt):
    for product in products.products_of(DOTS[rule]):
        operands, c = products.random_runs(rng, 300, product, fmt)
        same_bits(dot.gemm(operands, c, product), scalar.gemm(operands, c, product))


@pytest.mark.parametrize(
    ("fmt", "scales", "nearest"),
    [
        (E2M1, np.ones((1, 2), SCALE_DTYPE), "profile fp4 or mx"),
        (E2M1, np.ones((1, 4), SCALE_DTYPE), "profile fp4$"),
        (E4M3, np.ones((1, 2), SCALE_DTYPE), "profile mx"),
        (E4M3, np.ones((1, 4), E4M3.dtype), "e2m1 x e2m1"),
    ],
)
def test_scales_that_no_build_takes_are_refused_with_a_way_out(fmt, scales, nearest):
    x = np.ones((1, 64), fmt.dtype)
    with pytest.raises(ValueError, match=f"exists in the model only; the nearest in hardware is .*{nearest}"):
        bwgmma.gemm(x, x.T, a_scales=scales, b_scales=scales.T, backend="verilator")


def test_a_tile_without_those_scales_says_so():
    x, scales = np.ones((1, 64), E2M1.dtype), np.ones((1, 4), E4M3.dtype)
    simulator = bwgmma.Simulator(tile=TileConfig(dot=DotConfig((E2M1,))))
    with pytest.raises(ValueError, match="built without scaled e2m1 x e2m1"):
        bwgmma.gemm(x, x.T, a_scales=scales, b_scales=scales.T, backend=simulator)
