"""Matrix products under every rule, vectorised. `scalar` has the same rules one number at a time."""

from dataclasses import replace

import numpy as np

from bwgmma.model import profiles
from bwgmma.model.dot import aligned, cdna3, exact, exact_quick
from bwgmma.model.dot.factors import factors_of
from bwgmma.model.formats import E4M3
from bwgmma.model.matrices import ALL, Matrices
from bwgmma.model.profiles import Product
from bwgmma.model.rounding import decode, widen

DEFAULT = Product()


def gemm(operands: Matrices, c: np.ndarray, product: Product = DEFAULT) -> np.ndarray:
    """`c + a @ b` for c [batch, M, N] in the accumulator's dtype."""
    if operands.positions is not None:
        return gemm(operands.gathered(), c.reshape(-1, 1, c.shape[-1]), product).reshape(c.shape)
    if isinstance(product.rule, profiles.Integer):
        return _integer(operands, c, product)
    with np.errstate(all="ignore"):
        if isinstance(product.rule, profiles.Exact) and c.size and operands.a.size:
            return exact_quick.gemm(operands, c, product, general)
        return general(operands, c, product)


def gemm_hiding(operands: Matrices, c: np.ndarray, product: Product) -> np.ndarray:
    """`gemm`, except that a -0 of E4M3 in A takes a NaN or an Inf in B for a finite number of the same sign."""
    is_special = ~np.isfinite(decode(operands.b, product.b))
    if product.a != E4M3 or not is_special.any():
        return gemm(operands, c, product)
    if operands.positions is not None:
        return gemm_hiding(operands.gathered(), c.reshape(-1, 1, c.shape[-1]), product).reshape(c.shape)
    finite = operands.b & product.b.sign_mask | 1
    hidden = (operands.a == E4M3.sign_mask) & np.asarray(is_special.any(axis=-1))[:, None]
    # Rows that hide the same share a product.
    changes = np.flatnonzero((hidden[:, 1:] != hidden[:, :-1]).any(axis=(0, 2))) + 1
    d = np.empty_like(c)
    for rows in map(slice, (0, *changes), (*changes, None)):
        b = np.where(is_special & hidden[:, rows][:, 0, :, None], finite, operands.b)
        d[:, rows] = gemm(replace(operands.part(ALL, rows), b=b), c[:, rows], product)
    return d


def general(operands: Matrices, c: np.ndarray, product: Product) -> np.ndarray:
    """`gemm` for any dense floats."""
    accumulate = {
        profiles.Exact: exact.accumulate,
        profiles.Aligned: aligned.accumulate,
        profiles.Interleaved: aligned.accumulate_interleaved,
        profiles.Runs: aligned.accumulate_runs,
        profiles.Cdna3: cdna3.accumulate,
    }[type(product.rule)]
    with np.errstate(all="ignore"):
        total = accumulate(*factors_of(operands, product), widen(c), product)
        d = total.astype(c.dtype)
    d.view(product.c.code_dtype)[np.isnan(total)] = product.c.nan_code
    return d


def dot(a: np.ndarray, b: np.ndarray, c: np.ndarray, product: Product = DEFAULT) -> np.ndarray:
    """`c[n] + a[n] . b[n]` for codes a, b [n, K]."""
    return gemm(Matrices(a[:, None], b[..., None]), c[:, None, None], product)[:, 0, 0]


def _integer(operands: Matrices, c: np.ndarray, product: Product) -> np.ndarray:
    a, b = decode(operands.a, product.a), decode(operands.b, product.b)
    if not product.saturate:
        return (c + (a @ b).astype(np.int64)).astype(c.dtype)
    limits, total, group = np.iinfo(c.dtype), widen(c), product.rule.group
    for k in range(0, a.shape[-1], group):
        total = np.clip(total + a[..., k : k + group] @ b[:, k : k + group], limits.min, limits.max)
    return total.astype(c.dtype)
