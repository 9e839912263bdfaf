"""`gemm`'s power-of-two scale on the host, applied so that it never costs a result that the format could hold.

The usual way is a GPU's: `c / scale` enters the accumulator, and the sum is scaled at the end. An element for which
that leaves the accumulator's range is summed again, in FP32 from zero. Each element is judged by itself.
"""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bwgmma.api.operands import in_format
from bwgmma.api.ranges import exponent_range, product_range
from bwgmma.backends import Backend
from bwgmma.graph.jobs import Gemm
from bwgmma.model.formats import FP32, FP64, SCALE_BIAS, SCALE_DTYPE, SCALE_NAN, Format, format_of
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import Aligned, Product
from bwgmma.model.rounding import round_to_odd, widen
from bwgmma.progress import blocks

RESULTS_AT_ONCE = 1 << 24


def on_host(job: Gemm, exponent: int, fmt: Format, backend: Backend, *, rescue: bool) -> np.ndarray:
    d = np.empty(job.shape, fmt.dtype)
    for part in blocks(d.shape, RESULTS_AT_ONCE):
        scaled = _ScaledProduct(backend, job.operands.part(*part), job.product, exponent)
        d[part] = scaled.plus(None if job.c is None else job.c[part], fmt, rescue=rescue)
    return d


@dataclass(frozen=True)
class _ScaledProduct:
    backend: Backend
    operands: Matrices
    product: Product
    exponent: int

    def plus(self, c: np.ndarray | None, fmt: Format, *, rescue: bool) -> np.ndarray:
        """`2^exponent * (a @ b) + c` in `fmt`, for c [batch, M, N]."""
        addend = None if c is None else self._scaled_into(self.product.c, c, -self.exponent)
        total = self._sums(self.operands, addend)
        result = self._scaled_into(fmt, total, self.exponent)
        if not rescue:
            return result
        overflowed, underflowed = self._out_of_range(total, addend)
        if c is not None and addend is not None:
            with np.errstate(invalid="ignore", over="ignore"):
                overflowed |= np.isfinite(c) & (c != 0) & (np.isinf(addend) | (addend == 0))
                underflowed |= self._is_tiny(total) & (np.ldexp(addend, self.exponent) != c)
        if not (lost := overflowed | underflowed).any():
            return result

        wide = dataclasses.replace(self, product=dataclasses.replace(self.product, c=self._wide))
        is_done = c is None and wide.product == self.product
        sums = wide._from_zero(total if is_done else wide._sums(self.operands), lost)
        exact = sums if c is None else _sum_to_odd(sums, widen(c[lost]), fmt)
        better = overflowed[lost] | self._differs_by_underflow(exact, total[lost])
        rounded = in_format(exact, fmt, self.backend)
        rounded.view(fmt.code_dtype)[np.isnan(exact)] = fmt.nan_code or 0
        result[lost] = np.where(better, rounded, result[lost])
        return result

    @property
    def _wide(self) -> Format:
        return FP64 if self.product.c == FP64 else FP32

    def _scaled_into(self, fmt: Format, values: np.ndarray, exponent: int) -> np.ndarray:
        """The scaling happens in whichever of the two formats has the wider range."""
        source = format_of(values.dtype)
        if source and fmt.tiny_exponent < source.tiny_exponent:
            return _scaled(in_format(values, fmt, self.backend), exponent)
        return in_format(_scaled(values, exponent), fmt, self.backend)

    def _is_tiny(self, total: np.ndarray) -> np.ndarray:
        """Only a scale above 1 can make what underflow took visible."""
        with np.errstate(invalid="ignore"):
            return (np.abs(total) < 2.0**self.product.c.min_exponent) & (self.exponent > 0)

    def _out_of_range(self, total: np.ndarray, addend: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Where the sum may have overflowed, and underflowed. A NaN operand or a row of zeros costs no second sum."""
        fmt, overflowed, underflowed = self.product.c, ~np.isfinite(total), self._is_tiny(total)
        if overflowed.any():
            largest_sum = self._product_range[1] + self.operands.a.shape[-1].bit_length()
            largest_c = -math.inf if addend is None else exponent_range(addend.view(fmt.code_dtype), fmt)[1]
            overflowed &= max(largest_sum, largest_c) >= fmt.max_exponent
        if underflowed.any():
            underflowed &= self._product_range[0] < self._last_place
        return overflowed, underflowed

    @cached_property
    def _product_range(self) -> tuple[float, float]:
        return product_range(Gemm(self.operands, None, self.product))

    def _sums(self, operands: Matrices, c: np.ndarray | None = None) -> np.ndarray:
        return self.backend.compute(Gemm(operands, c, self.product))[0]

    @property
    def _last_place(self) -> int:
        """The exponent of the smallest sum that the rule keeps."""
        fmt, rule = self.product.c, self.product.rule
        return fmt.min_exponent - (rule.kept_bits if isinstance(rule, Aligned) and fmt == FP32 else fmt.frac_bits)

    def _differs_by_underflow(self, scaled: np.ndarray, total: np.ndarray) -> np.ndarray:
        """A sum that is tiny because its terms cancelled is the profile's own result, and stays."""
        roundings = -(-self.operands.a.shape[-1] // self.product.rule.group) + 1
        with np.errstate(all="ignore"):
            difference = np.abs(scaled - np.ldexp(widen(total), self.exponent))
            return (difference > 0) & (difference <= np.ldexp(float(roundings), self._last_place + self.exponent))

    def _from_zero(self, total: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """The wanted sums, scaled, as float64. If even this format was too narrow, the operands take up the scale."""
        sums = _scaled(widen(total[wanted]), self.exponent)
        overflowed, underflowed = (each[wanted] for each in self._out_of_range(total, None))
        # A margin beyond the scale itself, but no more than the largest or the smallest product of two numbers needs.
        fmt = self.product.c
        shift = max(self.exponent - fmt.frac_bits, -5 * fmt.bias // 4)
        if self.exponent > 0:
            overflowed, shift = np.zeros_like(overflowed), min(self.exponent + fmt.frac_bits, 11 * fmt.bias // 8)
        if (overflowed | underflowed).any() and (shifted := _shifted(self.operands, self.product, shift)):
            again = _scaled(widen(self._sums(shifted)[wanted]), self.exponent - shift)
            better = (overflowed & np.isfinite(again)) | (
                underflowed & self._differs_by_underflow(again, total[wanted])
            )
            sums = np.where(better, again, sums)
        return sums


def _scaled(values: np.ndarray, exponent: int) -> np.ndarray:
    """Times a power of two. NaNs keep their bits."""
    if not exponent:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        return np.ldexp(values, exponent, out=values.copy(), where=~np.isnan(values))


def _sum_to_odd(x: np.ndarray, y: np.ndarray, fmt: Format) -> np.ndarray:
    """`x + y` as float64, such that rounding it to `fmt` is the only rounding."""
    with np.errstate(all="ignore"):
        nearest = x + y
        from_y = nearest - x
        return nearest if fmt == FP64 else round_to_odd(nearest, (x - (nearest - from_y)) + (y - from_y))


def _shifted(operands: Matrices, product: Product, shift: int) -> Matrices | None:
    """Operands whose products are 2^shift times as large, if their formats have the range for that.

    A factor that is cut off at its format's end is too small to count in a sum that overflowed, or so large that it
    only meets zeros in one that underflowed.
    """
    if operands.scales and operands.scales[0].dtype == SCALE_DTYPE:
        left, right = (each.view(np.uint8) for each in operands.scales)
        moved = [
            np.where(codes == SCALE_NAN, codes, np.clip(codes.astype(np.int16) + share, 0, 2 * SCALE_BIAS))
            for codes, share in ((left, shift // 2), (right, shift - shift // 2))
        ]
        left, right = (each.astype(np.uint8).view(SCALE_DTYPE) for each in moved)
        return dataclasses.replace(operands, scales=(left, right))
    formats = {"a": product.a, "b": product.b}
    widest = max(product.a.exp_bits, product.b.exp_bits)
    names = [name for name, fmt in formats.items() if fmt.exp_bits == widest >= FP32.exp_bits]
    for n, name in enumerate(names):
        fmt = formats[name]
        values = getattr(operands, name).view(fmt.dtype)
        with np.errstate(invalid="ignore"):
            moved = _scaled(values, (shift + n) // len(names))
            limited = np.where(np.isinf(values), values, np.clip(moved, -fmt.largest, fmt.largest).astype(fmt.dtype))
        operands = dataclasses.replace(operands, **{name: limited.view(fmt.code_dtype)})
    return operands if names else None
