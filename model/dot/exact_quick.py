"""The exact rule through a BLAS in float64. A sum that may not have the exact one's bits goes to the general code."""

from collections.abc import Callable

import numpy as np

from bwgmma.model.formats import FP64, Format
from bwgmma.model.matrices import Matrices, pad
from bwgmma.model.profiles import Product
from bwgmma.model.rounding import binade_of, decode

# float64 holds every integer up to 2^53. The last bit is room for the error of the bounds themselves.
EXACT_UNITS = 2.0**FP64.frac_bits
WORTH_GATHERING = 1 / 16  # Of a group's sums. Beyond it, the general code is quicker on whole matrices.
General = Callable[[Matrices, np.ndarray, Product], np.ndarray]


def gemm(operands: Matrices, c: np.ndarray, product: Product, general: General) -> np.ndarray:
    if operands.scales or FP64 in (product.a, product.b, product.c) or not np.isfinite(c).all():
        return general(operands, c, product)
    a, b = _decoded(operands.a, product.a), _decoded(operands.b, product.b)
    if not (np.isfinite(a).all() and np.isfinite(b).all()):  # A BLAS may skip the zero that meets an Inf.
        return general(operands, c, product)
    if _is_always_exact(c, a.shape[-1], product):
        return _unchecked(a, b, c, product.rule.group)
    return _checked(operands, a, b, c, product, general)


def _decoded(codes: np.ndarray, fmt: Format) -> np.ndarray:
    """In the order in which they lie: a BLAS transposes for nothing."""
    return decode(codes.mT, fmt).mT if codes.strides[-1] > codes.strides[-2] else decode(codes, fmt)


def _unit(product: Product) -> float:
    """Every product is a multiple of it."""
    return 2.0 ** (product.a.tiny_exponent + product.b.tiny_exponent)


def _is_always_exact(c: np.ndarray, length: int, product: Product) -> bool:
    """Whether float64 holds every running total, whatever the operands, and no result can be -0."""
    room = EXACT_UNITS - length * product.a.largest * product.b.largest / _unit(product)
    if room <= 0 or _unit(product) < 2.0**product.c.tiny_exponent or _has_negative_zero(c):
        return False
    if not c.view(product.c.code_dtype).max():
        return True
    units = np.divide(c, _unit(product), dtype=np.float64)
    return np.array_equal(units, np.floor(units)) and bool(np.abs(units).max() < room)


def _has_negative_zero(values: np.ndarray) -> bool:
    return values.view(f"i{values.itemsize}").min() == -(1 << 8 * values.itemsize - 1)


def _unchecked(a: np.ndarray, b: np.ndarray, c: np.ndarray, group: int) -> np.ndarray:
    total, products = c.copy(), np.empty(c.shape)
    for k in range(0, a.shape[-1], group):
        np.matmul(a[..., k : k + group], b[:, k : k + group], out=products)
        np.add(products, total, out=total, casting="same_kind")
    return total


def _checked(
    operands: Matrices, a: np.ndarray, b: np.ndarray, c: np.ndarray, product: Product, general: General
) -> np.ndarray:
    group, bounds = product.rule.group, Bounds.of(a, b, product)
    total, (before, products, sums, scratch) = c.copy(), (np.empty(c.shape) for _ in range(4))
    for n, k in enumerate(range(0, a.shape[-1], group)):
        np.copyto(before, total)
        np.matmul(a[..., k : k + group], b[:, k : k + group], out=products)
        np.add(before, products, out=sums)
        # Taking the larger term from a rounded sum is exact, so one of the two shows what was lost.
        inexact = np.subtract(sums, before, out=scratch) != products
        inexact |= np.subtract(sums, products, out=scratch) != before
        if bounds:
            bounds.mark_too_wide(n, inexact)
        doubtful = np.flatnonzero(inexact)
        if doubtful.size:
            error = bounds.error(n, np.unravel_index(doubtful, c.shape)) if bounds else 0.0
            doubtful = doubtful[_may_round_otherwise(sums.take(doubtful), error, product.c)]
        if _has_negative_zero(total):  # Whether it stays depends on signs that a BLAS does not keep.
            doubtful = np.union1d(doubtful, np.flatnonzero((sums == 0) & np.signbit(before)))
        np.copyto(total, sums, casting="same_kind")
        if doubtful.size:
            codes = Matrices(operands.a[..., k : k + group], operands.b[:, k : k + group])
            total.put(doubtful, _redone(codes, before, doubtful, product, general))
    return total


def _may_round_otherwise(sums: np.ndarray, error: np.ndarray | float, fmt: Format) -> np.ndarray:
    """Than the true sums, which lie within `error` and float64's last place of these."""
    margin = error + np.abs(sums) * 2.0 ** (1 - FP64.frac_bits)
    low, high = ((sums + each).astype(fmt.dtype).view(fmt.code_dtype) for each in (-margin, margin))
    return (low != high) & np.isfinite(sums)  # An overflow stays, as the products are finite.


def _redone(codes: Matrices, c: np.ndarray, places: np.ndarray, product: Product, general: General) -> np.ndarray:
    """The results at these flat places."""
    if places.size > WORTH_GATHERING * c.size:
        return general(codes, c.astype(product.c.dtype), product).take(places)
    batch, row, column = np.unravel_index(places, c.shape)
    dots = Matrices(codes.a[batch, row, None], codes.b[batch, :, column, None])
    return general(dots, c.take(places).astype(product.c.dtype)[:, None, None], product).ravel()


class Bounds:
    """For the sums of each group's products. By Cauchy and Schwarz, no partial sum exceeds the product of two norms.

    A row's or column's width is its norm in units of its smallest last place. The arrays are [batch, groups, count].
    """

    def __init__(self, a: np.ndarray, b: np.ndarray, product: Product) -> None:
        self._group = product.rule.group
        self._a_norms, self._a_widths = self._measured(a.mT, product.a)
        self._b_norms, self._b_widths = self._measured(b, product.b)
        self._are_narrow = (self._a_widths.max(axis=2) * self._b_widths.max(axis=2) < EXACT_UNITS).all(axis=0)

    @classmethod
    def of(cls, a: np.ndarray, b: np.ndarray, product: Product) -> "Bounds | None":
        """None if the formats alone make those sums exact."""
        group, largest = product.rule.group, product.a.largest * product.b.largest
        return None if group == 1 or group * largest / _unit(product) < EXACT_UNITS else cls(a, b, product)

    def _measured(self, values: np.ndarray, fmt: Format) -> tuple[np.ndarray, np.ndarray]:
        squares = np.square(pad(values, self._group, 1)).reshape(len(values), -1, self._group, values.shape[2])
        norms = np.sqrt(squares.sum(axis=2))
        bits = squares.view(np.uint64)
        bits -= 1  # A zero wraps around, and so is never the smallest.
        smallest = np.sqrt((bits.min(axis=2) + 1).view(np.float64))
        return norms, norms / np.maximum(binade_of(smallest) * 2.0**-fmt.frac_bits, 2.0**fmt.tiny_exponent)

    def mark_too_wide(self, group: int, marks: np.ndarray) -> None:
        if not self._are_narrow[group]:
            marks |= self._a_widths[:, group, :, None] >= EXACT_UNITS / self._b_widths[:, group, None, :]

    def error(self, group: int, index: tuple[np.ndarray, ...]) -> np.ndarray:
        """Twice the most that a BLAS can lose, in whatever order it adds."""
        batch, row, column = index
        return self._a_norms[batch, group, row] * self._b_norms[batch, group, column] * (self._group / EXACT_UNITS)
