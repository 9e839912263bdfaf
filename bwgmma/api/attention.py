"""`attention`."""

import math

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.api.softmax import softmax_scale
from bwgmma.api.visibility import Visibility
from bwgmma.backends import Backend, backend_of
from bwgmma.model.attention import Attention, Bias
from bwgmma.model.config import LONGEST_ROW
from bwgmma.model.formats import E4M3, FP32
from bwgmma.model.profiles import Product, Profile
from bwgmma.model.softmax_constants import RUNNING_SUM_BITS, RUNNING_SUM_FRACTION_BITS

WIDEST_HEAD = 256
MAX_KEYS_IN_ALL = 2 ** (RUNNING_SUM_BITS - RUNNING_SUM_FRACTION_BITS) - 1


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    window: int | None = None,
    scale: float | None = None,
    block: int = 128,
    profile: str | Profile = "exact",
    backend: str | Backend = "model",
) -> np.ndarray:
    """`softmax(scale * q @ k.T + bias) @ v` in float32, for FP8 arrays [..., length, d] whose leading axes broadcast.

    k and v may also have fewer heads than q, on axis -3: query head h then uses their head `h // group`.
    `scale` defaults to `1 / sqrt(d)`. Keys are taken in blocks of `block`.

    With `causal`, the last query sees the last key; torch's `is_causal` pairs the first with the first, which differs
    unless there are as many queries as keys. `window` implies `causal`, and leaves a query only that many keys, its
    own included. `mask` is boolean, True where a key is visible. `bias` is rounded to FP32, and hides a key where it
    is -Inf. Both broadcast to [..., Lq, Lk]. A query that sees no key gives +0, and a key has no effect on the queries
    from which it is hidden.
    """
    backend = backend_of(backend)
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
    view = Visibility.of(shape, lengths[1], causal, mask, window, bias)
    if not np.prod(shape) or not lengths[1]:
        return np.zeros(shape, np.float32)

    def by_head(x: np.ndarray, count: int) -> np.ndarray:
        """With that many heads for each member of the batch."""
        if x.ndim > 2 and 1 < x.shape[-3] < count:
            x = np.repeat(x, count // x.shape[-3], axis=-3)
        return np.broadcast_to(x, (*batch[:-1], count, *x.shape[-2:])).reshape(-1, *x.shape[-2:])

    heads, key_heads = _heads(shape), math.lcm(_heads(keys.shape), _heads(values.shape))
    job = Attention(
        by_head(queries.view(np.uint8), heads),
        by_head(keys.view(np.uint8), key_heads),
        by_head(values.view(np.uint8), key_heads),
        None if view.mask is None else by_head(view.mask, heads),
        view.diagonal,
        scale,
        block,
        *products,
        window=view.window,
        bias=None if view.bias is None else _shared_by_heads(view.bias, view.shape),
    )
    return backend.compute(job)[0].reshape(shape)


def scale_times_power(scale: float, exponent: int) -> float:
    """`attention`'s scale for codes of q and k whose own scales make 2^exponent."""
    # Past either end of FP32, the weights are all equal or all but the largest are zero, as they are at that end.
    with np.errstate(over="ignore"):
        return float(np.clip(np.ldexp(softmax_scale(scale), exponent), 2.0**FP32.min_exponent, FP32.largest))


def _heads(shape: tuple[int, ...]) -> int:
    return shape[-3] if len(shape) > 2 else 1


def _shared_by_heads(bias: np.ndarray, shape: tuple[int, ...]) -> Bias:
    matrices = bias.reshape(-1, *bias.shape[-2:])
    of_head = np.broadcast_to(np.arange(len(matrices)).reshape(bias.shape[:-2]), shape[:-2]).reshape(-1)
    return Bias(np.broadcast_to(matrices, (*matrices.shape[:2], shape[-1])), of_head)


def attention_shape(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> tuple[int, ...]:
    if min(len(q), len(k), len(v)) < 2 or q[-1] != k[-1] or k[-2] != v[-2] or not q[-1]:
        raise ValueError(
            f"q, k and v must have the shapes (..., Lq, d), (..., Lk, d) and (..., Lk, dv), not {q}, {k} and {v}"
        )
    if max(q[-1], v[-1]) > WIDEST_HEAD:
        raise ValueError(f"the head size is {max(q[-1], v[-1])}, past the limit of {WIDEST_HEAD}")
    if k[-2] > MAX_KEYS_IN_ALL:
        raise ValueError(f"there are {k[-2]:,} keys, past the limit of {MAX_KEYS_IN_ALL:,}")

    def is_grouped(each: tuple[int, ...]) -> bool:
        return 1 < _heads(each) < _heads(q) and not _heads(q) % _heads(each)

    try:
        batch = np.broadcast_shapes(*((*each[:-3], 1) if is_grouped(each) else each[:-2] for each in (q, k, v)))
    except ValueError:
        raise ValueError(
            f"the leading axes of q {q}, k {k} and v {v} do not broadcast; "
            "for grouped queries, q's heads (axis -3) must be a multiple of k's and of v's"
        ) from None
    for name, each in (("q", q), ("k", k), ("v", v)):
        repeated = batch[:-1] + each[-3:] if is_grouped(each) else batch + each[-2:]
        arguments.check_size(f"{name}, repeated over the heads,", repeated)
    arguments.check_size("the result", shape := (*batch, q[-2], v[-1]))
    return shape
