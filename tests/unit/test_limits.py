"""Memory grows with the job, and a job past a limit is refused before it takes any."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import bwgmma
from bwgmma import files
from bwgmma.model.formats import E4M3


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("function", [bwgmma.quantize, bwgmma.quantize_mx, bwgmma.convert, bwgmma.prune])
def test_a_conversion_takes_under_four_times_its_input(rng, function, dtype):
    x = rng.normal(size=(2048, 1024)).astype(dtype).T
    assert peak_bytes(lambda: function(x)) < 4 * x.nbytes


@pytest.mark.parametrize(
    "text",
    ["0.123456,-7.5\n" * 10_000, "7\n" * 50_000, "7," * 2_000_000 + "7"],
    ids=["fractions", "one column", "one row"],
)
def test_a_table_takes_under_eight_times_its_size(command, text):
    Path("x.csv").write_text(text)
    assert peak_bytes(lambda: files.read("x.csv")) < 8 * len(text)


def ones(*shape):
    return np.broadcast_to(np.ones((), E4M3.dtype), shape)


@pytest.mark.parametrize(
    "call",
    [
        lambda: bwgmma.attention(ones(2**25, 1), ones(1, 1), ones(1, 128)),
        lambda: bwgmma.attention(ones(2**20, 1, 128), ones(2**12, 128), ones(2**12, 128)),
        lambda: bwgmma.gemm(np.broadcast_to(1.0, (2**25, 1)), np.ones((1, 128)), a_format="e4m3", b_format="e4m3"),
        lambda: bwgmma.quantize_mx(ones(2**26, 1)),
        lambda: bwgmma.unpack(np.broadcast_to(np.uint8(0), 2**30), "e2m1"),
    ],
)
def test_a_result_past_the_limit_is_refused_before_it_takes_memory(call):
    def refused():
        with pytest.raises(ValueError, match="past the limit"):
            call()

    assert peak_bytes(refused) < 2**20


def test_a_command_counts_its_inputs_and_result_together(command):
    np.save("x.npy", np.ones((10, 10)))
    command.refuses("gemm", "x.npy", "x.npy", "-o", "d.npy", "--max-elements", 299, because="--max-elements")
    command("gemm", "x.npy", "x.npy", "-o", "d.npy", "--max-elements", 300)
