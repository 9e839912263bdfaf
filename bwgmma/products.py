"""Dot products and matrix products."""

from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.backend import Backend
from bwgmma.model.formats import BF16, FP16, FP32, FP64, INT32, SCALE_BLOCK, SCALE_DTYPE, Format
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import FP4, Product, Profile, profile_of
from bwgmma.operands import batched, block_scales, in_format, operand, product_shape, sparse_positions
from bwgmma.progress import blocks
from bwgmma.scaling import ScaledProduct
from bwgmma.simulator import backend_of

RESULT_FORMATS = (FP32, FP16, BF16)
RESULTS_AT_ONCE = 1 << 24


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
    engine = backend_of(backend)
    (left, a_fmt), (right, b_fmt) = operand("a", a, a_format, engine), operand("b", b, b_format, engine)
    given, c_fmt = arguments.numbers("c", c)
    if left.ndim != 2 or left.shape != right.shape or given.shape != left.shape[:1]:
        shapes = f"{left.shape}, {right.shape} and {given.shape}"
        raise ValueError(f"a, b and c must have the shapes (n, K), (n, K) and (n,), not {shapes}")
    scales, block = block_scales(a_scales, b_scales, left.shape, left.shape, -1)
    product = _product(profile, a_fmt, b_fmt, c_fmt, saturate, scales, block)
    if not left.size:
        return given.copy()
    operands = Matrices(
        left[:, None], right[..., None], scales and (scales[0][:, None], scales[1][..., None]), None, block
    )
    d = engine.dot(operands, in_format(given, product.c, engine)[:, None, None], product)
    return in_format(d[:, 0, 0], c_fmt, engine)


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    scale: float | Fraction = 1.0,
    profile: str | Profile = "exact",
    a_format: str | None = None,
    b_format: str | None = None,
    a_scales: ArrayLike | None = None,
    b_scales: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    saturate: bool = False,
    accumulate: str | None = None,
    to: str | None = None,
    rescue: bool | None = None,
    backend: str | Backend = "model",
) -> np.ndarray:
    """`scale * (a @ b) + c`, with the shapes of `numpy.matmul`; `c` broadcasts.

    - `scale` is a power of two, and `c / scale` is what enters the accumulator. An element for which that, or the
      unscaled sum, leaves the accumulator's range is rescued: it is summed in FP32 from zero, scaled, added to `c`
      and rounded once. `rescue` is on unless `scale` is 1 or `accumulate` is fp16, where a GPU overflows too.
    - `a_format` and `b_format` round a wider operand to that format, unscaled, or read float32 as `tf32`.
    - `a_scales` [..., M, blocks] and `b_scales` [..., blocks, N] are block scales, as from `quantize_mx`.
    - With `positions`, `a` is 2:4 sparse, as from `compress`.
    - Integers wrap, unless `saturate`.
    - The sum is kept in c's format (float32 for BF16 or without c; int32 for integers), or in `accumulate`.
      The result has c's dtype, or is converted `to` fp32, fp16 or bf16.
    """
    engine = backend_of(backend)
    exponent = arguments.power_of_two("scale", scale)
    rescue = exponent != 0 and accumulate != FP16.name if rescue is None else arguments.truth("rescue", rescue)
    a, b = arguments.array("a", a), arguments.array("b", b)
    places = None if positions is None else sparse_positions(positions, a.shape)
    shape = product_shape(a.shape, b.shape, sparse=places is not None)
    (left, a_fmt), (right, b_fmt) = operand("a", a, a_format, engine), operand("b", b, b_format, engine)
    given, c_fmt = arguments.numbers(
        "c", np.zeros((), np.int32 if a_fmt.is_integer else np.float32) if c is None else c
    )
    kept = c_fmt if accumulate is None else arguments.named_format("accumulate", accumulate, (FP32, FP16))
    result_fmt = (kept if c is None else c_fmt) if to is None else arguments.named_format("to", to, RESULT_FORMATS)
    if (INT32 in (c_fmt, kept) and (exponent or to or accumulate)) or (c_fmt == FP64 and (to or accumulate)):
        raise ValueError(f"a sum in {c_fmt.name} takes no {'scale, ' * c_fmt.is_integer}`accumulate` or `to`")
    left, right = np.atleast_2d(left), right[:, None] if right.ndim == 1 else right
    stored_b = (*right.shape[:-2], left.shape[-1], right.shape[-1])
    scales, block = block_scales(a_scales, b_scales, left.shape, stored_b, -2)
    product = _product(profile, a_fmt, b_fmt, kept, saturate, scales, block)
    arguments.broadcast("c", given, shape)
    if not np.prod(shape) or not left.shape[-1]:
        return np.broadcast_to(in_format(given, result_fmt, engine), shape).copy()

    operands = batched(left, right, scales, places, block)
    d = np.empty((*operands.a.shape[:2], operands.b.shape[2]), result_fmt.dtype)
    addend = None if c is None else np.broadcast_to(given, shape).reshape(d.shape)
    for part in blocks(d.shape, RESULTS_AT_ONCE):
        scaled = ScaledProduct(engine, operands.part(*part), product, exponent)
        d[part] = scaled.plus(None if addend is None else addend[part], result_fmt, rescue=rescue and kept != INT32)
    return d.reshape(shape)


def _product(
    profile: str | Profile,
    a: Format,
    b: Format,
    c: Format,
    saturate: bool,
    scales: tuple[np.ndarray, ...] | None,
    block: int,
) -> Product:
    chosen = profile_of(profile)
    is_nvfp4 = scales is not None and (block != SCALE_BLOCK or scales[0].dtype != SCALE_DTYPE)
    if is_nvfp4 and chosen.name == "b200":
        chosen = profile_of(FP4.name)
    product = Product.of(chosen, a, b, FP32 if c == BF16 else c, arguments.truth("saturate", saturate))
    if scales and (not product.rule.takes_scales or FP64 in (a, b)):
        raise ValueError(f"{a.name} operands under {chosen.name} take no block scales")
    if is_nvfp4 and not (product.rule == FP4 or (product.rule.name == "exact" and a.bits + b.bits <= 16)):
        raise ValueError("scales in E4M3, or for blocks of 16, need narrow operands and the profile fp4, b200 or exact")
    return product
