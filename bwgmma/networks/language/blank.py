"""A network that has the shapes of an architecture and no weights, which is enough to count its cycles."""

from typing import Any

import numpy as np

from bwgmma.model.formats import BF16, E4M3, FP32
from bwgmma.model.linear import BLOCK, PAIR, Linear, Pairing
from bwgmma.model.profiles import Product
from bwgmma.model.quantization import Norm
from bwgmma.networks.language.architecture import Architecture
from bwgmma.networks.language.attention import element_orders
from bwgmma.networks.language.forward import NO_SUMS, Block, Heads, Network, Projection, Stage


def blank_network(shape: Architecture, recipe: str, product: Product, positions: int) -> Network:
    """It lacks the jobs that only some weights need: those for a head's mean row, and for a large bias of K."""
    is_gpt2, width, inner = shape.family == "gpt2", shape.width, shape.inner_width
    key_size, value_size = map(len, element_orders(shape))
    queries, keys, values = (
        _whole_pairs(shape.heads * key_size),
        shape.key_heads * key_size,
        shape.key_heads * value_size,
    )
    qkv: dict[str, Any] = {"result": E4M3, "cached_from": queries}
    up: dict[str, Any] = {"activation": shape.activation}
    if not is_gpt2:
        values, up["pairing"] = _whole_pairs(values), Pairing.GATED
        qkv |= {"pairing": Pairing.ROTARY, "angles": _zeros(BF16.dtype, positions, key_size), "rotated": queries + keys}

    def stage(name: str, n: int, k: int, parameters: int, has_norm: bool, has_bias: bool, **options: Any) -> Stage:
        blocks = -(-k // BLOCK) if recipe == "block128" else 1
        is_coarse, cached_from = blocks > 1 and "pairing" not in options, options.pop("cached_from", None)
        options |= {"b_scales": _zeros(np.float32, blocks, -(-n // BLOCK) if is_coarse else n), "is_coarse": is_coarse}
        options.setdefault("result", BF16)
        layer = Linear(NO_SUMS, product, bias=_zeros(np.float32, n) if has_bias else None, **options)
        norm = Norm(_zeros(np.float32, k), shape.epsilon, _zeros(np.float32, k) if is_gpt2 else None)
        projection = Projection(name, _zeros(np.uint8, n, k), layer, parameters, cached_from)
        return Stage(name, norm if has_norm else None, BLOCK if blocks > 1 else None, recipe == "tensor", (projection,))

    def block(window: int | None) -> Block:
        attended, ups = shape.heads * shape.head_size, inner if is_gpt2 else 2 * inner
        in_qkv = width * (attended + 2 * shape.key_heads * shape.head_size)
        return Block(
            stage("qkv", queries + keys + values, width, in_qkv, True, shape.qkv_bias, **qkv),
            Heads(shape.heads, shape.key_heads, shape.head_size, key_size, value_size, 1.0, window),
            stage(
                "output", width, shape.heads * value_size, width * attended, False, shape.output_bias or shape.qkv_bias
            ),
            stage("up", ups if is_gpt2 else _whole_pairs(ups), width, ups * width, True, shape.mlp_bias, **up),
            stage("down", width, inner, width * inner, False, shape.mlp_bias),
        )

    head = stage("head", shape.vocabulary, width, shape.vocabulary * width, True, False, result=FP32)
    embedding = _zeros(np.float32 if is_gpt2 else BF16.dtype, shape.vocabulary, width)
    table = _zeros(np.float32, positions, width) if is_gpt2 else None
    return Network(embedding, table, tuple(map(block, shape.windows)), head, product)


def _whole_pairs(columns: int) -> int:
    return -(-columns // PAIR) * PAIR


def _zeros(dtype: Any, *shape: int) -> np.ndarray:
    """An array of its own, in row-major order, that takes memory for only one column."""
    return np.broadcast_to(np.zeros((shape[0], *[1] * (len(shape) - 1)), dtype), shape)
