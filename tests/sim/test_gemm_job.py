"""The job `Gemm` on the RTL: its bits and its cycles."""

import numpy as np
import pytest

import bwgmma
from tests.support.oracles import same_bits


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
