"""`dot`."""

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.api.operands import block_scales, in_format, operand, product_of
from bwgmma.backends import Backend, backend_of
from bwgmma.graph.jobs import Dots
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import Profile


def dot(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    *,
    profile: str | Profile = "exact",
    a_format: str | None = None,
    b_format: str | None = None,
    a_scales: ArrayLike | None = None,
    b_scales: ArrayLike | None = None,
    saturate: bool = False,
    backend: str | Backend = "model",
) -> np.ndarray:
    """n dot products, `c[i] + a[i] . b[i]`, for a, b [n, K] and c [n]. The result has c's dtype.

    Scales are [n, blocks]. The other arguments are `gemm`'s.
    """
    backend = backend_of(backend)
    (left, a_fmt), (right, b_fmt) = operand("a", a, a_format, backend), operand("b", b, b_format, backend)
    given, c_fmt = arguments.numbers("c", c)
    if left.ndim != 2 or left.shape != right.shape or given.shape != left.shape[:1]:
        shapes = f"{left.shape}, {right.shape} and {given.shape}"
        raise ValueError(f"a, b and c must have the shapes (n, K), (n, K) and (n,), not {shapes}")
    scales, block = block_scales(a_scales, b_scales, left.shape, left.shape, -1)
    product = product_of(profile, a_fmt, b_fmt, c_fmt, saturate, scales, block)
    if not left.size:
        return given.copy()
    operands = Matrices(
        left[:, None], right[..., None], scales and (scales[0][:, None], scales[1][..., None]), None, block
    )
    [d] = backend.compute(Dots(operands, in_format(given, product.c, backend)[:, None, None], product))
    return in_format(d[:, 0, 0], c_fmt, backend)
