"""Attention against float64 and FlashAttention-3's recipe, and the tile against the model."""

import numpy as np
import pytest
from oracles import bits, float64_softmax, same_bits

import bwgmma
from bwgmma.model.formats import E4M3
from bwgmma.tb.benches.real_input import recorded_heads
from bwgmma.tb.benches.tile import TINY

both_backends = pytest.mark.parametrize("backend", ["model", "verilator"])


def fp8(values):
    return bwgmma.convert(np.asarray(values, np.float32))


def float64_attention(q, k, v, visible):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    return float64_softmax(np.where(visible, q @ k.mT, -np.inf), q.shape[-1] ** -0.5) @ v


def flash_attention_3(q, k, v, visible, block):
    """P is rounded to E4M3 at 256 times its size, and the sum is of the unrounded values."""
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    scores = np.where(visible, q @ k.mT * q.shape[-1] ** -0.5, -np.inf)
    top, total, out = np.full((*q.shape[:-1], 1), -1e30), 0, 0
    for start in range(0, k.shape[-2], block):
        part = scores[..., start : start + block]
        new_top = np.maximum(top, part.max(axis=-1, keepdims=True))
        p, kept, top = 256 * np.exp(part - new_top), np.exp(top - new_top), new_top
        total = total * kept + p.sum(axis=-1, keepdims=True)
        out = out * kept + p.astype(E4M3.dtype).astype(np.float64) @ v[..., start : start + block, :]
    return out / total


@pytest.mark.parametrize("block", [32, 128])
def test_real_heads_are_closer_to_float64_than_flash_attention_3(block):
    q, k, v = fp8(recorded_heads())
    visible = np.tri(q.shape[1], dtype=bool)
    exact = float64_attention(q, k, v, visible)
    ours, theirs = (
        np.sqrt(((out - exact) ** 2).mean(axis=(1, 2))).mean()
        for out in (bwgmma.attention(q, k, v, causal=True, block=block), flash_attention_3(q, k, v, visible, block))
    )
    assert ours < theirs < 0.02 * exact.std()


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


@pytest.mark.parametrize("gap", [10, 11, 12, 13, 14, 16, 20])
def test_the_rounding_of_equal_small_keys_does_not_add_up(gap):
    """The first block's 127 small keys are 1.6% of them, and may be lost."""
    k, v = fp8([[gap]] + [[0]] * 8191), fp8([[0, 1]] + [[1, 1]] * 8191)
    [[share, whole]] = bwgmma.attention(fp8([[1]]), k, v, scale=1)
    assert share == pytest.approx(8191 / (8191 + np.exp(gap)), rel=0.025) and whole == pytest.approx(1, abs=2**-10)


@pytest.mark.parametrize("tile", [None, TINY], ids=["8 lanes", "1 lane"])
def test_the_tile_boosts_and_dithers_as_the_model_does(rng, tile):
    """The queries' sizes spread the blocks over all boosts."""
    q, k, v = rng.normal(size=(3, 150, 16))
    q[:, 0], k[:, 0] = np.linspace(0, 14, 150), np.repeat(rng.uniform(-8, 8, 15), 10)
    options = {"block": 20, "mask": rng.random((150, 150)) < np.linspace(0.05, 1, 150)}
    q, k, v = map(fp8, (q, k, v))
    same_bits(
        bwgmma.attention(q, k, v, backend=bwgmma.Simulator(tile=tile), **options), bwgmma.attention(q, k, v, **options)
    )


@pytest.mark.parametrize("profile", ["exact", "h100"])
def test_a_decoded_token_keeps_the_prompts_bits_behind_a_large_key(rng, profile):
    q, k, v = rng.normal(size=(3, 200, 16))
    q[:, 0], k[:, 0], k[[0, 90], 0] = 4, 0, [8, 14]
    q, k, v = map(fp8, (q, k, v))
    whole = bwgmma.attention(q, k, v, causal=True, block=24, profile=profile)
    for n in (17, 24, 70, 95, 96, 199):
        alone = bwgmma.attention(q[n : n + 1], k[: n + 1], v[: n + 1], causal=True, block=24, profile=profile)
        same_bits(alone, whole[n : n + 1])


@both_backends
def test_masked_blocks_and_rows(backend):
    mask = np.zeros((2, 130), bool)
    mask[0, 128:] = True
    k, v = fp8([[np.nan]] * 128 + [[3], [3]]), fp8(np.eye(130)[:, 128:])
    out = bwgmma.attention(fp8([[1], [1]]), k, v, mask=mask, scale=1, backend=backend)
    assert out[0].tolist() == [0.5, 0.5] and not bits(out[1]).any()


def test_masks_and_the_diagonal_follow_float64(rng):
    q, k, v = (
        fp8(rng.normal(size=(2, 3, 50, 20))),
        fp8(rng.normal(size=(2, 1, 70, 20))),
        fp8(rng.normal(size=(70, 9))),
    )
    mask = rng.random((3, 1, 70)) < 0.6
    exact = float64_attention(q, k, v, mask & np.tri(50, 70, 20, bool))
    np.testing.assert_allclose(bwgmma.attention(q, k, v, causal=True, mask=mask, block=24), exact, atol=0.05)


def test_decoding_against_a_cache_gives_the_bits_of_the_whole_prompt(rng):
    q, k, v = fp8(rng.normal(size=(3, 300, 32)))
    whole = bwgmma.attention(q, k, v, causal=True)
    for n in (0, 17, 128, 299):
        same_bits(bwgmma.attention(q[n : n + 1], k[: n + 1], v[: n + 1], causal=True), whole[n : n + 1])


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
