"""Operands of products as the command line reads them, and the error of a result."""

from collections.abc import Collection

import numpy as np

from bwgmma.backend import Model
from bwgmma.cli import common
from bwgmma.cli.inputs import Inputs, as_floats, count_of
from bwgmma.float64 import Error
from bwgmma.model.formats import E4M3, FORMATS, FP32, FP64, OPERAND_FORMATS, Format, format_of
from bwgmma.operands import operand
from bwgmma.quantized import Operand


def add_format_options(parser: common.Parser, operands: str) -> None:
    for name in operands:
        parser.add_argument(
            f"--{name}-format",
            choices=common.names(OPERAND_FORMATS),
            metavar="FORMAT",
            help=f"the format of {name.upper()}'s codes, or the one to round its numbers to, unscaled",
        )
        parser.add_argument(
            f"--{name}-packed",
            action="store_true",
            help=f"{name.upper()} holds bytes, as `convert --packed` writes them",
        )


def read_stored(inputs: Inputs, options: common.Options, name: str) -> np.ndarray:
    location, fmt, is_packed = (getattr(options, name + each) for each in ("", "_format", "_packed"))
    return inputs.read_codes(location, fmt, is_packed, (f"--{name}-format", f"--{name}-packed"))


def operand_from(
    options: common.Options, name: str, stored: np.ndarray, quantised: Collection[Format] = (FP32, FP64)
) -> Operand:
    """Numbers in one of the formats `quantised` go to E4M3, unless the user names a format for them."""
    location, wanted, option = getattr(options, name), getattr(options, f"{name}_format"), f"--{name}-format"
    if stored.dtype == np.uint8 and wanted is None:
        common.note(f"{location}: bytes read as e4m3 codes ({option} names their format)")
        wanted = E4M3.name
    target = None if wanted is None else FORMATS[wanted]
    is_integer = target.is_integer if target else stored.dtype == np.int8 and FORMATS["int8"] not in quantised
    values = stored if is_integer else as_floats(location, stored, wanted, option)
    if target is None and format_of(values.dtype) in quantised:
        return Operand.quantized(values)
    codes, fmt = operand(location, values, wanted, Model(), option)
    if not is_integer and (clipped := count_of(lambda x: np.isfinite(x) & (np.abs(x) > fmt.largest), values)):
        common.warn(f"{location}: {clipped:,} values are too large for {fmt.name}")
    return Operand(values, codes.view(fmt.dtype), fmt)


def note_scales(options: common.Options, **operands: Operand) -> None:
    for name, each in operands.items():
        if each.is_quantized:
            common.note(f"{getattr(options, name)}: quantised to e4m3 with a scale of 2^{each.exponent}")


def accuracy(error: Error, results: int, advice: str = "") -> dict[str, object]:
    """The facts for a report. This also warns of what they leave out."""
    if error.not_finite:
        cause = f"; {error.overflowed:,} of them overflowed{advice}" if error.overflowed else ""
        common.warn(f"{error.not_finite:,} of {results:,} results are not finite (Inf or NaN){cause}")
    return {"max_abs_error": error.largest, "relative_error": error.relative, "not_finite": error.not_finite}
