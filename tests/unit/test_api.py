"""Shapes, dtypes and errors of the Python functions."""

import ml_dtypes
import numpy as np
import pytest

import bwgmma
from bwgmma import progress
from bwgmma.model.formats import E4M3
from tests.support.arrays import small_integers
from tests.support.oracles import bits
from tests.support.tiles import DEFAULT

F32 = np.ones((2, 2), np.float32)
FP8 = F32.astype(E4M3.dtype)


def test_gemm_in_several_pieces(rng):
    a, b = small_integers(rng, 300, 40), small_integers(rng, 600, 40).T
    np.testing.assert_array_equal(bwgmma.gemm(a, b, a_format="e4m3", b_format="e4m3"), a @ b)


def test_a_scaled_nan_keeps_its_code():
    assert bits(bwgmma.gemm(np.array([np.nan], E4M3.dtype), FP8[0, :1], scale=4)) == 0x7FFF_FFFF


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: bwgmma.convert(F32, "fp8"), "to must be one of e4m3"),
        (lambda: bwgmma.convert(F32, backend="vcs"), "backend must be one of"),
        (lambda: bwgmma.convert(F32, saturate=True), "saturate must be one of"),
        (lambda: bwgmma.convert([1, 2]), "dtype int64"),
        (lambda: bwgmma.convert([[1.0], [2.0, 3.0]]), "not a rectangular"),
        (lambda: bwgmma.convert(np.ma.masked_equal(F32, 1)), "masked"),
        (lambda: bwgmma.convert(F32.astype(ml_dtypes.float8_e4m3)), "float8_e4m3fn"),
        (lambda: bwgmma.convert(F32, rounding="stochastic"), "exactly one of random and seed"),
        (lambda: bwgmma.convert(F32, rounding="stochastic", seed=1, random=bits(F32)), "exactly one"),
        (lambda: bwgmma.convert(F32, seed=1), "neither random nor seed"),
        (lambda: bwgmma.convert(F32, rounding="stochastic", seed=2**32), "seed must be from 0"),
        (lambda: bwgmma.convert(F32, rounding="stochastic", seed=1.5), "seed must be an integer"),
        (lambda: bwgmma.convert(F32, rounding="stochastic", seed=1, offset=2**64 - 1), "offset must be"),
        (lambda: bwgmma.convert(F32, rounding="stochastic", random=F32), "uint32"),
        (lambda: bwgmma.convert(F32, rounding="stochastic", random=[[1, 2], [3, -4]]), "uint32"),
        (lambda: bwgmma.convert(F32, rounding="stochastic", random=bits(F32)[0]), "random has the shape"),
        (lambda: bwgmma.convert(F32, rounding="hotswap", seed=1), "ue5m3 only"),
        (lambda: bwgmma.convert([np.nan], "e2m1"), "cannot represent"),
        (lambda: bwgmma.softmax(F32.astype(float)), "float64"),
        (lambda: bwgmma.softmax(np.float32(1)), "at least one axis"),
        (lambda: bwgmma.softmax(np.zeros(65_537, np.float32)), "limit of 65,536"),
        (lambda: bwgmma.softmax(F32, scale=0), "positive normal"),
        (lambda: bwgmma.softmax(F32, scale=1e39), "positive normal"),
        (lambda: bwgmma.softmax(F32, scale="1"), "must be a number"),
        (lambda: bwgmma.softmax(F32, out_scale=3), "power of two"),
        (lambda: bwgmma.softmax(F32, out_scale=512), "2\\^8 for e4m3"),
        (lambda: bwgmma.gemm(F32.astype(int), FP8), "dtype int64"),
        (lambda: bwgmma.gemm(F32.astype(np.int8), FP8), "cannot multiply int8 by e4m3"),
        (lambda: bwgmma.gemm(F32.astype(np.int8), F32, scale=0.5), "cannot multiply int8 by fp32"),
        (lambda: bwgmma.gemm(FP8, F32.astype(np.int8), bias=F32[0]), "cannot multiply e4m3 by int8"),
        (lambda: bwgmma.gemm(F32 * 200, F32, a_format="int8", b_format="int8"), "from -128 to 127"),
        (lambda: bwgmma.gemm(FP8, FP8, profile="volta"), "no rule for e4m3"),
        (lambda: bwgmma.gemm(FP8, FP8, profile="custom:bits=3"), "not 'bits'"),
        (lambda: bwgmma.gemm(FP8, FP8, profile="custom:kept_bits=24"), "from 1 to 23"),
        (lambda: bwgmma.gemm(FP8, FP8, saturate=True), "integer operands only"),
        (lambda: bwgmma.gemm(FP8, FP8, a_scales=FP8), "go together"),
        (lambda: bwgmma.gemm(FP8, FP8, a_scales=F32, b_scales=FP8), "float8_e8m0fnu"),
        (lambda: bwgmma.gemm(FP8, FP8, positions=[[0, 1], [0, 1]]), "stands for 4 columns"),
        (lambda: bwgmma.gemm(FP8, FP8, positions=[[0, 1], [0, 4]]), "from 0 to 3"),
        (lambda: bwgmma.gemm(F32, F32, backend="verilator"), "nearest in hardware is tf32 under hopper_tf32"),
        (
            lambda: bwgmma.gemm(FP8, FP8, profile="mma_sync", backend="icarus"),
            "nearest in hardware is e4m3 under exact",
        ),
        (lambda: bwgmma.gemm(FP8, FP8, profile="h100", backend=bwgmma.Simulator(tile=DEFAULT)), "built without"),
        (lambda: bwgmma.DotConfig(("bf16",)), "nearest in hardware is bf16 under hopper"),
        (lambda: bwgmma.DotConfig(scales=True), "nearest in hardware is e4m3 under mx"),
        (lambda: bwgmma.DotConfig(profile=bwgmma.custom(group=7)), "nearest in hardware is a group of 8"),
        (lambda: bwgmma.TileConfig(tmem_kib=1), "tmem_kib must be one of 2"),
        (lambda: bwgmma.compress(np.ones(4)), "prune it first"),
        (lambda: bwgmma.attention(F32, FP8, FP8), "quantize it first"),
        (lambda: bwgmma.attention(FP8, FP8, FP8[:1]), "must have the shapes"),
        (lambda: bwgmma.attention(FP8, FP8, FP8, mask=F32), "mask must be boolean"),
        (lambda: bwgmma.attention(FP8, FP8, FP8, block=0), "block must be from 1"),
        (lambda: bwgmma.attention(*[np.ones((2, 257), FP8.dtype)] * 3), "limit of 256"),
        (lambda: bwgmma.gemm(FP8, FP8[:1]), "2 columns, but b \\(1, 2\\) has 1 rows"),
        (lambda: bwgmma.gemm(FP8, FP8, np.ones(3, np.float32)), "does not broadcast"),
        (lambda: bwgmma.gemm(FP8, FP8, F32.astype(np.int32)), "c must be float32"),
        (lambda: bwgmma.gemm(FP8, FP8, scale=np.inf), "finite FP32 number"),
        (lambda: bwgmma.gemm(*[F32.astype(np.int8)] * 2, saturate="none"), "saturate must be True or False"),
        (lambda: bwgmma.attention(FP8, FP8, FP8, causal="false"), "causal must be True or False"),
        (lambda: bwgmma.TileConfig(sparse="no"), "sparse must be True or False"),
        (lambda: bwgmma.Model(progress="off"), "progress must be True or False"),
        (lambda: bwgmma.gemm(FP8, FP8, profile="fast"), "profile must be one of"),
        (lambda: bwgmma.gemm(np.ones((2**16, 1), FP8.dtype), np.ones((1, 2**16), FP8.dtype)), "past the limit"),
        (lambda: bwgmma.dot(FP8, FP8, F32), "must have the shapes"),
        (lambda: bwgmma.Simulator(dot_units=3), "dot_units must be one of"),
    ],
)
def test_bad_arguments_name_their_cause(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()


def test_long_runs_show_progress(monkeypatch, capsys):
    bwgmma.softmax(F32)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    bwgmma.softmax(F32)
    assert "softmax on model: 100%" in capsys.readouterr().err
    bwgmma.softmax(F32, backend=bwgmma.Model(progress=False))
    assert capsys.readouterr().err == ""
