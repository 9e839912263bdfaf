"""GEMM and attention as jobs for the tile."""

import dataclasses

import numpy as np
import pytest
from oracles import same_bits
from tiles import DEFAULT, EVERYTHING, SMALL

import bwgmma
from bwgmma import PRESETS, TileConfig
from bwgmma.model import dot
from bwgmma.model.attention import Attention, attention
from bwgmma.model.formats import SCALE_DTYPE
from bwgmma.model.matrices import Matrices
from bwgmma.model.tile.machine import TileModel
from bwgmma.programs.attention.record import attention_program
from bwgmma.programs.gemm.record import gemm_program
from bwgmma.tb.benches import products

SEEDS = [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 30))]
PRODUCTS = products.products_of(EVERYTHING.dot)


@pytest.mark.parametrize(("size", "cycles"), [(128, 5135), (256, 34_110), (512, 263_600)])
def test_cycles_behind_ideal_memory(rng, size, cycles):
    a, b = bwgmma.convert(rng.normal(size=(2, size, size)))
    simulator = bwgmma.Simulator()
    same_bits(bwgmma.gemm(a, b, backend=simulator), bwgmma.gemm(a, b))
    assert simulator.counters["array_busy"] == size**3 // 512 < simulator.cycles <= cycles
    assert simulator.counters["instructions"] == 2  # The job's start, and the look at the clock after it.


def test_transposed_and_strided_operands(rng):
    x = bwgmma.convert(rng.normal(size=(2, 90, 150)))
    a, b, c = x[:, ::2, 70::-1].mT, x[0, :33, 1:46].T, rng.normal(size=33).astype(np.float32)
    same_bits(bwgmma.gemm(a, b, c, backend="verilator"), bwgmma.gemm(a.copy(), b.copy(), c))


def on_the_tile_model(config, program):
    with program.image.load() as memory:
        model = TileModel(config, memory)
        model.exchange(program.requests, answers=1)
        assert not model.registers["job_fault"]
        return program.read_result(memory)


@pytest.mark.parametrize(
    "config", [DEFAULT, SMALL, TileConfig(tmem_kib=2, smem_kib=1), PRESETS["everything"]], ids=range(4)
)
@pytest.mark.parametrize(("m", "n", "k"), [(40, 200, 40), (90, 70, 500), (70, 100, 1100), (20, 20, 1600)])
def test_every_blocking_on_the_instruction_level_model(rng, config, m, n, k):
    product = products.products_of(config.dot)[0]
    operands, c = products.random_tiles(rng, 1, m, k, product, n=n)
    same_bits(on_the_tile_model(config, gemm_program(config, operands, c, product)), dot.gemm(operands, c, product))


def random_memories(rng, base):
    return dataclasses.replace(base, tmem_kib=2 ** int(rng.integers(1, 8)), smem_kib=2 ** int(rng.integers(0, 8)))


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
            program = gemm_program(config, operands, addend, product, short_bursts=rng.random() < 0.5)
        except ValueError as error:
            assert "too small" in str(error) and min(config.tmem_kib, config.smem_kib) <= 4
            continue
        wanted = dot.gemm(operands, np.zeros_like(c) if addend is None else c, product)
        same_bits(on_the_tile_model(config, program), wanted)
        done += 1


@pytest.mark.parametrize("seed", SEEDS)
def test_random_attention_in_memories_of_any_size(seed):
    rng, done, [product] = np.random.default_rng(seed), 0, products.products_of(DEFAULT.dot)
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
            program = attention_program(config, job)
        except ValueError as error:
            assert "do not fit" in str(error) and config.tmem_kib < 32
            continue
        same_bits(on_the_tile_model(config, program), attention(job))
        done += 1


@pytest.mark.parametrize(
    ("a_format", "b_format", "c_dtype", "scaled", "sparse"),
    [
        ("e4m3", "e5m2", np.float32, False, False),
        ("e2m1", "e2m1", np.float32, True, False),
        ("e3m2", "e4m3", np.float32, True, True),
        ("fp16", "fp16", np.float16, False, True),
        ("bf16", "bf16", np.float32, False, False),
        ("tf32", "tf32", np.float32, False, False),
        ("int8", "uint8", np.int32, False, True),
    ],
)
def test_other_formats_on_the_tile(rng, a_format, b_format, c_dtype, scaled, sparse):
    a, b = rng.normal(size=(20, 88)) * 2, rng.normal(size=(88, 18)) * 2
    if c_dtype is np.int32:
        a, b = np.round(a * 10), np.round(np.abs(b) * 20)
    options = {"a_format": a_format, "b_format": b_format, "profile": "b200"}
    if sparse:
        a, options["positions"] = bwgmma.compress(bwgmma.prune(a))
    if scaled:
        options["a_scales"] = bwgmma.quantize_mx(a * rng.random((20, 1)))[1]
        options["b_scales"] = bwgmma.quantize_mx(b[: a.shape[1]] * rng.random(18), axis=0)[1]
    c = (rng.normal(size=(20, 18)) * 9).astype(c_dtype)
    same_bits(
        bwgmma.gemm(a, b, c, backend=bwgmma.Simulator(tile=EVERYTHING), **options), bwgmma.gemm(a, b, c, **options)
    )
