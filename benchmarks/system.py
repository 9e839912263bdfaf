"""Use of peak as a user meets it: in C on a real core's RTL, from the driver's call to its return."""

from typing import Any

import numpy as np

import bwgmma
from benchmarks.c_calls import Calls, Placed
from benchmarks.common import normal, table
from bwgmma.model.formats import BF16

PEAK = bwgmma.TileConfig().array.macs_per_cycle
DRAM = {"cpu": "vexriscv", "memory": "dram"}
GEMMS: list[tuple[str, tuple[int, int, int], dict[str, Any]]] = [
    ("", (512, 512, 512), {}),
    (", on PicoRV32", (512, 512, 512), {"cpu": "picorv32"}),
    (", at a latency of 200", (512, 512, 512), {"latency": 200}),
    ("", (496, 528, 544), {}),
    ("", (256, 256, 256), {}),
    ("", (272, 240, 288), {}),
    ("", (128, 128, 2048), {}),
    ("", (32, 768, 768), {}),
    ("", (1, 1536, 576), {}),
    ("", (1, 1552, 592), {}),
]
RECIPES = {"rowwise": "with a bias, SiLU and a BF16 result", "block128": "with weight blocks of 128 x 128"}
ATTENTIONS = [(512, 512, False), (500, 500, False), (528, 528, False), (512, 512, True), (528, 528, True)]
HEAD_SIZE = 64


def _cycles(calls: Calls, result: Placed, wanted: np.ndarray, options: dict[str, Any]) -> int:
    outcome = calls.run(**DRAM | options)
    if outcome.statuses != [0] or result.within(outcome.arena).tobytes() != wanted.tobytes():
        raise AssertionError(f"the driver returned {outcome.statuses[0]}, or not the golden model's bits")
    return outcome.cycles[0]


def gemm_cycles(m: int, n: int, k: int, *, transposed: bool, **options: Any) -> int:
    a, b, calls = normal(m, k), normal(k, n), Calls()
    d, stored = calls.place(np.zeros((m, n), np.float32)), calls.place(b.T if transposed else b)
    calls.add("gemm", m=m, n=n, k=k, a=calls.place(a), b=stored, d=d, b_transposed=transposed)
    return _cycles(calls, d, bwgmma.gemm(a, b), options)


def recipe_share(recipe: str, size: int = 512, *, transposed: bool) -> float:
    """`rowwise` has a bias, SiLU and a BF16 result. `block128` has weight blocks of 128 x 128 and an FP32 result."""
    (a, b), calls, rng = normal(2, size, size), Calls(), np.random.default_rng(0)
    blocks = 1 if recipe == "rowwise" else size // 128
    a_scales, b_scales, bias = (
        rng.random(shape, np.float32) for shape in ((blocks, size), (blocks, size if blocks == 1 else blocks), size)
    )
    options: dict[str, Any] = {"bias": bias, "activation": "silu", "to": "bf16"} if blocks == 1 else {}
    wanted = bwgmma.gemm(a, b, a_scales=a_scales.T, b_scales=b_scales, **options)
    arrays = {"a": a, "b": b.T if transposed else b, "a_scales": a_scales, "b_scales": b_scales}
    fields: dict[str, object] = {name: calls.place(x) for name, x in arrays.items()}
    if options:
        fields |= {"bias": calls.place(bias), "activation": "BWGMMA_SILU", "d_format": "BWGMMA_BF16"}
    d = calls.place(np.zeros_like(wanted))
    calls.add("gemm", m=size, n=size, k=size, d=d, b_transposed=transposed, recipe=f"BWGMMA_{recipe.upper()}", **fields)
    return size**3 / (PEAK * _cycles(calls, d, wanted, {}))


def grouped_attention_cycles(queries: int, keys: int) -> int:
    """SmolLM2-135M's: causal, with 9 query heads and 3 key heads side by side in each token's row, and BF16 out."""
    q, k, v, calls = normal(queries, 9, HEAD_SIZE), normal(keys, 3, HEAD_SIZE), normal(keys, 3, HEAD_SIZE), Calls()
    wanted = bwgmma.attention(*(x.swapaxes(0, 1) for x in (q, k, v)), causal=True).swapaxes(0, 1).astype(BF16.dtype)
    arrays = dict(zip(("q", "k", "v", "out"), map(calls.place, (q, k, v, np.zeros_like(wanted))), strict=True))
    strides = {f"{name}_strides": "{{{}, {}, 0}}".format(*each.strides) for name, each in arrays.items()}
    sizes = {"queries": queries, "keys": keys, "head_size": HEAD_SIZE, "heads": 9, "key_heads": 3}
    calls.add("attention", causal=True, out_format="BWGMMA_BF16", **sizes, **arrays, **strides)
    return _cycles(calls, arrays["out"], wanted, {})


def attention_share(queries: int, keys: int, *, causal: bool) -> float:
    (q, k, v), calls = (normal(rows, HEAD_SIZE) for rows in (queries, keys, keys)), Calls()
    out, operands = (
        calls.place(np.zeros(q.shape, np.float32)),
        dict(zip("qkv", map(calls.place, (q, k, v)), strict=True)),
    )
    calls.add("attention", queries=queries, keys=keys, head_size=HEAD_SIZE, out=out, causal=causal, **operands)
    pairs = int(np.tri(queries, keys, keys - queries if causal else keys).sum())
    return 2 * pairs * HEAD_SIZE / (PEAK * _cycles(calls, out, bwgmma.attention(q, k, v, causal=causal), {}))


def run() -> None:
    rows = []
    for note, (m, n, k), options in GEMMS:
        both = [gemm_cycles(m, n, k, transposed=transposed, **options) for transposed in (False, True)]
        shown = (f"{n * k / each:.1f} bytes a cycle" if m == 1 else f"{m * n * k / (PEAK * each):.1%}" for each in both)
        rows.append((f"GEMM {m}x{n}x{k}{note}", *shown))
    for recipe, note in RECIPES.items():
        shares = (recipe_share(recipe, transposed=transposed) for transposed in (False, True))
        rows.append((f"GEMM 512x512x512, `{recipe}` {note}", *(f"{each:.1%}" for each in shares)))
    for queries, keys, causal in ATTENTIONS:
        share = attention_share(queries, keys, causal=causal)
        rows.append((f"{'Causal' if causal else 'Attention'} {queries}x{keys}, d {HEAD_SIZE}", f"{share:.1%}", ""))
    for queries in (128, 1):
        cycles = grouped_attention_cycles(queries, 128)
        rows.append((f"Causal {queries}x128, d {HEAD_SIZE}, 9 heads in groups of 3", f"{cycles:,} cycles", ""))
    table(("Shape", "Use of peak", "With B transposed"), rows)
