"""Rounding to narrow formats."""

import dataclasses
import math

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.backend import Backend, Converted
from bwgmma.model.convert import Conversion
from bwgmma.model.formats import (
    BF16,
    CONVERTER_FORMATS,
    FP16,
    FP32,
    FP64,
    NARROW_FORMATS,
    SCALE_BIAS,
    SCALE_BLOCK,
    SCALE_DTYPE,
    Format,
)
from bwgmma.model.matrices import pad
from bwgmma.model.modes import BlockScaling, Rounding, Saturate
from bwgmma.model.rounding import widen
from bwgmma.model.threefry_constants import INDEX_BITS, SEED_BITS
from bwgmma.simulator import backend_of


def convert(
    x: ArrayLike,
    to: str = "e4m3",
    *,
    rounding: str = "nearest_even",
    random: ArrayLike | None = None,
    seed: int | None = None,
    offset: int = 0,
    saturate: str = "finite",
    scale: ArrayLike | None = None,
    backend: str | Backend = "model",
) -> np.ndarray:
    """`x` rounded once to the format `to`, as an array of that dtype.

    `rounding` is `nearest_even`, `toward_zero`, `stochastic` or `hotswap`. The last two take either `random`,
    one uint32 an element, or `seed`; an element's bits then depend on its C-order index plus `offset`.
    `saturate` is `none`, `finite` (Inf stays non-finite) or `all`. `scale`, a power of two or an E8M0 array
    that broadcasts, multiplies on the way to a wider format and otherwise divides.
    """
    engine = backend_of(backend)
    values, source = arguments.floats("x", x)
    fmt = arguments.named_format("to", to, CONVERTER_FORMATS)
    how = _conversion(fmt, rounding, saturate, random, seed, offset, values.size)
    words = None if random is None else _random_words(random, values.shape)
    scales = None if scale is None else _scale_codes(scale, values.shape)
    if fmt.nan_code is None and (np.isnan(widen(values)).any() or (scales is not None and np.isnan(scales).any())):
        raise ValueError(f"x or its scale holds NaN, which {fmt.name} cannot represent")
    if source == FP64 and scales is not None:
        values, scales = _divided(values, widen(scales)), None  # Before FP32's range can cut it short.
    codes = None if scales is None else scales.reshape(-1).view(np.uint8)
    return _run(engine, values, source, how, words, codes)[0].view(fmt.dtype).reshape(values.shape)


