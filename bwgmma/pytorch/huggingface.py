"""Our attention as one of transformers' implementations."""

import functools
from typing import Any

import torch  # pyright: ignore[reportMissingImports]

from bwgmma.pytorch.float_attention import quantized_attention
from bwgmma.pytorch.tensors import untraced

# What some models ask of their attention, and ours does not do.
REFUSED = {"softcap": "capped scores", "s_aux": "attention sinks", "head_mask": "a mask of heads", "cache": "paging"}


def register_attention(name: str = "bwgmma", **options: Any) -> str:
    """Makes `quantized_attention` the `attn_implementation` of this name in transformers, and returns the name.

    `options` are `backend`, `profile` and `block`.
    """
    import transformers  # pyright: ignore[reportMissingImports]

    if unknown := options.keys() - {"backend", "profile", "block"}:
        raise TypeError(f"register_attention takes backend, profile and block, not {min(unknown)}")
    quantized_attention(*torch.zeros(3, 0, 1), **options)  # Refuses now what the first call would.
    transformers.AttentionInterface.register(name, functools.partial(_attend, options))
    # Without a function of the same name, a model would pass no mask at all.
    transformers.AttentionMaskInterface.register(name, _mask)
    return name


def _mask(*args: Any, **kwargs: Any) -> Any:
    """Always the whole mask: left out, it would not say where the queries lie in a static cache."""
    from transformers.masking_utils import sdpa_mask  # pyright: ignore[reportMissingImports]

    return sdpa_mask(*args, **kwargs | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


@untraced
def _attend(
    options: dict[str, Any], module: Any, q: Any, k: Any, v: Any, attention_mask: Any = None, **given: Any
) -> tuple[Any, None]:
    for name, meaning in REFUSED.items():
        if given.get(name) is not None:
            raise ValueError(f"{type(module).__name__} asks for {meaning} ({name}), which bwgmma's attention lacks")
    if given.get("dropout"):
        raise ValueError("bwgmma's attention has no dropout: call eval(), or set the model's attention dropout to 0")
    (queries, keys), bias = (q.shape[-2], k.shape[-2]), given.get("position_bias")
    visible = None if attention_mask is None else attention_mask[..., :keys]
    if visible is None:
        is_causal = given.get("is_causal")
        if queries > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril()  # As torch aligns it.
    elif visible.is_floating_point():
        added, visible = visible, visible > torch.finfo(visible.dtype).min / 2
        added = added.masked_fill(~visible, 0)
        if added.requires_grad or added.any():
            bias = added if bias is None else bias + added
    sight = {} if visible is None else _without_mask_if_possible(visible, queries, keys)
    out = quantized_attention(q, k, v, scale=given.get("scaling"), bias=bias, **sight, **options)
    return out.transpose(1, 2).contiguous(), None


def _without_mask_if_possible(visible: Any, queries: int, keys: int) -> dict[str, Any]:
    """The tile skips the blocks that `causal` and `window` hide, but reads all that a mask does."""
    rows, columns = (torch.arange(each, device=visible.device) for each in (queries, keys))
    behind = rows[:, None] + (keys - queries) - columns
    seen = behind.expand(torch.broadcast_shapes(visible.shape, behind.shape)).masked_select(visible)
    if not len(seen) or seen.min() < 0:
        return {} if visible.all() else {"mask": visible}
    window = int(seen.max()) + 1
    is_all = (visible == ((behind >= 0) & (behind < window))).all()
    return {"causal": True, "window": window, "mask": None if is_all else visible}
