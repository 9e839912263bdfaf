"""GEMM as a program for the tile."""

import numpy as np
import pytest
from oracles import same_bits
from tiles import DEFAULT, EVERYTHING, SMALL

import bwgmma
from bwgmma import PRESETS, TileConfig
from bwgmma.model import dot
from bwgmma.model.tile.machine import TileModel
from bwgmma.programs.gemm import gemm_program
from bwgmma.tb.benches import products


@pytest.mark.parametrize(("size", "share"), [(128, 0.85), (512, 0.97)])
def test_use_of_peak(rng, size, share):
    a, b = bwgmma.convert(rng.normal(size=(2, size, size)))
    simulator = bwgmma.Simulator()
    same_bits(bwgmma.gemm(a, b, backend=simulator), bwgmma.gemm(a, b))
    assert share <= size**3 / (simulator.cycles * 512) < 1
    assert simulator.counters["array_busy"] == size**3 // 512


def test_transposed_and_strided_operands(rng):
    x = bwgmma.convert(rng.normal(size=(2, 90, 150)))
    a, b, c = x[:, ::2, 70::-1].mT, x[0, :33, 1:46].T, rng.normal(size=33).astype(np.float32)
    same_bits(bwgmma.gemm(a, b, c, backend="verilator"), bwgmma.gemm(a.copy(), b.copy(), c))


@pytest.mark.parametrize(
    "config", [DEFAULT, SMALL, TileConfig(tmem_kib=2, smem_kib=1), PRESETS["everything"]], ids=range(4)
)
@pytest.mark.parametrize(("m", "n", "k"), [(40, 200, 40), (90, 70, 500), (70, 100, 1100), (20, 20, 1600)])
def test_every_blocking_on_the_instruction_level_model(rng, config, m, n, k):
    product = products.products_of(config.dot)[0]
    operands, c = products.random_tiles(rng, 1, m, k, product, n=n)
    program = gemm_program(config, operands, c, product)
    with program.image.load() as memory:
        model = TileModel(config, memory)
        model.exchange(program.requests, answers=1)
        assert not model.registers["job_fault"]
        same_bits(program.read_result(memory), dot.gemm(operands, c, product))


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
