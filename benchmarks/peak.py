"""Use of peak by shape on the default tile, and what the array waited for in the other cycles."""

import numpy as np

import bwgmma
from benchmarks.common import figure, normal, table
from bwgmma.model.tile.registers import ARRAY_IDLE

GEMMS = ((512, 512, 512), (256, 256, 256), (128, 128, 128), (32, 768, 768), (128, 128, 2048))
ATTENTIONS = ((512, 512, 64, False), (512, 512, 64, True), (128, 2048, 64, False), (256, 512, 128, False))
CAUSES: dict[str, tuple[str, ...]] = {
    "Loads": ("array_after_load",),
    "Stores": ("array_after_store",),
    "Softmax": ("array_after_softmax",),
    "Rescaling": ("array_after_vector",),
}
CAUSES["Filling, draining, banks"] = tuple(set(ARRAY_IDLE).difference(*CAUSES.values()))


def run() -> None:
    runs: dict[str, tuple[int, bwgmma.Simulator]] = {}
    for m, n, k in GEMMS:
        bwgmma.gemm(normal(m, k), normal(k, n), backend=(simulator := bwgmma.Simulator(progress=False)))
        runs[f"GEMM {m}x{n}x{k}"] = m * n * k, simulator
    for queries, keys, d, causal in ATTENTIONS:
        simulator = bwgmma.Simulator(progress=False)
        bwgmma.attention(normal(queries, d), normal(keys, d), normal(keys, d), causal=causal, backend=simulator)
        pairs = int(np.tri(queries, keys, keys - queries if causal else keys).sum())
        runs[f"{'Causal' if causal else 'Attention'} {queries}x{keys}, d {d}"] = 2 * pairs * d, simulator

    shares = {
        name: {"Use of peak": macs / (512 * each.cycles)}
        | {
            cause: sum(each.counters[counter] for counter in counters) / each.cycles
            for cause, counters in CAUSES.items()
        }
        for name, (macs, each) in runs.items()
    }
    rows = (
        (name, f"{runs[name][1].cycles:,}", *(f"{share:.1%}" for share in parts.values()))
        for name, parts in shares.items()
    )
    table(("Shape", "Cycles", "Use of peak", *CAUSES), rows)
    with figure("use_of_peak.png") as axes:
        left = np.zeros(len(shares))
        for part in ("Use of peak", *CAUSES):
            widths = np.array([100 * each[part] for each in shares.values()])
            axes.barh(list(shares), widths, left=left, label=part)
            left += widths
        axes.invert_yaxis()
        axes.set(xlabel="% of cycles", xlim=(0, 100))
        axes.legend(loc="lower left", fontsize="small")
