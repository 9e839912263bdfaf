"""One call of the C driver for each kind of job, on random operands, with the golden model's result."""

from typing import Any, NamedTuple

import numpy as np

import bwgmma
from benchmarks.c_calls import Calls, Outcome, Placed
from benchmarks.common import normal
from bwgmma.model.formats import BF16

PEAK = bwgmma.TileConfig().array.macs_per_cycle
HEAD_SIZE = 64


class Call(NamedTuple):
    calls: Calls
    result: Placed
    wanted: np.ndarray
    macs: int

    def run(self, **options: Any) -> Outcome:
        """With the options of `Calls.run`."""
        outcome = self.calls.run(**options)
        if outcome.statuses != [0] or self.result.within(outcome.arena).tobytes() != self.wanted.tobytes():
            raise AssertionError(f"the driver returned {outcome.statuses[0]}, or not the golden model's bits")
        return outcome

    def use_of_peak(self, cycles: int) -> float:
        return self.macs / (PEAK * cycles)


def _call(kind: str, result: str, wanted: np.ndarray, macs: int, **fields: object) -> Call:
    """The fields that are arrays go into the arena."""
    calls = Calls()
    placed = calls.place(np.zeros_like(wanted))
    fields = {name: calls.place(x) if isinstance(x, np.ndarray) else x for name, x in fields.items()}
    calls.add(kind, **{result: placed}, **fields)
    return Call(calls, placed, wanted, macs)


def gemm(m: int, n: int, k: int, *, transposed: bool = False, recipe: str | None = None) -> Call:
    """`rowwise` has a bias, SiLU and a BF16 result. `block128` has weight blocks of 128 x 128 and an FP32 result."""
    a, b, rng = normal(m, k), normal(k, n), np.random.default_rng(0)
    options: dict[str, Any] = {}
    fields: dict[str, object] = {"m": m, "n": n, "k": k, "b_transposed": transposed}
    if recipe:
        blocks, columns = (1, n) if recipe == "rowwise" else (k // 128, n // 128)
        a_scales, b_scales = rng.random((blocks, m), np.float32), rng.random((blocks, columns), np.float32)
        options |= {"a_scales": a_scales.T, "b_scales": b_scales}
        fields |= {"a_scales": a_scales, "b_scales": b_scales, "recipe": f"BWGMMA_{recipe.upper()}"}
    if recipe == "rowwise":
        options |= {"bias": rng.random(n, np.float32), "activation": "silu", "to": "bf16"}
        fields |= {"bias": options["bias"], "activation": "BWGMMA_SILU", "d_format": "BWGMMA_BF16"}
    return _call("gemm", "d", bwgmma.gemm(a, b, **options), m * n * k, a=a, b=b.T if transposed else b, **fields)


def quantize(rows: int, columns: int) -> Call:
    """From BF16, with a scale for each row."""
    x, scales = normal(rows, columns, to="bf16"), np.zeros(rows, np.float32)
    wanted = bwgmma.quantize(x, recipe="rowwise").codes
    return _call("quantize", "codes", wanted, 0, rows=rows, columns=columns, x=x, x_format="BWGMMA_BF16", scales=scales)


def attention(queries: int, keys: int, *, causal: bool = False) -> Call:
    q, k, v = (normal(rows, HEAD_SIZE) for rows in (queries, keys, keys))
    pairs = int(np.tri(queries, keys, keys - queries if causal else keys).sum())
    wanted, sizes = bwgmma.attention(q, k, v, causal=causal), {"queries": queries, "keys": keys, "head_size": HEAD_SIZE}
    return _call("attention", "out", wanted, 2 * pairs * HEAD_SIZE, q=q, k=k, v=v, causal=causal, **sizes)


def grouped_attention(queries: int, keys: int) -> Call:
    """SmolLM2-135M's: causal, with 9 query heads and 3 key heads side by side in each token's row, and BF16 out."""
    q, k, v, calls = normal(queries, 9, HEAD_SIZE), normal(keys, 3, HEAD_SIZE), normal(keys, 3, HEAD_SIZE), Calls()
    wanted = bwgmma.attention(*(x.swapaxes(0, 1) for x in (q, k, v)), causal=True).swapaxes(0, 1).astype(BF16.dtype)
    arrays = dict(zip(("q", "k", "v", "out"), map(calls.place, (q, k, v, np.zeros_like(wanted))), strict=True))
    strides = {f"{name}_strides": "{{{}, {}, 0}}".format(*each.strides) for name, each in arrays.items()}
    sizes = {"queries": queries, "keys": keys, "head_size": HEAD_SIZE, "heads": 9, "key_heads": 3}
    calls.add("attention", causal=True, out_format="BWGMMA_BF16", **sizes, **arrays, **strides)
    return Call(calls, arrays["out"], wanted, 2 * 9 * int(np.tri(queries, keys, keys - queries).sum()) * HEAD_SIZE)
