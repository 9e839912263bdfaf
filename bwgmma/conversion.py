"""Rounding to narrow formats."""

import math

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.backend import Backend, Conversion
from bwgmma.model.formats import CONVERTER_FORMATS, FP64, UE5M3
from bwgmma.model.modes import Rounding, Saturate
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
    backend: str | Backend = "model",
) -> np.ndarray:
    """`x` rounded once to the format `to`, as an array of that dtype.

    `rounding` is `nearest_even`, `toward_zero`, `stochastic` or `hotswap`. The last two take either `random`,
    one uint32 an element, or `seed`; an element's bits then depend on its C-order index plus `offset`.
    `saturate` is `none`, `finite` (Inf stays non-finite) or `all`.
    """
    engine = backend_of(backend)
    values, source = arguments.floats("x", x)
    fmt = arguments.named_format("to", to, CONVERTER_FORMATS)
    mode = arguments.named_mode("rounding", rounding, Rounding)
    if mode is Rounding.HOTSWAP and fmt != UE5M3:
        raise ValueError(f"rounding hotswap gives ue5m3 only, not {fmt.name}")
    if mode.is_random and (random is None) == (seed is None):
        raise ValueError(f"rounding {rounding} needs exactly one of random and seed")
    if not mode.is_random and (random is not None or seed is not None):
        raise ValueError(f"rounding {rounding} takes neither random nor seed")
    offset = arguments.integer("offset", offset, 0, 2**INDEX_BITS - max(values.size, 1))
    if offset and seed is None:
        raise ValueError("offset needs a seed")
    if seed is not None:
        seed = arguments.integer("seed", seed, 0, 2**SEED_BITS - 1)
    how = Conversion(fmt, mode, arguments.named_mode("saturate", saturate, Saturate), seed, offset)
    words = None if random is None else _random_words(random, values.shape)

    flat = arguments.as_float32(values, source).reshape(-1)
    if fmt.nan_code is None and np.isnan(flat).any():
        raise ValueError(f"x holds NaN, which {fmt.name} cannot represent")
    if not flat.size:
        return np.empty(values.shape, fmt.dtype)
    return engine.convert(flat, how, words).view(fmt.dtype).reshape(values.shape)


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
    fmt = arguments.named_format("to", to, CONVERTER_FORMATS)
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
