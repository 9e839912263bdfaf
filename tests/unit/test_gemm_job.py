"""The job `Gemm` on the tile's model, in each of its blockings."""

import pytest

from bwgmma import PRESETS, TileConfig
from bwgmma.model import dot
from bwgmma.tb.benches import products
from tests.support.gemm import on_the_tile_model
from tests.support.oracles import same_bits
from tests.support.tiles import DEFAULT, SMALL


@pytest.mark.parametrize(
    "config", [DEFAULT, SMALL, TileConfig(tmem_kib=2, smem_kib=1), PRESETS["everything"]], ids=range(4)
)
@pytest.mark.parametrize(("m", "n", "k"), [(40, 200, 40), (90, 70, 500), (70, 100, 1100), (20, 20, 1600)])
def test_every_blocking_on_the_instruction_level_model(rng, config, m, n, k):
    product = products.products_of(config.dot)[0]
    operands, c = products.random_tiles(rng, 1, m, k, product, n=n)
    same_bits(on_the_tile_model(config, operands, c, product), dot.gemm(operands, c, product))
