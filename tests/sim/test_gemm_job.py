"""The job `Gemm` on the RTL: its bits and its cycles."""

import numpy as np
import pytest

import bwgmma
from tests.support.oracles import same_bits
from tests.support.tiles import EVERYTHING


@pytest.mark.parametrize(
    ("memory", "size", "cycles"),
    [("ideal", 128, 5005), ("ideal", 256, 33_950), ("ideal", 512, 263_400), ("ddr3", 256, 36_300)],
)
def test_cycles(rng, memory, size, cycles):
    a, b = bwgmma.convert(rng.normal(size=(2, size, size)))
    simulator = bwgmma.Simulator(memory=memory)
    same_bits(bwgmma.gemm(a, b, backend=simulator), bwgmma.gemm(a, b))
    assert simulator.counters["array_busy"] == size**3 // 512 < simulator.cycles <= cycles
    assert simulator.counters["instructions"] == 2  # The job's start, and the look at the clock after it.


def test_transposed_and_strided_operands(rng):
    x = bwgmma.convert(rng.normal(size=(2, 90, 150)))
    a, b, c = x[:, ::2, 70::-1].mT, x[0, :33, 1:46].T, rng.normal(size=33).astype(np.float32)
    same_bits(bwgmma.gemm(a, b, c, backend="verilator"), bwgmma.gemm(a.copy(), b.copy(), c))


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
