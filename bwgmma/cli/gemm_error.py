"""The error of `bwgmma gemm` against float64."""

import math
from fractions import Fraction

import numpy as np

from bwgmma.accuracy import float64
from bwgmma.accuracy.float64 import Error, Factor
from bwgmma.api.epilogue import fp32_scales
from bwgmma.api.quantized import spread
from bwgmma.cli import common
from bwgmma.cli.factors import Scaled, mx_scales
from bwgmma.model.rounding import widen

# Each activation is its argument times a gate.
GATES = {
    "relu": lambda x: x > 0,
    "silu": lambda x: 1 / (1 + np.exp(-x)),
    "gelu": lambda x: np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: 1 / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
}


def errors_of(options: common.Options, d: np.ndarray, a: Scaled, b: Scaled, *addends: np.ndarray | None) -> list[Error]:
    """On the files' numbers, and on the rounded operands that the hardware saw."""
    results = float64.as_batch(d, a.operand.codes, b.operand.codes)
    has_mx = a.scales is not None and a.scales.itemsize == 1
    mx, block = mx_scales(
        options, a.operand.codes, b.operand.codes, *((a.scales, b.scales) if has_mx else (None, None))
    )
    c, bias = (np.int8(0) if each is None else each for each in addends)
    terms = [np.broadcast_to(c, d.shape).reshape(results.shape), np.broadcast_to(bias, results.shape)]

    def factor(name: str, side: Scaled, narrow: np.ndarray | None, is_rounded: bool) -> tuple[Factor, Fraction]:
        values, fmt = (side.operand.codes, side.operand.fmt) if is_rounded else (side.operand.given, None)
        if side.is_ours and not is_rounded:
            return Factor(values, None, None if narrow is None else np.broadcast_to(1.0, narrow.shape)), Fraction(1)
        scale = side.factor if is_rounded else Fraction(side.scale)
        if has_mx or (wide := fp32_scales(f"{name}_scales", side.scales, values.shape)) is None:
            return Factor(values, fmt, narrow), scale
        numbers = Factor(values, fmt).widened(values)
        with np.errstate(all="ignore"):
            numbers *= spread(wide.reshape(-1) if values.ndim == 1 else wide, values.shape)
        return Factor(numbers), scale

    def error(is_rounded: bool) -> Error:
        (left, left_scale), (right, right_scale) = (
            factor(*each, is_rounded) for each in zip("ab", (a, b), mx or (None, None), strict=True)
        )
        scale = left_scale * right_scale * Fraction(options.scale)
        exponent = scale.numerator.bit_length() - scale.denominator.bit_length()  # A float may not hold it.
        found = Error()
        for part, sums in float64.products(left, right, block):
            with np.errstate(all="ignore"):
                exact = np.ldexp(sums * float(scale / Fraction(2) ** exponent), exponent)
                exact += sum(widen(each[part]) for each in terms)
                found.add(results[part], exact * GATES[options.activation](exact) if options.activation else exact)
        return found

    return [error(is_rounded) for is_rounded in (False, True)]
