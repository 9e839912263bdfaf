"""Recipes and scales give the same bits on the RTL as on the golden model."""

import numpy as np
import pytest

import bwgmma
from bwgmma.model.formats import BF16, E4M3
from bwgmma.tb.sim.tile.link import TileLink
from tests.support.arrays import normal
from tests.support.oracles import same_bits
from tests.support.tiles import DEFAULT, EVERYTHING


def same_result(got, wanted):
    for pair in zip(got, wanted, strict=True) if isinstance(wanted, tuple) else [(got, wanted)]:
        same_bits(*pair)


def assert_same_on(tile, *calls):
    simulator = bwgmma.Simulator(tile=tile)
    for call in calls:
        before = simulator.cycles
        same_result(call(backend=simulator), call())
        assert simulator.cycles > before


@pytest.mark.parametrize("recipe", ["tensor", "rowwise", "block128"])
def test_the_rtl_gives_the_models_bits(rng, recipe):
    x, w, c, bias = normal(rng, 2, 9, 140), normal(rng, 140, 131), normal(rng, 9, 131), normal(rng, 131)
    x[0, 0], x[0, 1, 0], x[0, 2, 139] = 0, np.inf, np.nan
    a, b = bwgmma.quantize(x, recipe=recipe), bwgmma.quantize(w, recipe=recipe, axis=0)
    tiny = bwgmma.quantize(x * 1e-30, recipe=recipe)
    assert_same_on(
        DEFAULT,
        lambda **on: bwgmma.quantize(x, recipe=recipe, rounding="stochastic", seed=7, offset=2**35, **on),
        lambda **on: bwgmma.quantize(w.astype(BF16.dtype), recipe=recipe, axis=0, **on),
        lambda **on: bwgmma.gemm(a, b, c.astype(BF16.dtype), bias=bias, activation="silu", **on),
        lambda **on: bwgmma.gemm(a, b, c, activation="gelu", to="e4m3", **on),
        lambda **on: bwgmma.gemm(tiny, b, scale=1e-7, **on),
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
    tile = bwgmma.Simulator("verilator", tile=EVERYTHING)
    got, wanted = (bwgmma.gemm(a, a.T, c, scale=2**-16, profile="b200", backend=each) for each in (tile, "model"))
    same_bits(got, wanted)
    assert tile.cycles and got[0, 0] == 1


@pytest.mark.parametrize("to", ["bf16", "e4m3"])
def test_a_narrow_result_takes_one_simulator_and_one_start(rng, monkeypatch, to):
    a, links, enter = bwgmma.convert(normal(rng, 2, 20, 40)), [], TileLink.__enter__
    monkeypatch.setattr(TileLink, "__enter__", lambda link: links.append(link) or enter(link))
    simulator = bwgmma.Simulator(tile=DEFAULT)
    same_result(*(bwgmma.gemm(a, a.mT, scale=0.5, to=to, backend=each) for each in (simulator, "model")))
    assert len(links) == 1 and simulator.cycles == simulator.counters["cycles"]
    assert simulator.counters["instructions"] == 2  # The chain's start, and the look at the clock after it.
