"""Operands of products as the command line reads them, and the error of a result."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from bwgmma.accuracy.float64 import Error
from bwgmma.api.operands import operand
from bwgmma.api.scaled_operands import Operand
from bwgmma.backends.model import Model
from bwgmma.checkpoints import ScaledTensor
from bwgmma.cli import common
from bwgmma.cli.inputs import Inputs, as_floats, count_of
from bwgmma.cli.tensors import Tensor
from bwgmma.model.formats import FORMATS, FP32, FP64, Format, format_of


class Given(NamedTuple):
    """An operand that is `values * scale`, and the format that the user wants for it."""

    values: np.ndarray
    wanted: str | None
    scale: float = 1.0


def in_one_scale(inputs: Inputs, options: common.Options, name: str) -> Given:
    """Codes are kept if they have one positive scale. Any other scales are applied on the host."""
    tensor = Tensor.of(inputs, options, name)
    if not isinstance(found := tensor.read(), ScaledTensor):
        return Given(found, tensor.fmt)
    whole = found.quantized
    if whole and whole.scales is None and whole.scale > 0 and found.input_scales is None:
        return Given(whole.codes, tensor.fmt, whole.scale)
    return Given(found.dequantize(), tensor.wide_format)


def operand_from(
    options: common.Options,
    name: str,
    stored: np.ndarray,
    wanted: str | None,
    quantised: Collection[Format] = (FP32, FP64),
) -> Operand:
    """Numbers in one of the formats `quantised` go to E4M3, unless the user names a format for them."""
    location, option = getattr(options, name), f"--{name}-format"
    target = None if wanted is None else FORMATS[wanted]
    is_integer = target.is_integer if target else stored.dtype == np.int8 and FORMATS["int8"] not in quantised
    values = stored if is_integer else as_floats(location, stored, wanted, option)
    if target is None and format_of(values.dtype) in quantised:
        return Operand.quantized(values)
    codes, fmt = operand(location, values, wanted, Model(), option)
    if not is_integer and (clipped := count_of(lambda x: np.isfinite(x) & (np.abs(x) > fmt.largest), values)):
        common.warn(f"{location}: {clipped:,} values are too large for {fmt.name}")
    return Operand(values, codes.view(fmt.dtype), fmt)


def check_kinds(options: common.Options, a: Operand, b: Operand) -> None:
    if a.fmt.is_integer == b.fmt.is_integer:
        return
    other = "b" if a.fmt.is_integer else "a"
    raise ValueError(
        f"{options.a} is {common.format_name(a.given)} and {options.b} is {common.format_name(b.given)}, but integers "
        "multiply only integers; --a-format bf16 --b-format bf16 makes both floats, "
        f"and --{other}-format int8 both integers"
    )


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
