"""Rounding to narrow formats."""

import dataclasses
import math

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.api.quantized import spread
from bwgmma.backends import Backend, backend_of
from bwgmma.graph.jobs import Convert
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
from bwgmma.model.rounding import narrow_to_odd, widen
from bwgmma.model.threefry_constants import INDEX_BITS, SEED_BITS
from bwgmma.progress import PIECE, pieces_of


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
    `saturate` is `none`, `finite` (Inf stays non-finite) or `all`; FP6 and FP4 have no Inf or NaN, so for them it is
    always `all`. `scale`, a power of two or an E8M0 array that broadcasts, multiplies on the way to a wider format
    and otherwise divides.
    """
    backend = backend_of(backend)
    values, source = arguments.floats("x", x)
    fmt = arguments.named_format("to", to, CONVERTER_FORMATS)
    how = checked_conversion(fmt, rounding, saturate, random, seed, offset, values.size)
    words = None if random is None else _random_words(random, values.shape)
    scales, exponent = _scale_codes(scale, values.shape)
    if fmt.nan_code is None and any(map(_holds_nan, (values, *([] if scales is None else [scales])))):
        raise ValueError(f"x or its scale holds NaN, which {fmt.name} cannot represent")
    shifts = None
    if scales is not None and source == FP64:  # Before FP32's range can cut it short.
        shifts, scales = scales.reshape(-1), None
    elif exponent:
        shifts = exponent if fmt.bits > source.bits else -exponent
    codes = None if scales is None else scales.reshape(-1).view(np.uint8)
    return (
        _run(backend, _Source(values.reshape(-1), source, how, shifts), words, codes)[0]
        .view(fmt.dtype)
        .reshape(values.shape)
    )


def _holds_nan(values: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.isnan(values).any())


@dataclasses.dataclass(frozen=True)
class _Source:
    """What the converter reads. The host prepares what it cannot: float64, and scales that E8M0 does not hold.

    That happens a piece at a time, since float64 copies of a whole array would take many times its memory.
    """

    values: np.ndarray
    fmt: Format
    how: Conversion
    shifts: int | np.ndarray | None = None  # An exponent to add, or E8M0 scales to divide by.

    @property
    def is_prepared(self) -> bool:
        return self.fmt == FP64 or self.shifts is not None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, part: slice) -> np.ndarray:
        if not self.is_prepared:
            return self.values[part].view(self.fmt.code_dtype)
        given = widen(self.values[part])
        with np.errstate(over="ignore", invalid="ignore"):
            shifts = self.shifts
            exact = given / widen(shifts[part]) if isinstance(shifts, np.ndarray) else np.ldexp(given, shifts or 0)
            saturates = self.how.fmt != FP32 or self.how.saturate is not Saturate.NONE
            if saturates:  # Finite values stay finite.
                exact = np.where(np.isinf(given), exact, np.clip(exact, -FP32.largest, FP32.largest))
            return (exact.astype(np.float32) if self.how.fmt == FP32 else narrow_to_odd(exact)).view(np.uint32)


def checked_conversion(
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


def _run(backend: Backend, source: _Source, random: np.ndarray | None, scales: np.ndarray | None) -> list[np.ndarray]:
    if not len(source):
        return [np.empty(0, source.how.fmt.code_dtype), np.empty(0, np.uint8)]
    how = dataclasses.replace(source.how, source=FP32 if source.is_prepared else source.fmt)
    return backend.compute(Convert(source, how, random, scales))


def _scale_codes(scale: ArrayLike | None, shape: tuple[int, ...]) -> tuple[np.ndarray | None, int]:
    """E8M0 codes at this shape, or the exponent of a scale beyond their range."""
    if scale is None:
        return None, 0
    scales = arguments.array("scale", scale)
    if scales.dtype != SCALE_DTYPE:
        if scales.ndim:
            raise TypeError(f"an array of scales must be float8_e8m0fnu, not {scales.dtype}")
        exponent = arguments.power_of_two("scale", scale)
        if abs(exponent) > SCALE_BIAS:
            return None, exponent
        scales = np.array(exponent + SCALE_BIAS, np.uint8).view(SCALE_DTYPE)
    return arguments.broadcast("scale", scales, shape), 0


def _random_words(random: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    words = arguments.array("random", random)
    is_python_integers = not isinstance(random, np.ndarray | np.generic) and words.dtype.kind in "iu"
    if words.dtype != np.uint32 and not (is_python_integers and not (words >> 32).any()):
        raise TypeError(f"random must hold uint32 words, not {words.dtype}")
    if words.shape != shape:
        raise ValueError(f"random has the shape {words.shape}, but x has {shape}")
    return words.astype(np.uint32, copy=False).reshape(-1)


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
    backend, (values, source) = backend_of(backend), arguments.floats("x", x)
    how = checked_conversion(fmt, rounding, "finite", random, seed, offset, values.size)
    words = None if random is None else _random_words(random, values.shape)
    largest = 0.0
    for piece in map(widen, pieces_of(values, PIECE)):
        finite = np.isfinite(piece)
        if fmt.nan_code is None and not finite.all():
            raise ValueError(f"x holds Inf or NaN, which {fmt.name} cannot represent")
        largest = max(largest, float(np.max(np.abs(piece) if fmt.signed else piece, where=finite, initial=0)))
    exponent = 0
    if largest:
        (size, size_exponent), (limit, limit_exponent) = math.frexp(largest), math.frexp(fmt.largest)
        exponent = max(size_exponent - limit_exponent + (size > limit), FP64.tiny_exponent)
    codes = _run(backend, _Source(values.reshape(-1), source, how, -exponent), words, None)[0]
    return codes.view(fmt.dtype).reshape(values.shape), math.ldexp(1, exponent)


def quantize_mx(
    x: ArrayLike,
    to: str = "e4m3",
    *,
    axis: int = -1,
    scale_rounding: str = "floor",
    rounding: str = "nearest_even",
    seed: int | None = None,
    offset: int = 0,
    backend: str | Backend = "model",
) -> tuple[np.ndarray, np.ndarray]:
    """`(codes, scales)` with one E8M0 scale for each 32 elements along `axis`.

    A block with a NaN has a NaN scale. So has one with an Inf, if the format has no code for that.
    `scale_rounding` is `floor`, OCP's rule, under which the largest values may saturate, or `up`. With a seed,
    indices count from `offset` along `axis` first, with a short last block filled up.
    """
    backend = backend_of(backend)
    values, source = arguments.floats("x", x)
    fmt = arguments.named_format("to", to, NARROW_FORMATS)
    scaling = BlockScaling[arguments.one_of("scale_rounding", scale_rounding, ("floor", "up")).upper()]
    rows = np.moveaxis(values, checked_axis(axis, values.ndim), -1)
    arguments.check_size(
        "x, filled up to whole blocks,", (*rows.shape[:-1], -(-rows.shape[-1] // SCALE_BLOCK) * SCALE_BLOCK)
    )
    blocks = pad(rows.view(source.code_dtype), SCALE_BLOCK).view(source.dtype)
    how = dataclasses.replace(
        checked_conversion(fmt, rounding, "finite", None, seed, offset, blocks.size), blocks=scaling
    )
    codes, scales = _run(backend, _Source(blocks.reshape(-1), source, how), None, None)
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
    each = spread_scales(arguments.array("scales", scales), values.shape, axis)
    return convert(values, FP32.name, saturate="none", scale=each, backend=backend)


def spread_scales(scales: np.ndarray, shape: tuple[int, ...], axis: int) -> np.ndarray:
    """Each block's scale for each of its elements."""
    wanted = list(shape)
    wanted[axis] = -(-shape[checked_axis(axis, len(shape))] // SCALE_BLOCK)
    if scales.shape != tuple(wanted):
        raise ValueError(f"the scales of an array {shape} must have the shape {tuple(wanted)}, not {scales.shape}")
    return spread(scales, shape)


def checked_axis(axis: int, ndim: int) -> int:
    if not ndim:
        raise ValueError("blocks need an array with at least one axis")
    return arguments.integer("axis", axis, -ndim, ndim - 1)
