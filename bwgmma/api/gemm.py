"""`gemm`: its arguments. `gemm_routes` makes its graph."""

from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.api.epilogue import fp32_scales, layers_of
from bwgmma.api.gemm_routes import Multiplication, Route, add_to, route_of
from bwgmma.api.operands import batched, block_scales, in_format, operand, product_of, product_shape, sparse_positions
from bwgmma.api.quantize import quantize, run_and_quantize
from bwgmma.api.quantized import FP8, FP32_RECIPES, RECIPES, Quantized, recipe_of
from bwgmma.api.rescue import on_host
from bwgmma.backends import Backend, backend_of
from bwgmma.graph.graph import Graph
from bwgmma.graph.jobs import Gemm
from bwgmma.model.formats import BF16, E2M1, FP16, FP32, FP64, INT32, SCALE_BLOCK, Format
from bwgmma.model.profiles import Profile

RESULT_FORMATS = (FP32, FP16, BF16)
ALL_RESULTS = (*RESULT_FORMATS, *FP8, E2M1)
MAX_SCALE = 2**1000  # A float holds it, and it overflows any result.


def gemm(
    a: ArrayLike | Quantized,
    b: ArrayLike | Quantized,
    c: ArrayLike | None = None,
    *,
    scale: float | Fraction = 1.0,
    profile: str | Profile = "exact",
    a_format: str | None = None,
    b_format: str | None = None,
    a_scales: ArrayLike | None = None,
    b_scales: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    activation: str | None = None,
    positions: ArrayLike | None = None,
    saturate: bool = False,
    accumulate: str | None = None,
    to: str | None = None,
    to_recipe: str | None = None,
    rescue: bool | None = None,
    backend: str | Backend = "model",
) -> Any:
    """`activation(scales * (a @ b) + c + bias)`, with the shapes of `numpy.matmul`; `c` broadcasts.

    - `a` and `b` are arrays, or what `quantize` gives for a recipe, which brings its scales along.
    - `scale` is any finite FP32 number, or any power of two.
    - Float32 `a_scales` are one number, [..., M, 1], or [..., M, blocks] for blocks of 128 along K. `b_scales` are
      one number, [..., 1, N], [..., blocks, N] or [..., blocks, ceil(N / 128)]. Either may be left out.
    - E8M0 or E4M3 `a_scales` [..., M, blocks] and `b_scales` [..., blocks, N] are MX's or NVFP4's.
    - `bias` is [N], and `activation` is relu, gelu, gelu_tanh or silu.
    - `a_format` and `b_format` round a wider operand to that format, unscaled, or read float32 as `tf32`.
    - With `positions`, `a` is 2:4 sparse, as from `compress`.
    - Integers wrap, unless `saturate`.
    - The result has c's dtype, or is converted `to` fp32, fp16 or bf16. With an FP8 format or e2m1 it is a
      `Quantized`, ready to be the next `a`: in `to_recipe`, or by default in the operands' recipe.

    With a power-of-two `scale` and no float32 scales, bias or activation, `c / scale` enters the accumulator, which
    has c's format (float32 for BF16 or without c; int32 for integers), or `accumulate`. An element for which that, or
    the unscaled sum, leaves the accumulator's range is rescued: it is summed in FP32 from zero, scaled, added to `c`
    and rounded once. `rescue` is on unless `scale` is 1 or `accumulate` is fp16, where a GPU overflows too.
    Every other call sums from zero, in FP32 or in `accumulate`, with no rescue, and the vector unit does the rest.
    """
    backend, factor = backend_of(backend), arguments.factor("scale", scale)
    named_recipe = a.recipe if isinstance(a, Quantized) else None
    (a, a_scales, a_factor), (b, b_scales, b_factor) = _parts("a", a, a_scales), _parts("b", b, b_scales)
    factor *= a_factor * b_factor
    exponent = arguments.exponent_of("scale", factor)
    rescue = None if rescue is None else arguments.truth("rescue", rescue)
    places = None if positions is None else sparse_positions(positions, a.shape)
    shape = product_shape(a.shape, b.shape, sparse=places is not None)
    (left, a_fmt), (right, b_fmt) = operand("a", a, a_format, backend), operand("b", b, b_format, backend)
    if a_fmt.is_integer != b_fmt.is_integer:
        raise ValueError(f"gemm cannot multiply {a_fmt.name} by {b_fmt.name}: both must be integers, or both floats")
    left, right = np.atleast_2d(left), right[:, None] if right.ndim == 1 else right
    given, c_fmt = arguments.numbers(
        "c", np.zeros((), np.int32 if a_fmt.is_integer else np.float32) if c is None else c
    )

    wide, scales, block = (None, None), None, SCALE_BLOCK
    if _is_narrow("a_scales", a_scales) or _is_narrow("b_scales", b_scales):
        stored_b = (*right.shape[:-2], left.shape[-1], right.shape[-1])
        scales, block = block_scales(a_scales, b_scales, left.shape, stored_b, -2)
    else:
        dense_a = (*a.shape[:-1], right.shape[-2])
        wide = fp32_scales("a_scales", a_scales, dense_a), fp32_scales("b_scales", b_scales, b.shape)
    has_epilogue = exponent is None or any(each is not None for each in (*wide, bias, activation))

    kept = FP32 if has_epilogue and c_fmt == FP16 else c_fmt
    kept = kept if accumulate is None else arguments.named_format("accumulate", accumulate, (FP32, FP16))
    result_fmt = (kept if c is None else c_fmt) if to is None else arguments.named_format("to", to, ALL_RESULTS)
    if has_epilogue and (sum_fmt := INT32 if a_fmt.is_integer else c_fmt) in (INT32, FP64):
        raise ValueError(
            f"a sum in {sum_fmt.name} takes no FP32 scales, bias or activation" + "; make c float32" * (sum_fmt == FP64)
        )
    if (INT32 in (c_fmt, kept) and (exponent or to or accumulate)) or (c_fmt == FP64 and (to or accumulate)):
        raise ValueError(f"a sum in {c_fmt.name} takes no {'scale, ' * c_fmt.is_integer}`accumulate` or `to`")
    product = product_of(profile, a_fmt, b_fmt, kept, saturate, scales, block)
    arguments.broadcast("c", given, shape)
    recipe = result_recipe(result_fmt, to_recipe, named_recipe or _implied_recipe(left, right, scales, wide))
    fmt = FP32 if recipe else result_fmt

    operands = batched(left, right, scales, places, block)
    addend = None if c is None else np.broadcast_to(given, shape).reshape(Gemm(operands, None, product).shape)
    job, layers = Gemm(operands, addend, product), None
    if has_epilogue:
        number = float(min(max(factor, -MAX_SCALE), MAX_SCALE))
        layers = layers_of(job, left.shape, right.shape, number, wide, bias, activation)
    if rescue is None:
        rescue = exponent != 0 and accumulate != FP16.name
    call = Multiplication(job, exponent or 0, layers, fmt, rescue and kept != INT32)

    route, graph = route_of(call, backend), Graph("gemm")
    if route is Route.NOTHING:
        d = np.broadcast_to(in_format(given, fmt, backend), shape).copy()
    elif route is Route.HOST:
        d = on_host(job, call.exponent, fmt, backend, rescue=call.rescue)
    else:
        result = add_to(graph, call, route, backend)
        if recipe in FP32_RECIPES and result.dtype == FP32.dtype and b.ndim > 1:
            return run_and_quantize(graph, result, shape, result_fmt, recipe, backend)
        graph.outputs.append(result)
        d = in_format(backend.run(graph)[0], fmt, backend)
    if recipe is None:
        return d.reshape(shape)
    return quantize(d.reshape(shape), result_fmt.name, recipe=recipe if shape else "tensor", backend=backend)


