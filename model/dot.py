"""Dot products and GEMM, profile `exact`: each 32 products and C are summed exactly and rounded once.

Operands are E4M3 codes (uint8) and C is float32. A sum of 32 products needs 42 bits, so float64 holds it
exactly in whatever order a BLAS adds it.
"""

from collections.abc import Iterable

import numpy as np

from bwgmma.model.config import TILE_K
from bwgmma.model.formats import E4M3, FP32
from bwgmma.model.rounding import decode, round_to_odd, widen

NAN = np.array(FP32.nan_code, np.uint32).view(np.float32)


def dot(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`c[n] + a[n] . b[n]` for a, b [n, K]."""
    length = a.shape[-1]
    sums = ((_values(a[:, ks]) * _values(b[:, ks])).sum(axis=-1) for ks in _groups(length))
    all_negative = ((a ^ b) >= E4M3.sign_mask).all(axis=-1)
    return _finish(_accumulate(c, sums, length), c, all_negative, _has_nan(a, -1) | _has_nan(b, -1), length)


def gemm(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`c + a @ b` for a [..., M, K], b [..., K, N] and c [..., M, N]."""
    length = a.shape[-1]
    sums = (_values(a[..., ks]) @ _values(b[..., ks, :]) for ks in _groups(length))
    all_negative = np.False_
    if _is_negative_zero(c).any():
        all_negative = _signs(a) @ _signs(b) == -length
    nan = _has_nan(a, -1)[..., :, None] | _has_nan(b, -2)[..., None, :]
    return _finish(_accumulate(c, sums, length), c, all_negative, nan, length)


def _groups(length: int) -> list[slice]:
    return [slice(k, k + TILE_K) for k in range(0, length, TILE_K)]


def _values(codes: np.ndarray) -> np.ndarray:
    return decode(codes, E4M3)


def _signs(codes: np.ndarray) -> np.ndarray:
    return np.where(codes & E4M3.sign_mask, -1.0, 1.0)


def _has_nan(codes: np.ndarray, axis: int) -> np.ndarray:
    return ((codes & E4M3.magnitude_mask) > E4M3.largest_code).any(axis=axis)


def _is_negative_zero(c: np.ndarray) -> np.ndarray:
    return c.view(np.uint32) == FP32.sign_mask


def _accumulate(c: np.ndarray, sums: Iterable[np.ndarray], length: int) -> np.ndarray:
    total = c.copy()
    with np.errstate(invalid="ignore"):
        exact = _fits_float64(c, length)
        for products in sums:
            if exact:
                np.add(products, total, out=total, casting="same_kind")
                continue
            addend = widen(total)
            nearest = addend + products
            # Knuth's two-sum gives what float64 dropped, so that it cannot round a second time.
            from_products = nearest - addend
            error = (addend - (nearest - from_products)) + (products - from_products)
            total = round_to_odd(nearest, error).astype(np.float32)
    return total


def _fits_float64(c: np.ndarray, length: int) -> bool:
    """Whether every running total is a whole number of the smallest product, and under 2^52 of them."""
    unit = 2.0 ** (2 * E4M3.tiny_exponent)
    units = widen(c) / unit
    return bool(
        ((units == np.floor(units)) & (np.abs(units) + length * E4M3.largest**2 / unit < 2**52)).all()
    )


def _finish(
    total: np.ndarray, c: np.ndarray, all_negative: np.ndarray | np.bool, nan: np.ndarray, length: int
) -> np.ndarray:
    """Gives NaN its one code, and zero its sign: minus only if every term, padding included, is -0."""
    if length == 0:
        return total
    zero = total == 0
    total[zero] = 0.0
    if length % TILE_K == 0:
        total[zero & all_negative & _is_negative_zero(c)] = -0.0
    total[nan | np.isnan(total)] = NAN
    return total
