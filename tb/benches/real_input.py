"""A causal attention head of distilgpt2, with each unit fed by the RTL before it."""

from pathlib import Path

import numpy as np

from bwgmma.model import convert as model
from bwgmma.model.config import ConvertConfig, MmaConfig, SoftmaxConfig
from bwgmma.model.formats import E4M3, FP32
from bwgmma.model.matrices import Matrices
from bwgmma.model.modes import Rounding
from bwgmma.tb.benches.bench import Index, Run, show
from bwgmma.tb.benches.products import check_gemm
from bwgmma.tb.benches.softmax import check_softmax
from bwgmma.tb.sim.operations import SoftmaxRows, run_convert

HEADS = Path(__file__).with_name("distilgpt2_heads.npz")
TOKENS = 128
P_EXPONENT = 8
# What E4M3's three fraction bits leave of the head: RMS error over RMS value, against float64.
TOLERANCE = 0.15


def recorded_heads() -> np.ndarray:
    """float32 [Q K V, head, token, 64], from `examples/record_attention_heads.py`."""
    with np.load(HEADS) as heads:
        return np.stack([heads[name] for name in "qkv"]).astype(np.float32)


def run(run: Run) -> None:
    heads = recorded_heads()
    qkv = heads[:, run.seed % heads.shape[1], :TOKENS]
    config = ConvertConfig()
    converter, codes = run.at_full_rate(config), []

    def cycle_of(index: Index) -> int:
        return converter.cycle_of((int(np.ravel_multi_index(index, qkv.shape[1:])) // config.lanes,))

    # These activations fit E4M3 unscaled.
    for x, rounding in zip(qkv, (Rounding.NEAREST_EVEN, Rounding.NEAREST_EVEN, Rounding.STOCHASTIC), strict=True):
        how = model.Conversion(E4M3, rounding, seed=run.seed)
        source = x.reshape(-1).view(np.uint32)
        got, wanted = (
            each[0].reshape(x.shape) for each in (run_convert(converter, source, how), model.convert_codes(source, how))
        )
        run.compare("quantised", got, wanted, E4M3, lambda i, x=x: f"x {show(x[i], FP32)}", converter, cycle_of)
        codes.append(got[None])
    q, k, v = codes

    array, scale = run.at_full_rate(MmaConfig()), qkv.shape[-1] ** -0.5
    mask = np.triu(np.full((1, TOKENS, TOKENS), -np.inf, np.float32), 1)
    [scores] = check_gemm(run, "Q K^T", array, Matrices(q, k.mT), mask)
    rows = SoftmaxRows(scores, E4M3, scale, P_EXPONENT)
    [p] = check_softmax(run, "P", run.at_full_rate(SoftmaxConfig()), [rows])
    [out] = check_gemm(run, "P V", array, Matrices(p[None], v), np.zeros(v.shape, np.float32))

    exact_scores = scale * qkv[0].astype(np.float64) @ qkv[1].T + mask[0]
    weights = np.exp(exact_scores - exact_scores.max(axis=1, keepdims=True))
    exact = weights / weights.sum(axis=1, keepdims=True) @ qkv[2]
    error = np.linalg.norm(out / 2**P_EXPONENT - exact) / np.linalg.norm(exact)
    if not error < TOLERANCE:
        run.fail(f"the head's output is {error:.1%} away from float64 attention")
