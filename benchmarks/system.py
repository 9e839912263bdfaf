"""Use of peak as a user meets it: in C on a real core's RTL, from the driver's call to its return."""

from typing import Any

import numpy as np

import bwgmma
from benchmarks.c_calls import Calls, Placed
from benchmarks.common import normal, table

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
ATTENTIONS = [(512, 512, False), (500, 500, False), (528, 528, False), (512, 512, True), (528, 528, True)]
HEAD_SIZE = 64


def _cycles(calls: Calls, result: Placed, wanted: np.ndarray, options: dict[str, Any]) -> int:
    outcome = calls.run(**DRAM | options)
    if outcome.statuses != [0] or result.within(outcome.arena).tobytes() != wanted.tobytes():
        raise AssertionError(f"the driver returned {outcome.statuses[0]}, or not the model's bits")
    return outcome.cycles[0]


def gemm_cycles(m: int, n: int, k: int, *, transposed: bool, **options: Any) -> int:
    a, b, calls = normal(m, k), normal(k, n), Calls()
    d, stored = calls.place(np.zeros((m, n), np.float32)), calls.place(b.T if transposed else b)
    calls.add("gemm", m=m, n=n, k=k, a=calls.place(a), b=stored, d=d, b_transposed=transposed)
    return _cycles(calls, d, bwgmma.gemm(a, b), options)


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
    for queries, keys, causal in ATTENTIONS:
        share = attention_share(queries, keys, causal=causal)
        rows.append((f"{'Causal' if causal else 'Attention'} {queries}x{keys}, d {HEAD_SIZE}", f"{share:.1%}", ""))
    table(("Shape", "Use of peak", "With B transposed"), rows)
