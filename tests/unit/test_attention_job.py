"""The job `Attention` on the tile's model: its bits in memories of any size, and what it loads."""

import dataclasses

import numpy as np
import pytest

import bwgmma
from bwgmma.backends.model import Model
from bwgmma.model import vector
from bwgmma.model.attention import Attention, attention
from bwgmma.model.formats import BF16
from bwgmma.model.tile.machine import TileModel
from bwgmma.programs.attention.record import attention_program
from bwgmma.programs.layout import Image
from bwgmma.tb.benches import products
from tests.support.attention import operands
from tests.support.oracles import bits, same_bits
from tests.support.programs import on_the_tile_model, random_memories
from tests.support.tiles import DEFAULT

SEEDS = [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 30))]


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


@pytest.mark.parametrize("seed", SEEDS)
def test_random_attention_in_memories_of_any_size(seed):
    rng, done, [product] = np.random.default_rng(seed), 0, products.products_of(DEFAULT.dot)
    while done < 20:
        config, heads, block = (
            random_memories(rng, DEFAULT),
            rng.integers(1, 4),
            int(rng.choice([20, 32, 70, 128, 256])),
        )
        queries, keys, size, value_size = (int(rng.integers(1, top)) for top in (90, 6 * block, 129, 129))
        shapes = (queries, size), (keys, size), (keys, value_size)
        q, k, v = (bwgmma.convert(rng.normal(size=(heads, *shape))).view(np.uint8) for shape in shapes)
        mask = rng.random((heads, queries, keys)) < 0.7 if rng.random() < 0.3 else None
        diagonal = [None, keys - queries, int(rng.integers(-queries, keys))][rng.integers(3)]
        job = Attention(q, k, v, mask, diagonal, 0.2, block, product, product)
        try:
            program = attention_program(config, job)
        except ValueError as error:
            assert "do not fit" in str(error) and config.tmem_kib < 32
            continue
        same_bits(on_the_tile_model(config, program), attention(job))
        done += 1
