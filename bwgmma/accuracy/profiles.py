"""How far each profile's sum is from the unrounded one, as K grows."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from bwgmma.accuracy import float64
from bwgmma.accuracy.error import product_error
from bwgmma.api.gemm import gemm
from bwgmma.api.quantized import Quantized
from bwgmma.arguments import one_of
from bwgmma.model.config import TILE_K
from bwgmma.model.formats import Format
from bwgmma.model.profiles import GPUS, PROFILES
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
    a, b = float64.as_matrices(a, b)
    total = a.shape[-1]
    lengths = sorted({*(TILE_K << n for n in range(total.bit_length()) if TILE_K << n < total), total})
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise ValueError("the operands hold NaN or Inf, so there is no error to measure")

    def error_of(left: np.ndarray, right: np.ndarray, profile: str) -> float:
        d = gemm(left, right, profile=profile, a_format=formats[0].name, b_format=formats[1].name)
        left, right = float64.as_read(left, formats[0]), float64.as_read(right, formats[1])
        return product_error(d, Quantized(left), Quantized(right)).relative

    return {k: {name: error_of(a[..., :k], b[..., :k, :], name) for name in profiles} for k in lengths}


def plot_type(path: Path) -> str:
    """Refuses what could not be drawn."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ToolError("a plot needs the Python package matplotlib, which is the extra `plot`") from None
    return one_of(f"the type of {path}", path.suffix[1:].lower() or "png", FigureCanvasBase.get_supported_filetypes())


def plot_of(table: Mapping[int, Mapping[str, float]], kind: str, title: str) -> bytes:
    from matplotlib.figure import Figure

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
    figure.savefig(picture := io.BytesIO(), format=kind)
    return picture.getvalue()
