"""The job `Gemm` on the tile's model, in memories of any size."""

import numpy as np
import pytest

import bwgmma
from bwgmma import PRESETS, TileConfig
from bwgmma.graph.jobs import Gemm
from bwgmma.model import dot
from bwgmma.model.formats import SCALE_DTYPE
from bwgmma.model.matrices import Matrices
from bwgmma.tb.benches import products
from tests.support.fp4 import DOTS, random_product
from tests.support.oracles import same_bits
from tests.support.programs import OnTileModel, random_memories
from tests.support.schedules import assert_program_follows_source
from tests.support.tiles import DEFAULT, EVERYTHING, SMALL

SEEDS = [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 30))]
PRODUCTS = products.products_of(EVERYTHING.dot)


def on_the_tile_model(config, operands, c, product, memory="dram"):
    """It also holds the job's programs to their source."""
    backend = OnTileModel(config, memory=memory)
    [result] = backend.compute(Gemm(operands, c, product))
    [[linked]] = (chain.jobs for chain in backend.linked.chains.values())
    assert_program_follows_source(linked.job)
    return result


@pytest.mark.parametrize(
    "config", [DEFAULT, SMALL, TileConfig(tmem_kib=2, smem_kib=1), PRESETS["everything"]], ids=range(4)
)
@pytest.mark.parametrize(("m", "n", "k"), [(40, 200, 40), (90, 70, 500), (70, 100, 1100), (20, 20, 1600)])
def test_every_blocking_on_the_instruction_level_model(rng, config, m, n, k):
    product = products.products_of(config.dot)[0]
    operands, c = products.random_tiles(rng, 1, m, k, product, n=n)
    same_bits(on_the_tile_model(config, operands, c, product), dot.gemm(operands, c, product))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_products_in_memories_of_any_size(seed):
    rng, done = np.random.default_rng(seed), 0
    while done < 25:
        config, product = random_memories(rng, EVERYTHING), rng.choice(np.array(PRODUCTS, object))
        batch, (m, n, k) = (
            rng.choice([1, 1, 2]),
            (int(rng.integers(1, rng.choice([40, top]))) for top in (110, 330, 600)),
        )
        operands, c = products.random_tiles(rng, batch, m, k, product, n=n)
        a, b, scales, positions = operands.a, operands.b, None, None
        if product.rule.takes_scales and rng.random() < 0.3:
            shapes = (batch, m, -(-k // 32)), (batch, -(-k // 32), n)
            scales = tuple(rng.integers(120, 134, shape, np.uint8).view(SCALE_DTYPE) for shape in shapes)
        if k % 2 == 0 and rng.random() < 0.4:
            positions, b = rng.integers(0, 2, a.shape, np.uint8) + np.uint8([0, 2] * (k // 2)), np.tile(b, (1, 2, 1))
        operands = Matrices(a, np.ascontiguousarray(b.mT).mT if rng.random() < 0.5 else b, scales, positions)
        addend = c if rng.random() < 0.5 else None
        try:
            result = on_the_tile_model(config, operands, addend, product, rng.choice(["ideal", "dram"]))
        except ValueError as error:
            assert "too small" in str(error) and min(config.tmem_kib, config.smem_kib) <= 4
            continue
        wanted = dot.gemm(operands, np.zeros_like(c) if addend is None else c, product)
        same_bits(result, wanted)
        done += 1


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 12))])
@pytest.mark.parametrize("rule", DOTS)
def test_the_schedule_in_memories_of_any_size(rule, seed):
    rng, done = np.random.default_rng(seed), 0
    while done < 20:
        sizes = {"tmem_kib": 2 ** int(rng.integers(1, 8)), "smem_kib": 2 ** int(rng.integers(0, 8))}
        config = TileConfig(dot=DOTS[rule], sparse=True, **sizes)
        operands, c, product = random_product(rng, config, (90, 300, 900))
        try:
            result = on_the_tile_model(config, operands, c, product, rng.choice(["ideal", "dram"]))
        except ValueError as error:
            assert "too small" in str(error) and config.tmem_kib == 2
            continue
        same_bits(result, bwgmma.Model().compute(Gemm(operands, c, product))[0])
        done += 1
