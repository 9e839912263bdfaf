"""Recipes and scales give the same bits on the RTL as on the golden model."""

import numpy as np
import pytest

import bwgmma
from bwgmma.model.formats import BF16
from bwgmma.tb.sim.tile.link import TileLink
from tests.support.arrays import normal
from tests.support.backends import assert_same_on, same_result
from tests.support.tiles import DEFAULT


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


@pytest.mark.parametrize("to", ["bf16", "e4m3"])
def test_a_narrow_result_takes_one_simulator_and_one_start(rng, monkeypatch, to):
    a, links, enter = bwgmma.convert(normal(rng, 2, 20, 40)), [], TileLink.__enter__
    monkeypatch.setattr(TileLink, "__enter__", lambda link: links.append(link) or enter(link))
    simulator = bwgmma.Simulator(tile=DEFAULT)
    same_result(*(bwgmma.gemm(a, a.mT, scale=0.5, to=to, backend=each) for each in (simulator, "model")))
    assert len(links) == 1 and simulator.cycles == simulator.counters["cycles"]
    assert simulator.counters["instructions"] == 2  # The chain's start, and the look at the clock after it.