def _divided(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Finite values stay finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.where(np.isinf(values), values, np.clip(values / scales, -FP64.largest, FP64.largest))


def _conversion(
    fmt: Format, rounding: str, saturate: str, random: object, seed: int | None, offset: int, size: int
) -> Conversion:
    mode = arguments.named_mode("rounding", rounding, Rounding)
    how = Conversion(fmt, mode, arguments.named_mode("saturate", saturate, Saturate))
    if mode.is_random and (random is None) == (seed is None):
        raise ValueError(f"rounding {rounding} needs exactly one of random and seed")
    if not mode.is_random and (random is not None or seed is not None):
        raise ValueError(f"rounding {rounding} takes neither random nor seed")
    offset = arguments.integer("offset", offset, 0, 2**INDEX_BITS - max(size, 1))
    if offset and seed is None:
        raise ValueError("offset needs a seed")
    if seed is not None:
        seed = arguments.integer("seed", seed, 0, 2**SEED_BITS - 1)
    return dataclasses.replace(how, seed=seed, offset=offset)


def _run(
    engine: Backend,
    values: np.ndarray,
    source: Format,
    how: Conversion,
    random: np.ndarray | None,
    scales: np.ndarray | None,
) -> Converted:
    if not values.size:
        return np.empty(0, how.fmt.code_dtype), np.empty(0, np.uint8)
    if source == FP64:
        if how.fmt == FP32:
            raise TypeError("x is float64, which the converter does not read: round it with astype(numpy.float32)")
        values, source = arguments.as_float32(values, source), FP32
    codes = values.reshape(-1).view(source.code_dtype)
    return engine.convert(codes, dataclasses.replace(how, source=source), random, scales)


def _scale_codes(scale: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    scales = arguments.array("scale", scale)
    if scales.dtype != SCALE_DTYPE:
        if scales.ndim:
            raise TypeError(f"an array of scales must be float8_e8m0fnu, not {scales.dtype}")
        exponent = arguments.power_of_two("scale", scale)
        if abs(exponent) > SCALE_BIAS:
            raise ValueError(f"scale must be from 2^-{SCALE_BIAS} to 2^{SCALE_BIAS}, not 2^{exponent}")
        scales = np.array(exponent + SCALE_BIAS, np.uint8).view(SCALE_DTYPE)
    return arguments.broadcast("scale", scales, shape)


def _random_words(random: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    words = arguments.array("random", random)
    is_python_integers = not isinstance(random, np.ndarray | np.generic) and words.dtype.kind in "iu"
    if words.dtype != np.uint32 and not (is_python_integers and not (words >> 32).any()):
        raise TypeError(f"random must hold uint32 words, not {words.dtype}")
    if words.shape != shape:
        raise ValueError(f"random has the shape {words.shape}, but x has {shape}")
    return words.astype(np.uint32).reshape(-1)


def quantize(
    x: ArrayLike,
    to: str = "e4m3",
    *,
    rounding: str = "nearest_even",
    random: ArrayLike | None = None,
    seed: int | None = None,
    offset: int = 0,
    backend: str | Backend = "model",
) -> tuple[np.ndarray, float]:
    """`(codes, scale)`, where `x` is about `codes * scale`.

    The scale is the smallest power of two that brings every finite value within the format's range, or 1 if
    they are all zero. The other arguments are `convert`'s.
    """
    fmt = arguments.named_format("to", to, (*NARROW_FORMATS, FP16, BF16))
    values = widen(arguments.floats("x", x)[0])
    largest = float(np.max(np.abs(values) if fmt.signed else values, where=np.isfinite(values), initial=0))
    exponent = 0
    if largest:
        (size, size_exponent), (limit, limit_exponent) = math.frexp(largest), math.frexp(fmt.largest)
        exponent = max(size_exponent - limit_exponent + (size > limit), FP64.tiny_exponent)
    with np.errstate(invalid="ignore", over="ignore"):
        scaled = np.ldexp(values, -exponent)
    codes = convert(scaled, to, rounding=rounding, random=random, seed=seed, offset=offset, backend=backend)
    return codes, math.ldexp(1, exponent)


def quantize_mx(
    x: ArrayLike,
    to: str = "e4m3",
    *,
    axis: int = -1,
    scale_rounding: str = "floor",
    rounding: str = "nearest_even",
    seed: int | None = None,
    backend: str | Backend = "model",
) -> tuple[np.ndarray, np.ndarray]:
    """`(codes, scales)` with one E8M0 scale for each 32 elements along `axis`. A block with a NaN has a NaN scale.

    `scale_rounding` is `floor`, OCP's rule, under which the largest values may saturate, or `up`. With a seed,
    indices count along `axis` first, with a short last block filled up.
    """
    engine = backend_of(backend)
    values, source = arguments.floats("x", x)
    fmt = arguments.named_format("to", to, NARROW_FORMATS)
    scaling = BlockScaling[arguments.one_of("scale_rounding", scale_rounding, ("floor", "up")).upper()]
    rows = np.moveaxis(values, _axis(axis, values.ndim), -1)
    blocks = pad(rows.view(source.code_dtype), SCALE_BLOCK).view(source.dtype)
    how = dataclasses.replace(_conversion(fmt, rounding, "finite", None, seed, 0, blocks.size), blocks=scaling)
    codes, scales = _run(engine, blocks, source, how, None, None)
    assert scales is not None
    codes = codes.view(fmt.dtype).reshape(blocks.shape)[..., : rows.shape[-1]]
    scales = scales.view(SCALE_DTYPE).reshape(*rows.shape[:-1], blocks.shape[-1] // SCALE_BLOCK)
    return np.moveaxis(codes, -1, axis), np.moveaxis(scales, -1, axis)


def dequantize_mx(
    codes: ArrayLike, scales: ArrayLike, *, axis: int = -1, backend: str | Backend = "model"
) -> np.ndarray:
    """The float32 values of what `quantize_mx` gives."""
    values, fmt = arguments.floats("codes", codes)
    if fmt not in NARROW_FORMATS:
        raise TypeError(f"codes must have a format of 8 bits or fewer, not {fmt.name}")
    spread = spread_scales(arguments.array("scales", scales), values.shape, axis)
    return convert(values, FP32.name, saturate="none", scale=spread, backend=backend)


def spread_scales(scales: np.ndarray, shape: tuple[int, ...], axis: int) -> np.ndarray:
    """Each block's scale for each of its elements."""
    wanted = list(shape)
    wanted[axis] = -(-shape[_axis(axis, len(shape))] // SCALE_BLOCK)
    if scales.shape != tuple(wanted):
        raise ValueError(f"the scales of an array {shape} must have the shape {tuple(wanted)}, not {scales.shape}")
    return np.take(scales, np.arange(shape[axis]) // SCALE_BLOCK, axis)


def _axis(axis: int, ndim: int) -> int:
    if not ndim:
        raise ValueError("blocks need an array with at least one axis")
    return arguments.integer("axis", axis, -ndim, ndim - 1)
