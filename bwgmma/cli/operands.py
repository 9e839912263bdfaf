"""An operand of a product, which the command line rounds for the user, and the error of a result."""

import math
from collections.abc import Collection
from fractions import Fraction
from typing import Any, Self

import numpy as np

from bwgmma.accuracy import float64
from bwgmma.accuracy.error import Error
from bwgmma.api.convert import convert
from bwgmma.api.operands import operand
from bwgmma.api.quantize import quantize
from bwgmma.api.quantized import RECIPES, Quantized
from bwgmma.backends.model import Model
from bwgmma.cli import common
from bwgmma.cli.inputs import as_floats, count_of
from bwgmma.cli.tensors import Tensor
from bwgmma.model.formats import E4M3, FORMATS, FP32, FP64, INT8, Format, format_of


class Operand(Tensor):
    """Once it is rounded, `rounded` is what the hardware gets, with codes in the format `fmt`."""

    rounded: Quantized
    fmt: Format
    exponent: int | None = None  # Of the scale that we gave it, if that is one power of two.

    def apply_scales(self) -> None:
        """On the host."""
        if self.has_scales:
            self.given, self.named_format = Quantized(self.given.dequantize()), self.wide_format

    def in_one_scale(self) -> Self:
        """Codes are kept if they have one positive scale."""
        if not (self.given.recipe == "tensor" and self.given.scale > 0 and self.given.input_scales is None):
            self.apply_scales()
        return self

    def round(self, quantised: Collection[Format] = (FP32, FP64)) -> None:
        """Numbers in one of the formats `quantised` go to E4M3, unless the user names a format for them."""
        values, wanted = self.given.codes, self.named_format
        is_integer = FORMATS[wanted].is_integer if wanted else values.dtype == np.int8 and INT8 not in quantised
        if not is_integer:
            values = as_floats(self.location, values, wanted, self.format_option)
            self.given = self.given.replace(codes=values)
        if not wanted and format_of(values.dtype) in quantised:
            codes, scale = quantize(values)
            return self._set_e4m3(codes, math.frexp(scale)[1] - 1)
        codes, fmt = operand(self.location, values, wanted, Model(), self.format_option)
        if not is_integer and (clipped := count_of(lambda x: np.isfinite(x) & (np.abs(x) > fmt.largest), values)):
            common.warn(f"{self.location}: {clipped:,} values are too large for {fmt.name}")
        self.rounded, self.fmt = self.given.replace(codes=codes.view(fmt.dtype)), fmt

    def round_in(self, recipe: str, axis: int) -> None:
        self.given = Quantized(self.floats())
        self.rounded, self.fmt = quantize(self.given.codes, recipe=recipe, axis=axis), RECIPES[recipe][0]
        common.note(f"{self.location}: quantised to {self.fmt.name} in the recipe {recipe}")

    def shrink(self, binades: int) -> None:
        """Makes the codes smaller, if we chose their scale."""
        if binades and self.exponent is not None:
            scale: Any = Fraction(2) ** (self.exponent + binades)
            self._set_e4m3(convert(self.given.codes, scale=scale), self.exponent + binades)

    def as_read(self) -> Quantized:
        return self.rounded.replace(codes=float64.as_read(self.rounded.codes, self.fmt))

    def _set_e4m3(self, codes: np.ndarray, exponent: int) -> None:
        self.rounded = self.given.replace(codes=codes, scale=Fraction(self.given.scale) * Fraction(2) ** exponent)
        self.fmt, self.exponent = E4M3, exponent


def check_kinds(a: Operand, b: Operand) -> None:
    if a.fmt.is_integer != b.fmt.is_integer:
        left, right = (f"{each.location} is {common.format_name(each.given.codes)}" for each in (a, b))
        raise ValueError(
            f"{left} and {right}, but integers multiply only integers; --a-format bf16 --b-format bf16 makes both "
            f"floats, and {(b if a.fmt.is_integer else a).format_option} int8 both integers"
        )


def note_scales(*operands: Operand) -> None:
    for each in operands:
        if each.exponent is not None:
            common.note(f"{each.location}: quantised to e4m3 with a scale of 2^{each.exponent}")


def accuracy(error: Error, results: int, advice: str = "") -> dict[str, object]:
    """The facts for a report. This also warns of what they leave out."""
    if error.not_finite:
        cause = f"; {error.overflowed:,} of them overflowed{advice}" if error.overflowed else ""
        common.warn(f"{error.not_finite:,} of {results:,} results are not finite (Inf or NaN){cause}")
    return {"max_abs_error": error.largest, "relative_error": error.relative, "not_finite": error.not_finite}
