"""The golden model's attention against float64 and FlashAttention-3's recipe, with groups, biases and windows."""

import dataclasses

import numpy as np
import pytest

import bwgmma
from bwgmma.model.formats import E4M3
from bwgmma.tb.benches.real_input import recorded_heads
from tests.support.attention import fp8, operands
from tests.support.oracles import float64_softmax, same_bits
from tests.support.tiles import DEFAULT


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


@pytest.mark.parametrize("gap", [10, 11, 12, 13, 14, 16, 20])
def test_the_rounding_of_equal_small_keys_does_not_add_up(gap):
    """The first block's 127 small keys are 1.6% of them, and may be lost."""
    k, v = fp8([[gap]] + [[0]] * 8191), fp8([[0, 1]] + [[1, 1]] * 8191)
    [[share, whole]] = bwgmma.attention(fp8([[1]]), k, v, scale=1)
    assert share == pytest.approx(8191 / (8191 + np.exp(gap)), rel=0.025) and whole == pytest.approx(1, abs=2**-10)


@pytest.mark.parametrize("profile", ["exact", "h100"])
def test_a_decoded_token_keeps_the_prompts_bits_behind_a_large_key(rng, profile):
    q, k, v = rng.normal(size=(3, 200, 16))
    q[:, 0], k[:, 0], k[[0, 90], 0] = 4, 0, [8, 14]
    q, k, v = map(fp8, (q, k, v))
    whole = bwgmma.attention(q, k, v, causal=True, block=24, profile=profile)
    for n in (17, 24, 70, 95, 96, 199):
        alone = bwgmma.attention(q[n : n + 1], k[: n + 1], v[: n + 1], causal=True, block=24, profile=profile)
        same_bits(alone, whole[n : n + 1])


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


def in_float64(q, k, v, bias=0.0, window=None):
    q, k, v = (np.repeat(x.astype(np.float64), q.shape[-3] // x.shape[-3], axis=-3) for x in (q, k, v))
    (queries, size), keys = q.shape[-2:], k.shape[-2]
    scores = q @ k.mT / np.sqrt(size) + bias
    if window:
        visible = np.tri(queries, keys, keys - queries, bool) & ~np.tri(queries, keys, keys - queries - window, bool)
        scores = np.where(visible, scores, -np.inf)
    return float64_softmax(scores, 1.0) @ v


@pytest.mark.parametrize("window", [None, 1, 37, 1000])
@pytest.mark.parametrize("bias_shape", [None, (150,), (6, 1, 150), (2, 1, 40, 150), (40, 1)])
def test_the_model_follows_float64(rng, window, bias_shape):
    q, k, v = operands(rng, 6, 2, 40, 150, 256, 20, (2,))
    bias = None if bias_shape is None else np.where(rng.random(bias_shape) < 0.2, -np.inf, rng.normal(size=bias_shape))
    exact = in_float64(q, k, v, 0.0 if bias is None else bias, window)
    out = bwgmma.attention(q, k, v, bias=bias, window=window, block=48)
    assert np.abs(out - exact).max() < 0.1 and np.linalg.norm(out - exact) < 0.03 * np.linalg.norm(exact)


@pytest.mark.parametrize("profile", ["exact", "h100"])
@pytest.mark.parametrize(("to", "special"), [("e4m3", np.nan), ("e5m2", np.nan), ("e5m2", np.inf)])
def test_a_key_spoils_only_the_queries_that_see_it(rng, profile, to, special):
    q, k, v = (bwgmma.convert(rng.uniform(0.5, 1, (2, 90, 16)), to) for _ in range(3))
    bias, mask = np.where(rng.random((2, 90, 90)) < 0.3, -np.inf, 0), rng.random((90, 90)) < 0.7
    exact = in_float64(q, k, v, np.where(mask, bias, -np.inf), 30)
    k[0, 20] = v[1, 40] = special
    sees = (bias == 0) & mask & np.tri(90, dtype=bool) & ~np.tri(90, k=-30, dtype=bool)
    spoilt = np.stack([sees[0, :, 20], sees[1, :, 40]])
    out = bwgmma.attention(q, k, v, bias=bias, mask=mask, window=30, block=48, profile=profile)
    assert spoilt.any(axis=1).all() and not np.isfinite(out[spoilt]).any()
    np.testing.assert_allclose(out[~spoilt], exact[~spoilt], atol=0.01)


def test_groups_give_the_bits_of_repeated_heads_and_a_window_those_of_its_mask(rng):
    q, k, v = operands(rng, 12, 3, 50, 90, 24)
    repeated = [np.repeat(x, 4, axis=0) for x in (k, v)]
    same_bits(bwgmma.attention(q, k, v), bwgmma.attention(q, *repeated))
    same_bits(bwgmma.attention(q, k[:2], v), bwgmma.attention(q, np.repeat(k[:2], 6, axis=0), repeated[1]))
    mask = np.tri(50, 90, 40, bool) & ~np.tri(50, 90, 40 - 21, bool)
    same_bits(bwgmma.attention(q, k, v, window=21, block=20), bwgmma.attention(q, k, v, mask=mask, block=20))


@pytest.mark.parametrize("profile", ["exact", "h100"])
def test_a_query_decoded_alone_has_its_bits_in_the_prompt(rng, profile):
    q, k, v = operands(rng, 6, 2, 300, 300, 32)
    whole = bwgmma.attention(q, k, v, window=70, profile=profile)
    for n in (0, 69, 70, 128, 197, 299):
        alone = bwgmma.attention(q[:, n : n + 1], k[:, : n + 1], v[:, : n + 1], window=70, profile=profile)
        same_bits(alone, whole[:, n : n + 1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"window": 0}, "window must be from 1"),
        ({"window": 2.0}, "window must be an integer"),
        ({"bias": np.ones(5, bool)}, "booleans are a mask"),
        ({"bias": np.ones(5, int)}, "bias has the dtype int64"),
        ({"bias": np.ones(4)}, "bias has the shape"),
        ({"k": bwgmma.convert(np.ones((4, 5, 8)))}, "must be a multiple of k's"),
        ({"bias": np.ones(5), "backend": bwgmma.Simulator(tile=dataclasses.replace(DEFAULT, vector=False))}, "vector"),
    ],
)
def test_bad_arguments_are_named(rng, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        bwgmma.attention(**dict(zip("qkv", operands(rng, 6, 2, 3, 5, 8), strict=True)) | options)


def test_the_command(command, rng):
    q, k, v = (x.astype(np.float32) * 3 for x in operands(rng, 4, 2, 30, 50, 16))
    bias = np.where(np.arange(50) == 33, -np.inf, rng.normal(size=(4, 1, 50)))
    exact = in_float64(q, k, v, bias, 9)
    k[:, :12] = v[:, 33] = 1e30  # No query sees those, so they have no say in the scales.
    np.savez("h.npz", q=q, k=k, v=v, bias=bias, mask=bias > 0)
    inputs = ("attention", "h.npz:q", "h.npz:k", "h.npz:v", "-o", "o.npy")
    report = command.json(*inputs, "--bias", "h.npz:bias", "--window", "9")
    error = np.linalg.norm(np.load("o.npy") - exact) / np.linalg.norm(exact)
    assert report["relative_error"] == pytest.approx(error, rel=1e-3) and error < 0.15
    assert command.status(*inputs, "--bias", "h.npz:mask") and command.status(*inputs, "--window", "0")
