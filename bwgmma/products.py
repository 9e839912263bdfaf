"""Dot products and matrix products."""

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.backend import Backend
from bwgmma.conversion import convert
from bwgmma.model.formats import FP32, OPERAND_FORMATS
from bwgmma.simulator import backend_of

PROFILES = ("exact",)


def dot(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    *,
    profile: str = "exact",
    a_format: str | None = None,
    b_format: str | None = None,
    backend: str | Backend = "model",
) -> np.ndarray:
    """n dot products, `c[i] + a[i] . b[i]`, for a, b [n, K] and c [n]. The result has c's dtype."""
    engine = backend_of(backend)
    arguments.one_of("profile", profile, PROFILES)
    left, right, addend = _operand("a", a, a_format, engine), _operand("b", b, b_format, engine), _addend(c)
    if left.ndim != 2 or left.shape != right.shape or addend.shape != left.shape[:1]:
        shapes = f"{left.shape}, {right.shape} and {addend.shape}"
        raise ValueError(f"a, b and c must have the shapes (n, K), (n, K) and (n,), not {shapes}")
    return engine.dot(left, right, addend) if left.size else addend.copy()


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    scale: float = 1.0,
    profile: str = "exact",
    a_format: str | None = None,
    b_format: str | None = None,
    backend: str | Backend = "model",
) -> np.ndarray:
    """`scale * (a @ b) + c`, with the shapes of `numpy.matmul`; `c` broadcasts.

    `scale` is a power of two, and `c / scale` is what enters the accumulator. `a_format` and `b_format` round
    a wider operand to that format, unscaled.
    """
    engine = backend_of(backend)
    arguments.one_of("profile", profile, PROFILES)
    exponent = arguments.power_of_two("scale", scale)
    left, right = _operand("a", a, a_format, engine), _operand("b", b, b_format, engine)
    shape = product_shape(left.shape, right.shape)
    given = np.zeros((), np.float32) if c is None else _addend(c)
    addend = arguments.broadcast("c", _scaled(given, -exponent), shape)
    if (np.isinf(_scaled(given, -exponent)) != np.isinf(given)).any():
        raise ValueError(f"c / scale overflows {given.dtype} with a scale of 2^{exponent}")
    if not addend.size or not left.shape[-1]:
        return np.broadcast_to(given, shape).copy()

    left, right = np.atleast_2d(left), right[:, None] if right.ndim == 1 else right
    if right.ndim == 2:  # One B for all, so the batch is just more rows.
        left = left.reshape(-1, left.shape[-1])
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (np.broadcast_to(x, batch + x.shape[-2:]).reshape(-1, *x.shape[-2:]) for x in (left, right))
    d = engine.gemm(left, right, addend.reshape(len(left), left.shape[1], right.shape[2]))
    return _scaled(d, exponent).reshape(shape)


def product_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if not a or not b:
        raise ValueError("a and b must each have at least one axis")
    inner = b[-min(len(b), 2)]
    if a[-1] != inner:
        raise ValueError(f"a {a} has {a[-1]} columns, but b {b} has {inner} rows")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of a {a} and b {b} do not broadcast") from None
    shape = (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
    arguments.check_size("the result", shape)
    for name, operand in (("a", a), ("b", b)):
        arguments.check_size(f"{name}, repeated over the batch,", batch * (len(b) > 2) + operand[-2:])
    return shape


def _operand(name: str, value: ArrayLike, wanted: str | None, engine: Backend) -> np.ndarray:
    values, fmt = arguments.floats(name, value)
    if wanted is not None:
        target = arguments.named_format(f"{name}_format", wanted, OPERAND_FORMATS)
        if target != fmt:
            values, fmt = convert(values, target.name, backend=engine), target
    if fmt not in OPERAND_FORMATS:
        raise TypeError(
            f"{name} is {fmt.name}, not e4m3: quantize it, or pass {name}_format='e4m3' to round it"
        )
    return values.view(fmt.code_dtype)


def _addend(c: ArrayLike) -> np.ndarray:
    values, fmt = arguments.floats("c", c)
    if fmt != FP32:
        raise TypeError(f"c must be float32, not {values.dtype}")
    return values


def _scaled(values: np.ndarray, exponent: int) -> np.ndarray:
    """Times a power of two. NaNs keep their bits."""
    if not exponent:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        return np.where(np.isnan(values), values, np.ldexp(values, exponent))
