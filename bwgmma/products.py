"""Dot products and matrix products."""

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.backend import Backend
from bwgmma.conversion import convert
from bwgmma.model.formats import (
    BF16,
    E4M3,
    FP16,
    FP32,
    FP64,
    INT32,
    OPERAND_FORMATS,
    SCALE_BLOCK,
    SCALE_DTYPE,
    TF32,
    Format,
)
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import FP4, Product, Profile, Runs, profile_of
from bwgmma.model.rounding import widen
from bwgmma.simulator import backend_of

RESULT_FORMATS = (FP32, FP16, BF16)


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
    scales, block = _scales(a_scales, b_scales, left.shape, left.shape, -1)
    product = _product(profile, a_fmt, b_fmt, c_fmt, saturate, scales, block)
    if not left.size:
        return given.copy()
    operands = Matrices(
        left[:, None], right[..., None], scales and (scales[0][:, None], scales[1][..., None]), None, block
    )
    d = engine.dot(operands, _in_format(given, product.c, engine)[:, None, None], product)
    return _in_format(d[:, 0, 0], c_fmt, engine)


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    scale: float = 1.0,
    profile: str | Profile = "exact",
    a_format: str | None = None,
    b_format: str | None = None,
    a_scales: ArrayLike | None = None,
    b_scales: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    saturate: bool = False,
    accumulate: str | None = None,
    to: str | None = None,
    backend: str | Backend = "model",
) -> np.ndarray:
    """`scale * (a @ b) + c`, with the shapes of `numpy.matmul`; `c` broadcasts.

    - `scale` is a power of two, and `c / scale` is what enters the accumulator.
    - `a_format` and `b_format` round a wider operand to that format, unscaled, or read float32 as `tf32`.
    - `a_scales` [..., M, blocks] and `b_scales` [..., blocks, N] are block scales, as from `quantize_mx`.
    - With `positions`, `a` is 2:4 sparse, as from `compress`.
    - Integers wrap, unless `saturate`.
    - The sum is kept in c's format (float32 for BF16 or without c; int32 for integers), or in `accumulate`.
      The result has c's dtype, or is converted `to` fp32, fp16 or bf16.
    """
    engine = backend_of(backend)
    exponent = arguments.power_of_two("scale", scale)
    (left, a_fmt), (right, b_fmt) = operand("a", a, a_format, engine), operand("b", b, b_format, engine)
    places = None if positions is None else _positions(positions, left.shape)
    shape = product_shape(left.shape, right.shape, sparse=places is not None)
    given, c_fmt = arguments.numbers(
        "c", np.zeros((), np.int32 if a_fmt.is_integer else np.float32) if c is None else c
    )
    kept = c_fmt if accumulate is None else arguments.named_format("accumulate", accumulate, (FP32, FP16))
    result_fmt = (kept if c is None else c_fmt) if to is None else arguments.named_format("to", to, RESULT_FORMATS)
    if (INT32 in (c_fmt, kept) and (exponent or to or accumulate)) or (c_fmt == FP64 and (to or accumulate)):
        raise ValueError(f"a sum in {c_fmt.name} takes no {'scale, ' * c_fmt.is_integer}`accumulate` or `to`")
    left, right = np.atleast_2d(left), right[:, None] if right.ndim == 1 else right
    scales, block = _scales(a_scales, b_scales, left.shape, (*right.shape[:-2], left.shape[-1], right.shape[-1]), -2)
    product = _product(profile, a_fmt, b_fmt, kept, saturate, scales, block)
    arguments.broadcast("c", given, shape)
    if not np.prod(shape) or not left.shape[-1]:
        return np.broadcast_to(_in_format(given, result_fmt, engine), shape).copy()

    addend = None
    if c is not None:
        unscaled = _in_format(given, product.c, engine)
        addend = _scaled(unscaled, -exponent)
        if exponent and (np.isinf(addend) != np.isinf(unscaled)).any():
            raise ValueError(f"c / scale overflows {addend.dtype} with a scale of 2^{exponent}")
    operands = _batched(left, right, scales, places, block)
    if addend is not None:
        addend = np.broadcast_to(addend, shape).reshape(*operands.a.shape[:2], -1)
    d = _scaled(engine.gemm(operands, addend, product), exponent)
    return _in_format(d, result_fmt, engine).reshape(shape)


