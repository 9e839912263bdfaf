"""Profile `exact` against exact fractions and recorded silicon."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from oracles import bits, exact_dot, same_bits

import bwgmma
from bwgmma.model.formats import BF16, E4M3, E5M2, FP16, FP32, FP64
from bwgmma.model.profiles import Product
from bwgmma.tb.benches import dot_cases


def oracle(a, b, c):
    return np.array([exact_dot(*case) for case in zip(a, b, c, strict=True)])


def test_worked_cases_hold_for_the_model_and_the_fractions():
    (a, b, c), results = dot_cases.worked()
    a, b = a.view(E4M3.dtype), b.view(E4M3.dtype)
    same_bits(bwgmma.dot(a, b, c), results)
    same_bits(oracle(a, b, c), results)


def test_corner_cases_equal_fractions(rng):
    a, b, c = dot_cases.random_cases(rng, 6000)
    a, b = a.view(E4M3.dtype), b.view(E4M3.dtype)
    same_bits(bwgmma.dot(a, b, c), oracle(a, b, c))


@given(st.data(), st.integers(1, 3), st.integers(1, 3), st.integers(1, 100))
def test_gemm_of_any_shape_equals_fractions(data, m, n, k):
    a, b = (data.draw(arrays(np.uint8, shape)).view(E4M3.dtype) for shape in ((m, k), (k, n)))
    c = data.draw(arrays(np.float32, (m, n), elements=st.floats(width=32)))
    wanted = [[exact_dot(a[i], b[:, j], c[i, j]) for j in range(n)] for i in range(m)]
    same_bits(bwgmma.gemm(a, b, c), np.array(wanted))


def test_a_long_chain_rounds_once_for_each_32_products(rng):
    a, b = dot_cases.finite_codes(rng, 2, 4, 2048).view(E4M3.dtype)
    d = bwgmma.gemm(a, b.T).diagonal()
    same_bits(d, oracle(a, b, np.zeros(4, np.float32)))
    assert (d != (a.astype(np.float64) * b.astype(np.float64)).sum(axis=1).astype(np.float32)).any()


@pytest.mark.parametrize("backend", ["model", "verilator"])
@pytest.mark.parametrize("gpu", ["h100", "h200", "b200"])
def test_narrow_recordings_equal_the_exact_sum(silicon, gpu, backend):
    recorded = np.load(silicon / f"{gpu}_e4m3_fp32_mma_sync.npz")
    a, b, c = recorded["a"].view(E4M3.dtype), recorded["b"].view(E4M3.dtype), recorded["c"].view(np.float32)
    same_bits(bits(bwgmma.dot(a, b, c, backend=backend)), recorded["d"])


@pytest.mark.parametrize(
    ("fmt", "accumulator"),
    [(E5M2, FP32), (E4M3, FP16), (FP16, FP32), (BF16, FP32), (FP32, FP32), (FP64, FP64)],
    ids=lambda fmt: fmt.name,
)
def test_every_format_equals_fractions(rng, fmt, accumulator):
    a, b, c = dot_cases.random_cases(rng, 400, Product(fmt, fmt, accumulator), 40)
    a, b = a.view(fmt.dtype), b.view(fmt.dtype)
    with np.errstate(invalid="ignore"):
        same_bits(bwgmma.dot(a, b, c), oracle(a, b, c))


def test_a_chain_of_fused_multiply_adds_rounds_after_each_product():
    a, b, c = np.float32([[1 + 2**-23, 2**-24, 2**-24]]), np.float32([[1 - 2**-23, 1, 1]]), np.float32([-1])
    assert bwgmma.dot(a[:, :1], b[:, :1], c, profile="h100") == -(2.0**-46)
    assert bwgmma.dot(a[:, 1:], b[:, 1:], -c, profile="fma") == 1
    assert bwgmma.dot(a[:, 1:], b[:, 1:], -c) == 1 + 2.0**-23
