"""The lone units through the Python functions, against recorded silicon, float64 and the golden model."""

import numpy as np
import pytest

import bwgmma
from bwgmma.model.formats import E4M3, FP16
from tests.support.oracles import bits, same_bits
from tests.support.softmax import assert_within_bound


@pytest.mark.parametrize("backend", ["model", "verilator"])
@pytest.mark.parametrize("gpu", ["h100", "h200", "b200"])
def test_narrow_recordings_equal_the_exact_sum(silicon, gpu, backend):
    recorded = np.load(silicon / f"{gpu}_e4m3_fp32_mma_sync.npz")
    a, b, c = recorded["a"].view(E4M3.dtype), recorded["b"].view(E4M3.dtype), recorded["c"].view(np.float32)
    same_bits(bits(bwgmma.dot(a, b, c, backend=backend)), recorded["d"])


@pytest.mark.parametrize("backend", ["model", "verilator"])
@pytest.mark.parametrize("length", [2, 32, 1000, 65_536])
def test_rows_up_to_the_longest(rng, length, backend):
    scores = rng.normal(size=(2**17 // length + 2, length)) * rng.choice([0.3, 3, 8], (2**17 // length + 2, 1))
    scores[0] = np.r_[0, np.full(length - 1, -12.4)]  # Many small weights, each truncated in the sum.
    assert_within_bound(scores.astype(np.float32), FP16, 0.77, 2**15, backend)


def test_the_converters_rtl_marks_an_infinite_block_too():
    x = np.float32([[np.inf] + [1] * 31, [3e38] * 32])
    for fmt in ("e2m1", "e4m3"):
        for got, wanted in zip(
            bwgmma.quantize_mx(x, fmt, backend="verilator"), bwgmma.quantize_mx(x, fmt), strict=True
        ):
            same_bits(got, wanted)