def product_shape(a: tuple[int, ...], b: tuple[int, ...], *, sparse: bool = False) -> tuple[int, ...]:
    if not a or not b:
        raise ValueError("a and b must each have at least one axis")
    inner = b[-min(len(b), 2)]
    if a[-1] << sparse != inner:
        raise ValueError(
            f"a {a} {'stands for' if sparse else 'has'} {a[-1] << sparse} columns, but b {b} has {inner} rows"
        )
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of a {a} and b {b} do not broadcast") from None
    shape = (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
    arguments.check_size("the result", shape)
    for name, each in (("a", a), ("b", b)):
        arguments.check_size(f"{name}, repeated over the batch,", batch * (len(b) > 2) + each[-2:])
    return shape


def _batched(
    a: np.ndarray, b: np.ndarray, scales: tuple[np.ndarray, np.ndarray] | None, positions: np.ndarray | None, block: int
) -> Matrices:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def flat(x: np.ndarray, is_a: bool) -> np.ndarray:
        if b.ndim == 2:  # One B for all, so the batch is just more rows.
            return x.reshape(1, -1, x.shape[-1]) if is_a else x[None]
        return np.broadcast_to(x, batch + x.shape[-2:]).reshape(-1, *x.shape[-2:])

    scales = scales and (flat(scales[0], True), flat(scales[1], False))
    return Matrices(
        flat(a, True),
        flat(b, False),
        scales,
        None if positions is None else flat(np.atleast_2d(positions), True),
        block,
    )


def operand(
    name: str, value: ArrayLike, wanted: str | None, engine: Backend, option: str = ""
) -> tuple[np.ndarray, Format]:
    """Its codes and their format."""
    option = option or f"{name}_format"
    target = None if wanted is None else arguments.named_format(option, wanted, OPERAND_FORMATS)
    if target and target.is_integer:
        return arguments.integers(name, value, target.dtype).view(np.uint8), target
    values, fmt = arguments.floats(name, value) if target else arguments.numbers(name, value)
    if target == FP64:
        values = widen(values)
    elif target == TF32:
        values = arguments.as_float32(values, fmt)
    elif target == FP32:
        values = _in_format(values, FP32, engine)
    elif target and target != fmt:
        values = convert(values, target.name, backend=engine)
    fmt = target or fmt
    if fmt not in OPERAND_FORMATS:
        raise TypeError(f"{name} is {fmt.name}, which is not an operand format; {option} converts it to one")
    return values.view(fmt.code_dtype), fmt


def _positions(positions: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    places = arguments.integers("positions", positions, np.dtype(np.uint8))
    if places.shape != shape or not shape or shape[-1] % 2 or (places > 3).any():
        raise ValueError(f"positions must have a's shape {shape}, an even length and values from 0 to 3")
    return places


def _scales(
    a_scales: ArrayLike | None, b_scales: ArrayLike | None, a: tuple[int, ...], b: tuple[int, ...], b_axis: int
) -> tuple[tuple[np.ndarray, np.ndarray] | None, int]:
    """Both operands' scales at their full shapes, and the elements to a scale."""
    if a_scales is None or b_scales is None:
        if a_scales is not None or b_scales is not None:
            raise ValueError("a_scales and b_scales go together")
        return None, SCALE_BLOCK
    left, right = np.atleast_1d(arguments.array("a_scales", a_scales)), arguments.array("b_scales", b_scales)
    if left.dtype != right.dtype or left.dtype not in (SCALE_DTYPE, E4M3.dtype):
        raise TypeError(
            f"scales must both be float8_e8m0fnu, or both float8_e4m3fn, not {left.dtype} and {right.dtype}"
        )
    block = Runs.run if left.shape[-1] == -(-a[-1] // Runs.run) > -(-a[-1] // SCALE_BLOCK) else SCALE_BLOCK
    count = -(-a[-1] // block)
    b_shape = list(b)
    b_shape[b_axis] = count
    if right.ndim == 1 and b_axis == -2 and b[-1] == 1:
        right = right[:, None]
    return (
        arguments.broadcast("a_scales", left, (*a[:-1], count)),
        arguments.broadcast("b_scales", right, tuple(b_shape)),
    ), block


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
    product = Product.of(chosen, a, b, FP32 if c == BF16 else c, saturate)
    if scales and (not product.rule.takes_scales or FP64 in (a, b)):
        raise ValueError(f"{a.name} operands under {chosen.name} take no block scales")
    if is_nvfp4 and not (product.rule == FP4 or (product.rule.name == "exact" and a.bits + b.bits <= 16)):
        raise ValueError("scales in E4M3, or for blocks of 16, need narrow operands and the profile fp4, b200 or exact")
    return product


def _in_format(values: np.ndarray, fmt: Format, engine: Backend) -> np.ndarray:
    if values.dtype == fmt.dtype:
        return values
    if values.dtype == FP64.dtype and fmt == FP32:
        with np.errstate(over="ignore", invalid="ignore"):
            return values.astype(np.float32)
    return convert(values, fmt.name, saturate="none", backend=engine)


def _scaled(values: np.ndarray, exponent: int) -> np.ndarray:
    """Times a power of two. NaNs keep their bits."""
    if not exponent:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        return np.where(np.isnan(values), values, np.ldexp(values, exponent))
