"""Random jobs on the tile's model, in memories of any size. They take too long for tests/unit."""

import dataclasses

import numpy as np
import pytest

import bwgmma
from bwgmma import TileConfig
from bwgmma.graph.jobs import Gemm
from bwgmma.model import dot
from bwgmma.model.attention import Attention, attention
from bwgmma.model.formats import SCALE_DTYPE
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import Product
from bwgmma.tb.benches import products
from tests.support.attention import operands
from tests.support.fp4 import DOTS, random_product
from tests.support.gemm import on_the_tile_model
from tests.support.oracles import same_bits
from tests.support.programs import OnTileModel, random_memories
from tests.support.tiles import DEFAULT, EVERYTHING

SEEDS = [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 30))]
PRODUCTS = products.products_of(EVERYTHING.dot)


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
def test_random_fp4_products_in_memories_of_any_size(rule, seed):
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


@pytest.mark.parametrize("seed", SEEDS)
def test_random_calls_of_attention_in_memories_of_any_size(seed):
    rng, done = np.random.default_rng(seed), 0
    while done < 25:
        sizes = {"tmem_kib": 2 ** int(rng.integers(3, 8)), "smem_kib": 2 ** int(rng.integers(1, 8))}
        block, key_heads, group = (int(rng.choice(x)) for x in ([7, 32, 70, 128, 256], [1, 2], [1, 2, 3, 5]))
        queries, keys = int(rng.integers(1, rng.choice([2, 10, 80]))), int(rng.integers(1, 6 * block))
        widths = (int(rng.integers(1, rng.choice([40, 257]))) for _ in range(2))
        q, k, v = operands(rng, key_heads * group, key_heads, queries, keys, *widths, batch=(rng.integers(1, 3),))
        v[0, 0, rng.integers(keys), 0] = np.nan if rng.random() < 0.5 else 1
        pairs = (*q.shape[:-1], keys)
        options = {
            "causal": bool(rng.random() < 0.5),
            "window": int(rng.integers(1, 1 + rng.choice([block, keys]))) if rng.random() < 0.5 else None,
            "mask": rng.random(pairs) < 0.8 if rng.random() < 0.25 else None,
            "bias": rng.normal(size=np.where(rng.random(4) < 0.5, pairs, 1)) if rng.random() < 0.4 else None,
            "block": block,
        }
        try:
            out = bwgmma.attention(q, k, v, backend=OnTileModel(dataclasses.replace(DEFAULT, **sizes)), **options)
        except ValueError as error:
            assert "do not fit" in str(error) and (sizes["tmem_kib"] < 32 or block > 128)
            continue
        same_bits(out, bwgmma.attention(q, k, v, **options))
        done += 1


@pytest.mark.parametrize("seed", SEEDS)
def test_random_attention_in_memories_of_any_size(seed):
    rng, done, product = np.random.default_rng(seed), 0, Product()
    while done < 20:
        config, heads, block = (
            random_memories(rng, DEFAULT),
            rng.integers(1, 4),
            int(rng.choice([20, 32, 70, 128, 256])),
        )
        queries, keys, size, value_size = (int(rng.integers(1, top)) for top in (90, 6 * block, 129, 129))
        shapes = (queries, size), (keys, size), (keys, value_size)
        q, k, v = (bwgmma.convert(rng.normal(size=(heads, *shape))).view(np.uint8) for shape in shapes)
        mask = rng.random((heads, queries, keys)) < 0.7 if rng.random() < 0.3 else None
        diagonal = [None, keys - queries, int(rng.integers(-queries, keys))][rng.integers(3)]
        job = Attention(q, k, v, mask, diagonal, 0.2, block, product, product)
        try:
            [out] = OnTileModel(config).compute(job)
        except ValueError as error:
            assert "do not fit" in str(error) and config.tmem_kib < 32
            continue
        same_bits(out, attention(job))
        done += 1
