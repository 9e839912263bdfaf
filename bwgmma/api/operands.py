"""The operands of a product: checked, converted, and brought to one shape."""

import math

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.api.convert import convert
from bwgmma.backends import Backend
from bwgmma.model.formats import BF16, E4M3, FP32, FP64, OPERAND_FORMATS, SCALE_BLOCK, SCALE_DTYPE, TF32, Format
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import FP4, Product, Profile, Runs, profile_of
from bwgmma.model.rounding import widen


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


def stacked(x: np.ndarray, a: tuple[int, ...], b: tuple[int, ...], *, is_a: bool) -> np.ndarray:
    """An operand of the product of these shapes, or something that goes with it, with one batch axis."""
    if len(b) == 2:  # One B for all, so the batch is just more rows.
        return x.reshape(1, math.prod(x.shape[:-1]), x.shape[-1]) if is_a else x[None]
    batch = np.broadcast_shapes(a[:-2], b[:-2])
    return np.broadcast_to(x, batch + x.shape[-2:]).reshape(math.prod(batch), *x.shape[-2:])


def batched(
    a: np.ndarray, b: np.ndarray, scales: tuple[np.ndarray, np.ndarray] | None, positions: np.ndarray | None, block: int
) -> Matrices:
    def flat(x: np.ndarray, is_a: bool) -> np.ndarray:
        return stacked(x, a.shape, b.shape, is_a=is_a)

    scales = scales and (flat(scales[0], True), flat(scales[1], False))
    return Matrices(
        flat(a, True),
        flat(b, False),
        scales,
        None if positions is None else flat(np.atleast_2d(positions), True),
        block,
    )


def operand(
    name: str, value: ArrayLike, wanted: str | None, backend: Backend, option: str = ""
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
        values = in_format(values, FP32, backend)
    elif target and target != fmt:
        if target.nan_code is None and not np.isfinite(values).all():
            raise ValueError(f"{name} holds Inf or NaN, which {target.name} cannot represent")
        values = convert(values, target.name, backend=backend)
    fmt = target or fmt
    if fmt not in OPERAND_FORMATS:
        raise TypeError(f"{name} is {fmt.name}, which is not an operand format; {option} converts it to one")
    return values.view(fmt.code_dtype), fmt


def sparse_positions(positions: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    places = arguments.integers("positions", positions, np.dtype(np.uint8))
    if places.shape != shape or not shape or shape[-1] % 2 or (places > 3).any():
        raise ValueError(f"positions must have a's shape {shape}, an even length and values from 0 to 3")
    return places


def block_scales(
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


def in_format(values: np.ndarray, fmt: Format, backend: Backend) -> np.ndarray:
    if values.dtype == fmt.dtype:
        return values
    if values.dtype == FP64.dtype and fmt == FP32:
        with np.errstate(over="ignore", invalid="ignore"):
            return values.astype(np.float32)
    return convert(values, fmt.name, saturate="none", backend=backend)


def product_of(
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
