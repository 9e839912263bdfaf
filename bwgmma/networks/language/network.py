"""From a checkpoint to a network: the one description of both families."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bwgmma.api.quantized import spread
from bwgmma.api.softmax import softmax_scale
from bwgmma.model.formats import BF16, E4M3, FP32
from bwgmma.model.linear import BLOCK, PAIR, Linear, Pairing
from bwgmma.model.profiles import Product
from bwgmma.model.quantization import Norm
from bwgmma.model.vector_constants import ACTIVATIONS
from bwgmma.networks.language import outliers
from bwgmma.networks.language.architecture import Architecture
from bwgmma.networks.language.attention import AttentionBuilder
from bwgmma.networks.language.checkpoint import Checkpoint
from bwgmma.networks.language.embedding import TiedEmbedding, is_close
from bwgmma.networks.language.forward import NO_SUMS, Block, Heads, Network, Projection, Stage
from bwgmma.networks.language.places import paired
from bwgmma.networks.language.weights import Layer, Weights
from bwgmma.progress import Progress


class Names(NamedTuple):
    embedding: str
    layer: str
    norms: tuple[str, str, str]  # Before attention, the MLP and the head.
    output: str
    up: tuple[str, ...]
    down: str


GPT2 = Names("wte", "h", ("ln_1", "ln_2", "ln_f"), "attn.c_proj", ("mlp.c_fc",), "mlp.c_proj")
LLAMA = Names(
    "embed_tokens",
    "layers",
    ("input_layernorm", "post_attention_layernorm", "norm"),
    "self_attn.o_proj",
    ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down_proj",
)


class Builder:
    """`notes` gathers what the user should know about the result."""

    def __init__(self, shape: Architecture, tensors: Checkpoint, recipe: str, product: Product, positions: int) -> None:
        self._product = product
        self._shape, self._tensors, self._recipe, self._positions = shape, tensors, recipe, positions
        self._is_gpt2 = shape.family == "gpt2"
        self._names = GPT2 if self._is_gpt2 else LLAMA
        self._attention_builder = AttentionBuilder(shape, recipe, positions)
        self.notes: list[str] = []

    def network(self, progress: Progress) -> Network:
        shape, tensors, names = self._shape, self._tensors, self._names
        # A tied pair is saved under either name, or under both.
        tables = [name for name in (names.embedding, "lm_head") if tensors.has_weight(name)]
        table, head = (tables[0], tables[-1]) if shape.is_tied and tables else (names.embedding, "lm_head")
        embedding = tensors.floats(f"{table}.weight", shape.vocabulary, shape.width)
        positions = None
        if self._is_gpt2:
            positions = tensors.floats("wpe.weight", shape.positions, shape.width)[: self._positions]
        else:
            embedding = embedding.astype(BF16.dtype)
            if not np.isfinite(embedding).all():
                raise ValueError(f"the tensor {table}.weight holds values beyond the range of BF16")
        blocks: list[Block] = []
        for layer in progress.shares([1] * shape.layers):
            with _within_fp32(f"{names.layer}.{layer}"):
                blocks.append(Block(*self._attention(layer), *self._mlp(layer)))
        with _within_fp32(head):
            stored, norm = tensors.layer(head, shape.vocabulary, shape.width), self._norm(names.norms[2])
            last, tied = self._head(stored, norm), None
            if shape.is_tied:
                tied = self._as_embedding(last, outliers.norm_factors(norm, [stored]))
                embedding, tied = (rows, tied) if is_close(rows := tied.table(), embedding) else (embedding, None)
        self.notes += tensors.finish()
        return Network(embedding, positions, tuple(blocks), last, self._product, tied)

    def _as_embedding(self, head: Stage, factors: np.ndarray) -> TiedEmbedding:
        """The head's rows, with its mean row added and the factors of its columns undone."""
        *shared, (_, codes, layer, *_) = head.projections
        assert layer.b_scales is not None
        scales, mean = layer.b_scales, None
        if layer.is_coarse:
            scales = np.ascontiguousarray(np.repeat(scales, BLOCK, axis=1)[:, : len(codes)])
        for _, row, its_layer, *_ in shared:
            assert its_layer.b_scales is not None
            mean = Weights(row[:1].view(E4M3.dtype), its_layer.b_scales[:, :1].T).dequantize()[0] / factors
        return TiedEmbedding(codes, scales, 1 / factors, mean, FP32 if self._is_gpt2 else BF16)

    def _attention(self, layer: int) -> tuple[Stage, Heads, Stage]:
        shape, at = self._shape, f"{self._names.layer}.{layer}."
        norm, (q, k, v) = self._norm(at + self._names.norms[0]), self._qkv(at)
        output = self._layer(at + self._names.output, shape.width, shape.heads * shape.head_size, shape.output_bias)
        weights = self._attention_builder.weights(norm, q, k, v, output)
        if not 2.0**FP32.min_exponent <= (scale := shape.score_scales[layer] * weights.score_unit) <= FP32.largest:
            raise OverflowError
        sizes = shape.heads, shape.key_heads, shape.head_size, weights.key_size, weights.value_size
        products = {name: (each, options | {"result": E4M3}) for name, (each, options) in weights.products.items()}
        return (
            self._stage("qkv", weights.norm, products),
            Heads(*sizes, softmax_scale(scale), shape.windows[layer]),
            self._stage("output", None, {"output": (weights.output, {"parameters": output.values.size})}),
        )

    def _qkv(self, at: str) -> list[Layer]:
        shape, width = self._shape, self._shape.width
        if self._is_gpt2:
            joint = self._layer(at + "attn.c_attn", 3 * width, width, shape.qkv_bias)
            return [joint.outputs(slice(first, first + width)) for first in range(0, 3 * width, width)]
        return [
            self._layer(f"{at}self_attn.{letter}_proj", heads * shape.head_size, width, shape.qkv_bias)
            for letter, heads in zip("qkv", (shape.heads, shape.key_heads, shape.key_heads), strict=True)
        ]

    def _mlp(self, layer: int) -> tuple[Stage, Stage]:
        shape, names, at = self._shape, self._names, f"{self._names.layer}.{layer}."
        ups = [self._layer(at + name, shape.inner_width, shape.width, shape.mlp_bias) for name in names.up]
        down = self._layer(at + names.down, shape.width, shape.inner_width, shape.mlp_bias)
        norm, is_gated = self._norm(at + names.norms[1]), len(ups) == 2
        if is_gated or shape.activation == ACTIVATIONS["relu"]:
            ups[-1], down = outliers.even_inner(ups[-1], down, norm)
        norm, ups = outliers.even_norm(norm, ups)
        up_weights = Weights.stacked([each.quantized(self._recipe) for each in ups])
        options: dict[str, Any] = {"parameters": up_weights.codes.size, "activation": shape.activation}
        if is_gated:
            up_weights = up_weights.outputs(paired(np.arange(2 * shape.inner_width)))
            options["pairing"] = Pairing.GATED
        return (
            self._stage("up", norm, {"up": (up_weights, options)}),
            self._stage("down", None, {"down": (down.quantized(self._recipe), {})}),
        )

    def _head(self, stored: Layer, norm: Norm) -> Stage:
        """The head's rows may have much in common, which adds one large number to all of a token's logits.

        Rounded anew in each row it would be noise. So the mean row has a product of its own, which the head adds.
        """
        norm, [head] = outliers.even_norm(norm, [stored])
        if head.scales is not None or not outliers.has_large_mean(stored):  # An FP8 head is rounded already.
            return self._stage("head", norm, {"head": (head.quantized(self._recipe), {"result": FP32})})
        mean = Layer(head.values.mean(axis=0, dtype=np.float64).astype(np.float32)[None]).quantized(self._recipe)
        rest = Layer(head.values - mean.dequantize()).quantized(self._recipe)
        shared = mean.outputs(np.zeros(PAIR, int)), {"parameters": 0}
        return self._stage("head", norm, {"mean of head": shared, "head": (rest, {"result": FP32})})

    def _stage(self, name: str, norm: Norm | None, products: dict[str, tuple[Weights, dict[str, Any]]]) -> Stage:
        """The layers that read one input, each with the options of `_projection`."""
        readers = [weights for weights, _ in products.values()]
        columns = readers[0].codes.shape[1]
        is_blocked = columns > BLOCK and (self._recipe == "block128" or any(each.groups > 1 for each in readers))
        if is_blocked and self._recipe != "block128" and not self.notes:
            self.notes.append("the checkpoint has scales for blocks of 128, so those layers run as block128")
        if norm:
            _require_finite(norm.weight, norm.bias)
        groups = -(-columns // BLOCK) if is_blocked else 1
        projections = tuple(
            self._projection(each, weights.in_groups(groups), **options)
            for each, (weights, options) in products.items()
        )
        return Stage(
            name, norm, BLOCK if is_blocked else None, self._recipe == "tensor" and not is_blocked, projections
        )

    def _projection(
        self, name: str, weights: Weights, parameters: int | None = None, cached_from: int | None = None, **fields: Any
    ) -> Projection:
        """`fields` are `Linear`'s."""
        _require_finite(scales := weights.scales, weights.bias)
        is_coarse = weights.groups > 1 and bool((spread(scales[::BLOCK], scales.shape) == scales).all())
        fields |= {"b_scales": np.ascontiguousarray(scales[:: BLOCK if is_coarse else 1].T), "is_coarse": is_coarse}
        fields.setdefault("result", BF16)
        layer = Linear(NO_SUMS, self._product, bias=weights.bias, **fields)
        codes = weights.codes.view(np.uint8)
        return Projection(name, codes, layer, codes.size if parameters is None else parameters, cached_from)

    def _norm(self, name: str) -> Norm:
        width = self._shape.width
        bias = self._tensors.floats(f"{name}.bias", width) if self._is_gpt2 else None
        return Norm(self._tensors.floats(f"{name}.weight", width), self._shape.epsilon, bias)

    def _layer(self, name: str, outputs: int, inputs: int, is_biased: bool) -> Layer:
        layer = self._tensors.layer(name, outputs, inputs, by_input=self._is_gpt2)
        return dataclasses.replace(layer, bias=self._tensors.floats(f"{name}.bias", outputs)) if is_biased else layer


def _require_finite(*arrays: np.ndarray | None) -> None:
    if not all(each is None or np.isfinite(each).all() for each in arrays):
        raise OverflowError


@contextlib.contextmanager
def _within_fp32(name: str) -> Iterator[None]:
    """Arithmetic on the weights may overflow quietly, since every result is checked."""
    try:
        with np.errstate(all="ignore"):
            yield
    except OverflowError:
        raise ValueError(f"the weights of {name} are too large or too small for scales in FP32") from None
