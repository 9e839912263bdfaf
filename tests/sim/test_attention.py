"""Attention on the RTL: its bits, its accuracy and its use of peak."""

import numpy as np
import pytest

import bwgmma
from bwgmma.model.formats import E4M3
from tests.support.attention import fp8, operands
from tests.support.oracles import bits, same_bits
from tests.support.tiles import DEFAULT, SMALL

both_backends = pytest.mark.parametrize("backend", ["model", "verilator"])


@pytest.mark.parametrize(
    ("backend", "keys", "block"), [("model", 1, 128), ("model", 1000, 3), ("model", 8192, 32), ("verilator", 8192, 128)]
)
def test_a_constant_v_comes_back(rng, backend, keys, block):
    rising = np.linspace(0, 3, keys)[:, None]  # So that the maximum keeps changing.
    q, k = (
        fp8(rng.normal(size=(16, 16)) * np.geomspace(0.01, 4, 16)[:, None]),
        fp8(rng.normal(size=(keys, 16)) + rising),
    )
    assert np.abs(bwgmma.attention(q, k, fp8(np.ones((keys, 16))), block=block, backend=backend) - 1).max() < 2**-10


@both_backends
def test_small_probabilities_count(backend):
    k, v = fp8([[0]] + [[-7]] * 1024), fp8([[1, 0]] + [[1, 1]] * 1024)
    [[with_all, without_first]] = bwgmma.attention(fp8([[1]]), k, v, scale=1, backend=backend)
    assert with_all == pytest.approx(1, abs=2**-10) and without_first == pytest.approx(0.483, abs=0.005)


@pytest.mark.parametrize(("backend", "keys"), [("model", 32_768), ("verilator", 8192)])
def test_many_small_keys_keep_their_weight_wherever_a_large_one_lies(backend, keys):
    """Each query has its large key in another place. Only that key's own block may lose its small ones."""
    places = [0, 1, 200, keys // 2, keys - 200, keys - 1]
    k, v = np.zeros((keys, 6)), np.ones((keys, 6))
    k[places, range(6)], v[places, range(6)] = 13, 0
    out = bwgmma.attention(fp8(np.eye(6)), fp8(k), fp8(v), scale=1, backend=backend)
    np.testing.assert_allclose(out.diagonal(), (keys - 1) / (keys - 1 + np.exp(13)), rtol=0.025)


@pytest.mark.parametrize("tile", [DEFAULT, SMALL], ids=["8 lanes", "1 lane"])
def test_the_tile_boosts_and_dithers_as_the_model_does(rng, tile):
    """The queries' sizes spread the blocks over all boosts."""
    q, k, v = rng.normal(size=(3, 150, 16))
    q[:, 0], k[:, 0] = np.linspace(0, 14, 150), np.repeat(rng.uniform(-8, 8, 15), 10)
    options = {"block": 20, "mask": rng.random((150, 150)) < np.linspace(0.05, 1, 150)}
    q, k, v = map(fp8, (q, k, v))
    same_bits(
        bwgmma.attention(q, k, v, backend=bwgmma.Simulator(tile=tile), **options), bwgmma.attention(q, k, v, **options)
    )


@both_backends
def test_masked_blocks_and_rows(backend):
    mask = np.zeros((2, 130), bool)
    mask[0, 128:] = True
    k, v = fp8([[np.nan]] * 128 + [[3], [3]]), fp8(np.eye(130)[:, 128:])
    out = bwgmma.attention(fp8([[1], [1]]), k, v, mask=mask, scale=1, backend=backend)
    assert out[0].tolist() == [0.5, 0.5] and not bits(out[1]).any()


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "d", "dv", "block", "causal", "masked"),
    [
        (1, 1, 1, 1, 1, 128, False, False),
        (3, 37, 21, 20, 33, 7, True, False),
        (2, 20, 300, 64, 64, 128, True, True),
        (1, 50, 300, 100, 128, 256, False, True),
        (1, 70, 600, 128, 128, 128, True, False),
        (1, 100, 700, 64, 64, 48, True, True),
    ],
)
def test_the_tile_gives_the_models_bits(rng, heads, queries, keys, d, dv, block, causal, masked):
    q, k, v = (fp8(rng.normal(size=(heads, *shape)) * 2) for shape in ((queries, d), (keys, d), (keys, dv)))
    q[0, -1, 0] = v[-1, -1, -1] = np.nan
    options = {"causal": causal, "block": block, "mask": rng.random((queries, keys)) < 0.5 if masked else None}
    same_bits(bwgmma.attention(q, k, v, backend="verilator", **options), bwgmma.attention(q, k, v, **options))


def test_use_of_peak_and_skipped_blocks(rng):
    q, k, v = fp8(rng.normal(size=(3, 512, 64)))
    full, causal = bwgmma.Simulator(), bwgmma.Simulator()
    same_bits(bwgmma.attention(q, k, v, backend=full), bwgmma.attention(q, k, v))
    assert 2 * 512 * 512 * 64 / (full.cycles * 512) >= 0.90
    assert full.counters["array_after_softmax"] < 0.005 * full.cycles
    bwgmma.attention(q, k, v, causal=True, backend=causal)
    assert causal.cycles < 0.6 * full.cycles


@pytest.mark.parametrize(
    ("shape", "window", "bias_shape", "masked"),
    [
        ((6, 2, 1, 300, 64), 150, None, False),
        ((5, 1, 5, 140, 40), None, (5, 1, 140), True),
        ((2, 1, 70, 200, 32), 50, (200,), False),
        ((2, 1, 20, 140, 256), None, (20, 140), False),
    ],
)
def test_the_rtl_gives_the_models_bits(rng, shape, window, bias_shape, masked):
    q, k, v = operands(rng, *shape)
    options = {"causal": True, "window": window, "bias": bias_shape and rng.normal(size=bias_shape)}
    options["mask"] = rng.random(shape[3]) < 0.8 if masked else None
    if window:
        v[:, : shape[3] - shape[2] - window + 1] = np.nan
    same_bits(bwgmma.attention(q, k, v, backend="verilator", **options), bwgmma.attention(q, k, v, **options))


@pytest.mark.parametrize("backend", ["model", "verilator"])
def test_a_hidden_nan_has_no_effect(backend):
    ones, v = np.ones((2, 1), E4M3.dtype), np.array([[2], [np.nan]], E4M3.dtype)
    assert bwgmma.attention(ones[:1], ones, v, mask=[True, False], backend=backend) == 2


@both_backends
def test_a_visible_nan_is_never_lost(backend):
    """Neither behind a weight that rounds to zero, nor behind a -0 in Q."""
    faint = bwgmma.attention(fp8([[1]]), fp8([[0], [-400]]), fp8([[1, 1], [1, np.nan]]), scale=1, backend=backend)
    assert faint[0, 0] == 1 and np.isnan(faint[0, 1])
    k = fp8([[1]] * 130 + [[np.nan]])
    assert np.isnan(bwgmma.attention(fp8([[-0.0]] * 40), k, fp8([[1]] * 131), backend=backend)).all()
