"""Attention for tensors of any float type, which it quantises itself."""

from typing import Any

import numpy as np
import torch  # pyright: ignore[reportMissingImports]

from bwgmma.api.attention import attention, attention_shape, scale_times_power
from bwgmma.api.convert import convert
from bwgmma.api.softmax import softmax_scale
from bwgmma.api.visibility import Visibility, zeroed
from bwgmma.model.formats import E4M3
from bwgmma.pytorch import macs
from bwgmma.pytorch.gradients import as_rounded, wants_gradient, widened, with_gradient_of
from bwgmma.pytorch.operands import exponents_to_fit, largest
from bwgmma.pytorch.tensors import inward, to_numpy, to_torch, untraced


@untraced
def quantized_attention(q: Any, k: Any, v: Any, *, scale: Any = None, **options: Any) -> Any:
    """`attention` for tensors of any float type, quantised to E4M3 sample by sample. The result has v's dtype.

    With `causal`, the last query sees the last key; torch's `is_causal` pairs the first with the first, which differs
    unless there are as many queries as keys.
    """
    bias, dtype = options.get("bias"), v.dtype
    view = visibility(q.shape, k.shape, v.shape, options)
    settings = {name: inward(each) for name, each in options.items()}
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    factor = softmax_scale(float(inward(scale)))

    # Axis -3 has the heads of one sample, unless it is the only leading axis.
    leading = view.shape[:-2]
    samples = leading[:-1] or leading
    q, k, v = (widened(each) for each in (q, k, v))
    q = q.expand(*leading, -1, -1)
    k, v = (_for_each_sample(each, leading) for each in (k, v))
    out = np.zeros((*view.shape[:-1], v.shape[-1]))
    seen = [np.zeros(each.shape) for each in (q, k, v)] if wants_gradient(q, k, v, bias, scale) else None
    arrays = [to_numpy(each) for each in (q, k, v)]
    for sample in np.ndindex(samples):
        own = {
            "mask": None if view.mask is None else view.mask[sample],
            "bias": None if view.bias is None else np.broadcast_to(view.bias, view.shape)[sample],
        }
        out[sample], rounded = _attend([each[sample] for each in arrays], factor, settings | own)
        for whole, part in zip(seen or (), rounded, strict=False):
            whole[sample] = part
    macs.record(on_bwgmma=macs.attention_macs(out.shape, k.shape))

    result = to_torch(out).to(q.device, dtype)
    if seen is None:
        return result
    common = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    q, k, v = (as_rounded(*pair).to(common) for pair in zip((q, k, v), seen, strict=True))
    added = bias if isinstance(bias, torch.Tensor) else to_torch(np.asarray(0.0 if bias is None else view.bias))
    return with_gradient_of(attention_formula(q, k, v, scale, view, widened(added).to(q)), result)


def _for_each_sample(x: Any, leading: tuple[int, ...]) -> Any:
    if len(leading) < 2:
        return _for_each_query_head(x, leading).expand(*leading, -1, -1)
    return x.expand(*leading[:-1], x.shape[-3] if x.ndim > 2 else 1, -1, -1)


def _attend(operands: list[np.ndarray], scale: float, options: dict[str, Any]) -> tuple[np.ndarray, list[np.ndarray]]:
    """One sample's result, and the q, k and v that it saw.

    Each channel of K and of V has a power-of-two scale. Q takes over K's, and the result V's.
    """
    q, k, v = (each.astype(np.float64) for each in operands)
    view = visibility(q.shape, k.shape, v.shape, options)
    q, k, v = view.without_hidden(q, k, v)

    def by_query_head(x: np.ndarray) -> np.ndarray:
        return x if x.ndim < 3 else x.repeat(len(q) // max(len(x), 1), axis=0)

    with np.errstate(all="ignore"):
        k = _centred(k, view)
        k_sizes = largest(k, -2)
        # A channel of zeros adds nothing to the scores, so it has no say in Q's scale.
        is_used = by_query_head(k_sizes > 0)
        k_exponents, v_exponents = (exponents_to_fit(each, E4M3.largest) for each in (k_sizes, largest(v, -2)))
        moved = np.ldexp(q, by_query_head(k_exponents)) * is_used
        q_exponent = exponents_to_fit(largest(moved, tuple(range(q.ndim))), E4M3.largest).item()
        codes = [convert(np.ldexp(x, -each)) for x, each in ((moved, q_exponent), (k, k_exponents), (v, v_exponents))]
        out = attention(codes[0], codes[1], codes[2], scale=scale_times_power(scale, q_exponent), **options)

        exponents = (q_exponent - by_query_head(k_exponents), k_exponents, v_exponents)
        seen = [np.ldexp(x.astype(np.float64), each) for x, each in zip(codes, exponents, strict=True)]
        # K's gradient needs Q also where a small channel of K pushed Q's codes out of their normal range.
        seen[0] = np.where(np.abs(codes[0].astype(np.float32)) < 2.0**E4M3.min_exponent, q, seen[0])
        return np.ldexp(out.astype(np.float64), by_query_head(v_exponents)), seen


def _centred(k: np.ndarray, view: Visibility) -> np.ndarray:
    """Without the keys' mean in channels where it outweighs their spread, as a large bias does. Softmax ignores it."""
    counts = zeroed(np.ones(k.shape, bool), view.seen_keys) & np.isfinite(k)
    count = np.maximum(counts.sum(axis=-2, keepdims=True), 1)
    mean = k.sum(axis=-2, keepdims=True, where=counts) / count
    variance = np.square(k - mean).sum(axis=-2, keepdims=True, where=counts) / count
    return np.where(counts & (np.square(mean) > variance), k - mean, k)


def visibility(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], options: dict[str, Any]) -> Visibility:
    mask, window, bias = (inward(options.get(name)) for name in ("mask", "window", "bias"))
    shape = attention_shape(tuple(q), tuple(k), tuple(v))
    return Visibility.of(shape, k[-2], options.get("causal", False), mask, window, bias)


def attention_formula(q: Any, k: Any, v: Any, scale: Any, view: Visibility, bias: Any) -> Any:
    """Attention in torch, for its gradients."""
    k, v = (_for_each_query_head(each, view.shape[:-2]) for each in (k, v))
    visible, seen = (
        to_torch(np.asarray(each)).to(q.device)
        for each in (view.pairs(tuple(slice(0, size) for size in view.shape)), view.seen_keys[..., None])
    )
    scores = scale * q @ torch.where(seen, k, 0).mT + bias
    weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible
    return weights @ torch.where(seen, v, 0)


def _for_each_query_head(x: Any, leading: tuple[int, ...]) -> Any:
    is_grouped = x.ndim > 2 and 1 < x.shape[-3] < leading[-1]
    return x.repeat_interleave(leading[-1] // x.shape[-3], -3) if is_grouped else x
