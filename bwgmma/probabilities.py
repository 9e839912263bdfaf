"""Softmax and attention."""

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.backend import Backend
from bwgmma.model.attention import Attention
from bwgmma.model.config import LONGEST_ROW
from bwgmma.model.formats import E4M3, FP32, FP64, SOFTMAX_FORMATS
from bwgmma.model.profiles import Product, Profile
from bwgmma.model.softmax_constants import RUNNING_SUM_BITS, RUNNING_SUM_FRACTION_BITS
from bwgmma.simulator import backend_of
from bwgmma.visibility import Visibility, zeroed

WIDEST_HEAD = 128
MOST_KEYS_IN_ALL = 2 ** (RUNNING_SUM_BITS - RUNNING_SUM_FRACTION_BITS) - 1


def softmax(
    scores: ArrayLike, *, to: str = "e4m3", scale: float = 1.0, out_scale: float = 1.0, backend: str | Backend = "model"
) -> np.ndarray:
    """`out_scale * softmax(scale * scores)` along the last axis, as `e4m3` or `fp16`.

    `scale` is rounded to FP32. `out_scale` is a power of two that the format holds; it keeps the small
    probabilities of a long row from rounding to zero.
    """
    engine = backend_of(backend)
    values, source = arguments.floats("scores", scores)
    if source == FP64:
        raise TypeError("scores are float64, but softmax reads float32: round them with astype(numpy.float32)")
    if values.ndim == 0:
        raise ValueError("scores must have at least one axis")
    if values.shape[-1] > LONGEST_ROW:
        raise ValueError(f"a row has {values.shape[-1]:,} scores, past the limit of {LONGEST_ROW:,}")
    fmt = arguments.named_format("to", to, SOFTMAX_FORMATS)
    out_exponent = arguments.power_of_two("out_scale", out_scale)
    if not fmt.tiny_exponent <= out_exponent <= fmt.max_exponent:
        limits = f"2^{fmt.tiny_exponent} to 2^{fmt.max_exponent}"
        raise ValueError(f"out_scale must be from {limits} for {fmt.name}, not {out_scale}")
    scale = softmax_scale(scale)
    if not values.size:
        return np.empty(values.shape, fmt.dtype)
    rows = arguments.as_float32(values, source).reshape(-1, values.shape[-1])
    return engine.softmax(rows, fmt, scale, out_exponent).view(fmt.dtype).reshape(values.shape)


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    mask: ArrayLike | None = None,
    scale: float | None = None,
    block: int = 128,
    profile: str | Profile = "exact",
    backend: str | Backend = "model",
) -> np.ndarray:
    """`softmax(scale * q @ k.T) @ v` in float32, for FP8 arrays [..., length, d] whose leading axes broadcast.

    `scale` defaults to `1 / sqrt(d)`. Keys are taken in blocks of `block`.

    With `causal`, the last query sees the last key; torch's `is_causal` pairs the first with the first, which differs
    unless there are as many queries as keys. `mask` is boolean, True where a key is visible. A query that sees no
    key gives +0, and a key that no query sees has no effect.
    """
    engine = backend_of(backend)
    arrays = {name: arguments.floats(name, x) for name, x in (("q", q), ("k", k), ("v", v))}
    for name, (_, fmt) in arrays.items():
        if fmt.bits != 8:
            raise TypeError(f"{name} is {fmt.name}, but attention takes FP8: quantize it first")
    (queries, q_fmt), (keys, k_fmt), (values, v_fmt) = arrays.values()
    shape = attention_shape(queries.shape, keys.shape, values.shape)
    batch, lengths = shape[:-2], (queries.shape[-2], keys.shape[-2])
    products = Product.of(profile, q_fmt, k_fmt, FP32), Product.of(profile, E4M3, v_fmt, FP32)
    scale = softmax_scale(queries.shape[-1] ** -0.5 if scale is None else scale)
    block = arguments.integer("block", block, 1, LONGEST_ROW)
    view = Visibility.of(shape, lengths[1], causal, mask)
    if not np.prod(shape) or not lengths[1]:
        return np.zeros(shape, np.float32)

    def by_head(x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, batch + x.shape[-2:]).reshape(-1, *x.shape[-2:])

    # A probability of 0 times a NaN is a NaN, so the rows of V that a head never sees are not sent as they are.
    values = zeroed(np.broadcast_to(values, batch + values.shape[-2:]), view.seen_keys)
    q_codes, k_codes, v_codes = (by_head(x.view(np.uint8)) for x in (queries, keys, values))
    masks = None if view.mask is None else by_head(view.mask)
    job = Attention(q_codes, k_codes, v_codes, masks, view.diagonal, scale, block, *products)
    return engine.attention(job).reshape(shape)


def attention_shape(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> tuple[int, ...]:
    if min(len(q), len(k), len(v)) < 2 or q[-1] != k[-1] or k[-2] != v[-2] or not q[-1]:
        raise ValueError(
            f"q, k and v must have the shapes (..., Lq, d), (..., Lk, d) and (..., Lk, dv), not {q}, {k} and {v}"
        )
    if max(q[-1], v[-1]) > WIDEST_HEAD:
        raise ValueError(f"the head size is {max(q[-1], v[-1])}, past the limit of {WIDEST_HEAD}")
    if k[-2] > MOST_KEYS_IN_ALL:
        raise ValueError(f"there are {k[-2]:,} keys, past the limit of {MOST_KEYS_IN_ALL:,}")
    try:
        batch = np.broadcast_shapes(q[:-2], k[:-2], v[:-2])
    except ValueError:
        raise ValueError(f"the leading axes of q {q}, k {k} and v {v} do not broadcast") from None
    for name, each in (("q", q), ("k", k), ("v", v)):
        arguments.check_size(f"{name}, repeated over the heads,", batch + each[-2:])
    arguments.check_size("the result", shape := (*batch, q[-2], v[-1]))
    return shape


def softmax_scale(scale: object) -> float:
    with np.errstate(over="ignore"):
        rounded = float(np.float32(arguments.real("scale", scale)))
    if not 2.0**FP32.min_exponent <= rounded <= FP32.largest:
        raise ValueError(f"scale must be a positive normal FP32 number, not {scale}")
    return rounded
