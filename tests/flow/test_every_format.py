"""The tile that has every format and option. Its build takes as long as two of the default tile's."""

import numpy as np
import pytest

import bwgmma
from bwgmma.model.formats import E4M3
from bwgmma.model.matrices import pack
from bwgmma.tb.benches import tile
from bwgmma.tb.benches.bench import Run
from tests.support.arrays import normal
from tests.support.backends import assert_same_on
from tests.support.driver import Checked
from tests.support.oracles import same_bits
from tests.support.runs import assert_passed
from tests.support.tiles import EVERYTHING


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


def test_the_rtl_scales_sums_that_are_not_fp8s(rng):
    x, w, bias = normal(rng, 3, 160), normal(rng, 160, 5), normal(rng, 5)
    (values, positions), b = bwgmma.compress(bwgmma.prune(bwgmma.convert(x))), bwgmma.convert(w)
    mx = bwgmma.quantize(x, recipe="mxfp4"), bwgmma.quantize(w, recipe="mxfp8", axis=0)
    options = {"profile": "b200", "bias": bias, "scale": 0.3}
    assert_same_on(
        EVERYTHING,
        lambda **on: bwgmma.quantize(x, recipe="nvfp4", **on),
        lambda **on: bwgmma.gemm(*mx, **options, **on),
        lambda **on: bwgmma.gemm(values, b, positions=positions, a_scales=np.abs(x[:, :2]), **options, **on),
        lambda **on: bwgmma.gemm(x, w, a_format="bf16", b_format="bf16", activation="relu", **options, **on),
        lambda **on: bwgmma.gemm(values[:, :0], b[:0], **options, **on),
    )


def fp8(*values):
    return np.array([values], np.float32).astype(E4M3.dtype)


def test_the_rtl_rescues_the_same_elements():
    a, c = fp8(256, 1, 0).T, np.float16([0, 1000, 2**-20])
    simulator = bwgmma.Simulator(tile=EVERYTHING)
    got, wanted = (bwgmma.gemm(a, a.T, c, scale=2**-16, profile="b200", backend=each) for each in (simulator, "model"))
    same_bits(got, wanted)
    assert simulator.cycles and got[0, 0] == 1


@pytest.mark.parametrize("backend", ["model", "verilator"])
def test_every_format_of_the_build(rng, backend):
    calls, rules = Checked(rng), EVERYTHING.dot.rules
    for fmt in EVERYTHING.dot.formats:
        for result in (each for each in EVERYTHING.accumulators if each in rules[fmt].accumulators):
            a, b = (np.abs(rng.normal(size=(rows, 74)) * 3).astype(fmt.dtype) for rows in (19, 21))
            formats = {"a_format": fmt.name, "b_format": fmt.name, "profile": EVERYTHING.dot.profile}
            d = calls.result(bwgmma.gemm(a, b.T, np.zeros((), result.dtype), **formats))
            left, right = (calls.place(pack(x.view(fmt.code_dtype), fmt.storage_bits)) for x in (a, b))
            row = left.strides[0] * 8 // fmt.storage_bits
            fields = {"m": 19, "n": 21, "k": 74, "a": left, "b": right, "d": d, "b_transposed": True}
            codes = {"a_format": fmt.port_code, "b_format": fmt.port_code, "d_format": result.port_code}
            calls.blocking("gemm", fields | codes | {"lda": row, "ldb": row, "ldd": d.strides[0]})
    q, k, v = calls.fp8(20, 32, to="e5m2"), calls.fp8(40, 32), calls.fp8(40, 32, to="e5m2")
    out = calls.place(np.zeros(q.shape, np.float32))
    calls.results.append((out, bwgmma.attention(q, k, v, block=32, profile=EVERYTHING.dot.profile)))
    fields = {"queries": 20, "keys": 40, "head_size": 32, "block": 32, "q_format": 1, "v_format": 1, "out": out}
    calls.blocking("attention", fields | {"q": calls.place(q), "k": calls.place(k), "v": calls.place(v)})
    assert len(calls.statuses) > len(EVERYTHING.dot.formats)
    calls.check(backend=backend, tile=EVERYTHING)


def test_random_programs():
    tile.check_programs(run := Run("tile", "verilator", seed=3), EVERYTHING, 8000, cocotb=False)
    assert_passed(run)
