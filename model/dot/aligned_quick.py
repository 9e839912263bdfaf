"""The aligned rule for everyday numbers, in as few passes over memory as numpy allows."""

import numpy as np

from bwgmma.model.dot.factors import Factors, power_of_two
from bwgmma.model.formats import FP32, FP64, Format
from bwgmma.model.modes import Rounding
from bwgmma.model.profiles import Aligned

MODERATE = 35  # Within this many binades of 1, no product, sum or scale leaves float32's normal range.
SPREAD_BITS = 3  # A group has fewer than 2^8 products, so a sum of 2^(8 e) reveals the largest e.
CACHED_TERMS = 1 << 17
EXPONENT = (2**FP64.exp_bits - 1) << FP64.frac_bits


def applies(a: Factors, b: Factors, c: np.ndarray, rule: Aligned, fmt: Format) -> bool:
    return (
        fmt == FP32
        and rule.rounding is Rounding.TOWARD_ZERO
        and rule.align_bits <= 25
        and a.frac_bits + b.frac_bits < FP32.frac_bits
        and all(abs(limit) <= MODERATE for side in (a, b) for limit in side.exponent_range)
        and bool(((c == 0) | (np.abs(np.log2(np.abs(c))) <= 2 * MODERATE)).all())
    )


def _field(exponent: int) -> int:
    return exponent + FP64.bias << FP64.frac_bits


class Step:
    """One group. Exponents stay in float64's exponent field, where integer operations reach them."""

    def __init__(self, rule: Aligned, shape: tuple[int, ...]) -> None:
        self._rule = rule
        batch, _, n = shape
        self._sums_exactly = (4 * rule.group) << rule.align_bits <= 2 << FP32.frac_bits  # In float32.
        self._at_once = min(rule.group, 16)  # int32 holds that many terms.
        self._height = max(CACHED_TERMS // (self._at_once * batch * n), 1)
        self._terms = np.empty((2, batch * self._at_once * self._height * n), np.float32)
        self._lowest = np.full(shape, _field(-101), np.uint64)  # Below every term that is not zero.

    def __call__(self, a: Factors, b: Factors, c: np.ndarray) -> np.ndarray:
        left, right = (
            power_of_two(np.maximum(side.exponents, -MODERATE) << SPREAD_BITS) * (side.values != 0) for side in (a, b)
        )
        top = (left.mT @ right).view(np.uint64)
        top >>= SPREAD_BITS
        top += _field(0) - (_field(0) >> SPREAD_BITS)
        np.maximum(top, np.abs(c).view(np.uint64), out=top)
        np.maximum(top, self._lowest, out=top)
        top &= EXPONENT
        scale = np.subtract(_field(0) + _field(self._rule.align_bits), top, out=top).view(np.float64)

        total = c * scale
        np.trunc(total, out=total)
        self._add_products(total, a, b, scale.astype(np.float32)[:, None])
        total /= scale
        total.view(np.int64)[...] &= -1 << FP64.frac_bits - self._rule.kept_bits
        total += 0.0  # Makes every zero +0.
        return total

    def _add_products(self, total: np.ndarray, a: Factors, b: Factors, scale: np.ndarray) -> None:
        # Outer products are fastest as matrix products, which a BLAS only takes with an inner size of 2.
        left: np.ndarray = np.zeros((*a.values.shape, 2), np.float32)
        right: np.ndarray = np.zeros((*b.values.shape[:2], 2, b.values.shape[2]), np.float32)
        left[..., 0], right[:, :, 0] = a.values, b.values
        ones = np.ones(self._at_once, np.float32)
        for k in range(0, left.shape[1], self._at_once):
            columns = right[:, k : k + self._at_once]
            for top in range(0, total.shape[1], self._height):
                rows = slice(top, top + self._height)
                factors, part = left[:, k : k + self._at_once, rows], total[:, rows]
                terms, spare = self._terms[:, : factors.shape[1] * part.size].reshape(2, *factors.shape[:3], -1)
                np.matmul(factors, columns, out=terms)
                terms *= scale[:, :, rows]
                if self._sums_exactly:
                    flat = np.trunc(terms, out=terms).reshape(*terms.shape[:2], -1)
                    part += (ones[: np.size(flat, 1)] @ flat).reshape(part.shape)
                else:
                    np.copyto(spare.view(np.int32), terms, casting="unsafe")
                    part += spare.view(np.int32).sum(axis=1, dtype=np.int32)
