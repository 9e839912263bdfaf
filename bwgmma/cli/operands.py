"""Operands of products as the command line reads them, and the error of a result."""

import math
from dataclasses import dataclass

import numpy as np

from bwgmma.cli import common
from bwgmma.conversion import convert, quantize
from bwgmma.model.formats import E4M3, FORMATS, FP32, FP64, OPERAND_FORMATS, format_of
from bwgmma.model.rounding import widen


@dataclass(frozen=True)
class Operand:
    given: np.ndarray  # float64
    codes: np.ndarray
    scale: float = 1.0

    @property
    def rounded(self) -> np.ndarray:
        return widen(self.codes) * self.scale


def read_operand(location: str, stored: np.ndarray, wanted: str | None, option: str) -> Operand:
    if stored.dtype == np.uint8 and wanted is None:
        common.note(f"{location}: bytes read as e4m3 codes ({option} names their format)")
        wanted = E4M3.name
    values = common.as_floats(location, stored, wanted, option)
    given, fmt = widen(values), format_of(values.dtype)
    if wanted is not None and fmt != FORMATS[wanted]:
        if clipped := int((np.isfinite(given) & (np.abs(given) > FORMATS[wanted].largest)).sum()):
            common.note(
                f"warning: {location}: {clipped:,} values are too large for {wanted} and were clipped"
            )
        return Operand(given, convert(values, wanted))
    if wanted is None and fmt in (FP32, FP64):
        codes, scale = quantize(values)
        common.note(f"{location}: quantised to e4m3 with a scale of 2^{round(math.log2(scale))}")
        return Operand(given, codes, scale)
    if fmt not in OPERAND_FORMATS:
        raise ValueError(
            f"{location} is {common.format_name(values)}; `{option} e4m3` rounds it to an operand format"
        )
    return Operand(given, values)


def errors(result: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """Over the elements whose reference is finite. `relative_error` is RMS error over RMS value."""
    finite = np.isfinite(reference)
    with np.errstate(all="ignore"):
        exact, error = reference[finite], (widen(result) - reference)[finite]
        size = np.abs(exact).max(initial=0)
        relative = (
            np.linalg.norm(error / size) / np.linalg.norm(exact / size) if size else np.linalg.norm(error)
        )
    return {"max_abs_error": float(np.abs(error).max(initial=0)), "relative_error": float(relative)}
