"""Operands of products as the command line reads them, and the error of a result."""

import math
from dataclasses import dataclass

import numpy as np

from bwgmma.backend import Model
from bwgmma.cli import common
from bwgmma.conversion import quantize
from bwgmma.model.formats import E4M3, FORMATS, FP32, FP64, OPERAND_FORMATS, Format, format_of
from bwgmma.model.rounding import decode, widen
from bwgmma.operands import operand


@dataclass(frozen=True)
class Operand:
    given: np.ndarray  # float64
    codes: np.ndarray
    fmt: Format
    scale: float = 1.0

    @property
    def rounded(self) -> np.ndarray:
        return decode(self.codes.view(self.fmt.code_dtype), self.fmt) * self.scale


def add_format_options(parser: common.Parser, operands: str) -> None:
    for name in operands:
        parser.add_argument(
            f"--{name}-format",
            choices=common.names(OPERAND_FORMATS),
            metavar="FORMAT",
            help=f"the format of {name.upper()}'s codes, or the one to round its numbers to, unscaled",
        )


def read_operand(location: str, stored: np.ndarray, wanted: str | None, option: str) -> Operand:
    if stored.dtype == np.uint8 and wanted is None:
        common.note(f"{location}: bytes read as e4m3 codes ({option} names their format)")
        wanted = E4M3.name
    target = None if wanted is None else FORMATS[wanted]
    is_integer = target.is_integer if target else stored.dtype == np.int8
    values = stored if is_integer else common.as_floats(location, stored, wanted, option)
    if target is None and format_of(values.dtype) in (FP32, FP64):
        codes, scale = quantize(values)
        common.note(f"{location}: quantised to e4m3 with a scale of 2^{round(math.log2(scale))}")
        return Operand(widen(values), codes, E4M3, scale)
    codes, fmt = operand(location, values, wanted, Model(), option)
    given = widen(values)
    if not is_integer and (clipped := int((np.isfinite(given) & (np.abs(given) > fmt.largest)).sum())):
        common.note(f"warning: {location}: {clipped:,} values are too large for {fmt.name}")
    return Operand(given, codes.view(fmt.dtype), fmt)


def errors(result: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """Over the elements whose reference is finite. `relative_error` is RMS error over RMS value."""
    finite = np.isfinite(reference)
    with np.errstate(all="ignore"):
        exact, error = reference[finite], (widen(result) - reference)[finite]
        size = np.abs(exact).max(initial=0)
        relative = np.linalg.norm(error / size) / np.linalg.norm(exact / size) if size else np.linalg.norm(error)
    return {"max_abs_error": float(np.abs(error).max(initial=0)), "relative_error": float(relative)}
