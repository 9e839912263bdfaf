"""How far each profile's sum is from the unrounded one, as K grows."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from bwgmma.files.atomic import whole_file
from bwgmma.model.config import TILE_K
from bwgmma.model.formats import FP32, Format
from bwgmma.model.profiles import GPUS, PROFILES
from bwgmma.model.rounding import decode, widen
from bwgmma.products import gemm
from bwgmma.tb.errors import ToolError


def profiles_for(a: Format, b: Format) -> list[str]:
    """One name for each rule that multiplies these formats. A chain of single additions is slow, so it is left out."""
    rules = {name: dict(profile.rules) for name, profile in PROFILES.items() if name not in (*GPUS, "mx")}
    found = [name for name, rule in rules.items() if a in rule and rule[a] == rule.get(b)]
    return [name for name in found if name != "fma" or len(found) == 2]


def errors_by_length(
    a: np.ndarray, b: np.ndarray, formats: tuple[Format, Format], profiles: Sequence[str]
) -> dict[int, dict[str, float]]:
    """RMS error over RMS value against float64, for the first 32, 64, 128, ... products and for all."""
    total = a.shape[-1]
    lengths = sorted({*(TILE_K << n for n in range(total.bit_length()) if TILE_K << n < total), total})
    exact_a, exact_b = (decode(x.view(fmt.code_dtype), fmt) for x, fmt in zip((a, b), formats, strict=True))
    if not (np.isfinite(exact_a).all() and np.isfinite(exact_b).all()):
        raise ValueError("the operands hold NaN or Inf, so there is no error to measure")
    table = {}
    for k in lengths:
        exact = exact_a[..., :k] @ exact_b[..., :k, :]
        results = {
            name: gemm(a[..., :k], b[..., :k, :], profile=name, a_format=formats[0].name, b_format=formats[1].name)
            for name in profiles
        }
        size = np.linalg.norm(exact) or FP32.largest
        table[k] = {name: float(np.linalg.norm(widen(d) - exact) / size) for name, d in results.items()}
    return table


def plot_errors(table: Mapping[int, Mapping[str, float]], path: Path, title: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ToolError("a plot needs the Python package matplotlib, which is the extra `plot`") from None
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(next(iter(table.values())), "osD^vP*Xh" * 9, strict=False):
        axes.plot(
            list(table), [row[name] or np.nan for row in table.values()], marker=marker, fillstyle="none", label=name
        )
    axes.set_xscale("log", base=2)
    if any(any(row.values()) for row in table.values()):
        axes.set_yscale("log")
    axes.set(xlabel="K", ylabel="RMS error over RMS value", title=title)
    axes.grid(alpha=0.3)
    axes.legend()
    with whole_file(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower() or "png")