def _parts(name: str, value: Any, scales: ArrayLike | None) -> tuple[np.ndarray, ArrayLike | None, Fraction]:
    """An operand's codes, its array of scales and its one scale."""
    if not isinstance(value, Quantized):
        return arguments.array(name, value), scales, Fraction(1)
    if scales is not None:
        raise ValueError(f"{name} brings its own scales, so leave out {name}_scales, or pass {name}.codes")
    codes = arguments.array(name, value.codes)
    wanted = -2 if name == "b" and codes.ndim > 1 else -1
    if value.axis not in (None, wanted):
        raise ValueError(
            f"{name} was quantised along the axis {value.axis}, but the product sums over {wanted}: "
            f"give quantize axis={wanted}, or pass {name}.T if it is stored transposed"
        )
    return codes, value.scales, arguments.factor(f"{name}.scale", value.scale)


def _is_narrow(name: str, scales: ArrayLike | None) -> bool:
    return scales is not None and arguments.array(name, scales).itemsize == 1


def _implied_recipe(a: np.ndarray, b: np.ndarray, narrow: tuple | None, wide: tuple) -> str:
    if narrow:
        return recipe_of(a, narrow[0], -1)
    found = {
        recipe_of(codes, scales, axis)
        for codes, scales, axis in zip((a, b), wide, (-1, -2), strict=True)
        if scales is not None and scales.size != 1
    }
    return next((each for each in ("block128", "rowwise") if each in found), "tensor")


def result_recipe(fmt: Format, wanted: str | None, inputs: str) -> str | None:
    """The operands' recipe if it has this format, and otherwise the nearest that does."""
    possible = [name for name, formats in RECIPES.items() if fmt in formats]
    if wanted is not None:
        if not possible:
            raise ValueError("to_recipe needs `to` to be an FP8 format or e2m1")
        return arguments.one_of(f"to_recipe, for {fmt.name},", wanted, possible)
    nearest = (inputs, "mxfp8" if inputs.startswith("mx") else "tensor", *possible)
    return next((each for each in nearest if each in possible), None)
