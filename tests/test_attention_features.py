"""Grouped queries, wide heads, biases and windows: the model against float64, and the tile against the model."""

import dataclasses

import numpy as np
import pytest
from oracles import bits, float64_softmax, same_bits
from tiles import DEFAULT

import bwgmma
from bwgmma.backends.model import Model
from bwgmma.model import vector
from bwgmma.model.formats import BF16
from bwgmma.model.tile.machine import TileModel
from bwgmma.programs.attention.record import attention_program
from bwgmma.programs.layout import Image

SEEDS = [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 30))]


def operands(rng, heads, key_heads, queries, keys, size, value_size=None, batch=()):
    shapes = (heads, queries, size), (key_heads, keys, size), (key_heads, keys, value_size or size)
    return [bwgmma.convert(rng.normal(size=batch + shape).astype(np.float32)) for shape in shapes]


def in_float64(q, k, v, bias=0.0, window=None):
    q, k, v = (np.repeat(x.astype(np.float64), q.shape[-3] // x.shape[-3], axis=-3) for x in (q, k, v))
    (queries, size), keys = q.shape[-2:], k.shape[-2]
    scores = q @ k.mT / np.sqrt(size) + bias
    if window:
        visible = np.tri(queries, keys, keys - queries, bool) & ~np.tri(queries, keys, keys - queries - window, bool)
        scores = np.where(visible, scores, -np.inf)
    return float64_softmax(scores, 1.0) @ v


class Instructions(Model):
    """Runs the tile's job on `TileModel`, and counts the bytes that it is given and that it loads."""

    def __init__(self, config=DEFAULT):
        super().__init__()
        self.config, self.loaded, self.placed = config, 0, 0

    def attention(self, job):
        program, backend = attention_program(self.config, job), self

        class Counting(TileModel):
            def _move(self, local, near, far, *, inward):
                backend.loaded += far.size * inward
                super()._move(local, near, far, inward=inward)

        self.placed += sum(each.size for each in program.image.contents.values())
        with program.image.load() as memory:
            model = Counting(self.config, memory)
            model.exchange(program.requests, answers=1)
            assert not model.registers["job_fault"]
            return program.read_result(memory)


@pytest.mark.parametrize("window", [None, 1, 37, 1000])
@pytest.mark.parametrize("bias_shape", [None, (150,), (6, 1, 150), (2, 1, 40, 150), (40, 1)])
def test_the_model_follows_float64(rng, window, bias_shape):
    q, k, v = operands(rng, 6, 2, 40, 150, 256, 20, (2,))
    bias = None if bias_shape is None else np.where(rng.random(bias_shape) < 0.2, -np.inf, rng.normal(size=bias_shape))
    exact = in_float64(q, k, v, 0.0 if bias is None else bias, window)
    out = bwgmma.attention(q, k, v, bias=bias, window=window, block=48)
    assert np.abs(out - exact).max() < 0.1 and np.linalg.norm(out - exact) < 0.03 * np.linalg.norm(exact)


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


@pytest.mark.parametrize("backend", [Model, Instructions])
def test_hidden_keys_have_no_effect(rng, backend):
    q, k, v = operands(rng, 4, 2, 3, 60, 16)
    bias = rng.normal(size=(4, 1, 60)).astype(np.float32)
    bias[..., 50] = bias[1, :, 55] = bias[3] = -np.inf
    wanted = bwgmma.attention(q, k, v, bias=bias, window=20)
    k[:, :38] = v[:, :38] = k[:, 50] = v[:, 50] = k[0, 55] = v[0, 55] = q[3] = np.nan
    out = bwgmma.attention(q, k, v, bias=bias, window=20, backend=backend())
    same_bits(out[1:], wanted[1:])
    assert np.isnan(out[0]).all() and not bits(out[3]).any()


@pytest.mark.parametrize("smem_kib", [1, 16, 64])
@pytest.mark.parametrize(("queries", "window"), [(1, 30), (3, 70), (40, 9), (40, 150)])
def test_the_tile_itself_hides_what_lies_before_the_window(rng, smem_kib, queries, window):
    class Unchanged(Instructions):
        def attention(self, job):
            assert job.v.tobytes() == v.tobytes()
            return super().attention(job)

    q, k, v = operands(rng, 4, 2, queries, 300, 16, 40)
    wanted = bwgmma.attention(q, k, v, window=window)
    k[:, : 301 - queries - window] = v[:, : 301 - queries - window] = np.nan
    for backend in (Model(), Unchanged(dataclasses.replace(DEFAULT, smem_kib=smem_kib))):
        same_bits(bwgmma.attention(q, k, v, window=window, backend=backend), wanted)


def test_cutting_the_queries_into_jobs_changes_no_nan(rng):
    class Cutting(Instructions):
        def attention(self, job):
            parts = (job.part(slice(0, None), slice(n, n + 16)) for n in range(0, job.q.shape[1], 16))
            return np.concatenate([Instructions.attention(self, part) for part in parts], axis=1)

    q, k, v = operands(rng, 1, 1, 48, 100, 16)
    v[0, 40, 0] = v[0, 44, 1] = np.nan  # Only the first queries see the second.
    out = bwgmma.attention(q, k, v, window=10, backend=Cutting())
    same_bits(out, bwgmma.attention(q, k, v, window=10))
    assert np.isnan(out[0]).any(axis=0).tolist() == [False, True] + [False] * 14


@pytest.mark.parametrize("seed", SEEDS)
def test_random_jobs_in_memories_of_any_size(seed):
    rng, done = np.random.default_rng(seed), 0
    while done < 25:
        sizes = {"tmem_kib": 2 ** int(rng.integers(3, 8)), "smem_kib": 2 ** int(rng.integers(1, 8))}
        block, key_heads, group = (int(rng.choice(x)) for x in ([7, 32, 70, 128, 256], [1, 2], [1, 2, 3, 5]))
        queries, keys = int(rng.integers(1, rng.choice([2, 10, 80]))), int(rng.integers(1, 6 * block))
        widths = (int(rng.integers(1, rng.choice([40, 257]))) for _ in range(2))
        q, k, v = operands(rng, key_heads * group, key_heads, queries, keys, *widths, batch=(rng.integers(1, 3),))
        v[0, 0, rng.integers(keys), 0] = np.nan if rng.random() < 0.5 else 1
        pairs = (*q.shape[:-1], keys)
        options = {
            "causal": bool(rng.random() < 0.5),
            "window": int(rng.integers(1, 1 + rng.choice([block, keys]))) if rng.random() < 0.5 else None,
            "mask": rng.random(pairs) < 0.8 if rng.random() < 0.25 else None,
            "bias": rng.normal(size=np.where(rng.random(4) < 0.5, pairs, 1)) if rng.random() < 0.4 else None,
            "block": block,
        }
        try:
            out = bwgmma.attention(q, k, v, backend=Instructions(dataclasses.replace(DEFAULT, **sizes)), **options)
        except ValueError as error:
            assert "do not fit" in str(error) and (sizes["tmem_kib"] < 32 or block > 128)
            continue
        same_bits(out, bwgmma.attention(q, k, v, **options))
        done += 1


def test_a_backend_may_cut_a_job_within_a_group(rng):
    class Cutting(Instructions):
        def attention(self, job):
            parts = (job.part(slice(n, n + 4), slice(0, None)) for n in range(0, len(job.q), 4))
            return np.concatenate([Instructions.attention(self, part) for part in parts])

    q, k, v = operands(rng, 6, 2, 2, 40, 16, batch=(3,))
    for bias in (None, rng.normal(size=(3, 1, 2, 40))):
        same_bits(bwgmma.attention(q, k, v, bias=bias, backend=Cutting()), bwgmma.attention(q, k, v, bias=bias))


@pytest.mark.parametrize(
    ("queries", "keys", "window", "keys_loaded"),
    [(1, 700, None, 700), (4, 700, None, 700), (100, 300, None, 300), (1, 2000, 100, 208), (700, 700, 200, 4 * 700)],
)
def test_keys_are_loaded_once_for_a_group_and_hidden_blocks_never(rng, queries, keys, window, keys_loaded):
    """But a window that moves over more keys than SMEM holds loads them once for each head."""
    (q, k, v), backend = operands(rng, 4, 1, queries, keys, 64), Instructions()
    bwgmma.attention(q, k, v, causal=True, window=window, backend=backend)
    zeros = max(keys - queries - (window or keys) + 1, 0) % 128  # A byte for each row of V that is cleared.
    assert backend.loaded == q.size + 128 * keys_loaded + zeros
    assert backend.placed < q.size + k.size + v.size + 5000


@pytest.mark.parametrize("shape", [(64,), (3, 1, 1, 64), (4, 20, 64), (3, 1, 20, 64)])
def test_a_bias_is_not_expanded(rng, shape):
    (q, k, v), backend, bias = operands(rng, 4, 2, 20, 64, 16, batch=(3,)), Instructions(), rng.normal(size=shape)
    out = bwgmma.attention(q, k, v, bias=np.broadcast_to(bias, (3, 4, 20, 64)), backend=backend)
    same_bits(out, bwgmma.attention(q, k, v, bias=bias))
    assert backend.placed < q.size + k.size + v.size + 4 * bias.size + 5000


@pytest.mark.parametrize("queries", [1, 3, 40])
def test_the_record_can_ask_for_bf16(rng, monkeypatch, queries):
    q, k, v = operands(rng, 6, 2, queries, 50, 16, 72)
    place = Image.place_job
    monkeypatch.setattr(Image, "place_job", lambda image, job: place(image, dataclasses.replace(job, out_bf16=1)))
    rows = bwgmma.attention(q, k, v, causal=True, backend=Instructions()).view(BF16.dtype)
    same_bits(rows[..., :72], vector.narrowed(bwgmma.attention(q, k, v, causal=True)))
    assert not bits(rows[..., 72:]).any()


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
