"""From a checkpoint to steps: the one description of both families."""

import dataclasses
import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bwgmma.language.architecture import Architecture
from bwgmma.language.checkpoint import Checkpoint
from bwgmma.language.steps import EMBEDDED, LOGITS, AddPositions, Attend, Network, Project, Quantize, Step
from bwgmma.language.weights import PADDING, Weights, gathered
from bwgmma.model.formats import BF16, E4M3, FP32
from bwgmma.model.linear import BLOCK, HALF_PAIR, PAIR, Pairing
from bwgmma.model.matrices import pad
from bwgmma.model.profiles import Product
from bwgmma.model.quantization import Norm
from bwgmma.model.tile.constants import FRAGMENT
from bwgmma.probabilities import softmax_scale
from bwgmma.progress import Progress

MARGIN = 1.125  # Rounding to E4M3 can raise an input by a sixteenth, and the rest errs by far less.


class Names(NamedTuple):
    embedding: str
    layer: str
    norms: tuple[str, str, str]  # Before attention, the MLP and the head.
    output: str
    down: str


GPT2 = Names("wte", "h", ("ln_1", "ln_2", "ln_f"), "attn.c_proj", "mlp.c_proj")
LLAMA = Names(
    "embed_tokens",
    "layers",
    ("input_layernorm", "post_attention_layernorm", "norm"),
    "self_attn.o_proj",
    "mlp.down_proj",
)


class Builder:
    """`notes` gathers what the user should know about the result."""

    def __init__(self, shape: Architecture, tensors: Checkpoint, recipe: str, positions: int) -> None:
        self._shape, self._tensors, self._recipe, self._positions = shape, tensors, recipe, positions
        self._is_gpt2 = shape.family == "gpt2"
        self._names = GPT2 if self._is_gpt2 else LLAMA
        self.notes: list[str] = []
        # Where each element of a head lies, so that every head starts on a fragment and RoPE finds its pairs.
        self._value_order = self._key_order = _padded(np.arange(shape.head_size), FRAGMENT)
        if shape.frequencies is not None:
            self._key_order = _paired(shape.head_size // 2)

    @cached_property
    def _angles(self) -> np.ndarray | None:
        """Made only once the first tensors have borne out the configuration."""
        if (frequencies := self._shape.frequencies) is None:
            return None
        turns = np.arange(self._positions)[:, None] * frequencies
        return gathered(np.hstack([each(turns).astype(BF16.dtype) for each in (np.cos, np.sin)]), self._key_order, 1)

    def network(self, product: Product, progress: Progress) -> Network:
        shape, tensors, names = self._shape, self._tensors, self._names
        # A tied pair is saved under either name, or under both.
        tables = [name for name in (names.embedding, "lm_head") if f"{name}.weight" in tensors]
        table, head = (tables[0], tables[-1]) if shape.is_tied and tables else (names.embedding, "lm_head")
        embedding = tensors.floats(f"{table}.weight", shape.vocabulary, shape.width)
        body: list[Step] = []
        if self._is_gpt2:
            rows = tensors.floats("wpe.weight", shape.positions, shape.width)[: self._positions]
            body.append(AddPositions(name="positions", layer=None, source=EMBEDDED, target="stream", table=rows))
        else:
            embedding = embedding.astype(BF16.dtype)
            if not np.isfinite(embedding).all():
                raise ValueError(f"the tensor {table}.weight holds values beyond the range of BF16")
        for layer in range(shape.layers):
            body += self._attention(layer, body[-1].target if body else EMBEDDED) + self._mlp(layer)
            progress.report(layer / shape.layers)
        weights = self._quantized(tensors.matrix(head, shape.vocabulary, shape.width))
        norm, parameters = self._norm(names.norms[2]), weights.codes.size
        ending = self._linear("head", None, "stream", LOGITS, norm, weights, parameters=parameters, result=FP32)
        self.notes += tensors.finish()
        return Network(embedding, tuple(body), *ending, product)

    @np.errstate(over="ignore")
    def _attention(self, layer: int, source: str) -> list[Step]:
        shape, at = self._shape, f"{self._names.layer}.{layer}."
        norm, parts = self._norm(at + self._names.norms[0]), self._qkv(at)
        # RoPE mixes two elements, and can raise one by sqrt(2).
        growth = 1 if self._angles is None else math.sqrt(2)
        units = [_unit(part, norm, each) for part, each in zip(parts, (growth, growth, 1), strict=True)]
        score_scale = shape.score_scales[layer] * units[0] * units[1]
        _require_fp32(at, all(2.0**FP32.min_exponent <= each <= FP32.largest for each in (*units, score_scale)))
        orders = self._key_order, self._key_order, self._value_order
        places = [_by_head(len(x.codes), shape.head_size, order) for x, order in zip(parts, orders, strict=True)]
        places[0] = _padded(places[0], PAIR)
        rotary: dict[str, Any] = {}
        if self._angles is not None:
            places[2] = _padded(places[2], PAIR)
            rotary = {"pairing": Pairing.ROTARY, "angles": self._angles, "rotated": len(places[0]) + len(places[1])}
        weights = Weights.stacked([x.over(unit).outputs(at) for x, unit, at in zip(parts, units, places, strict=True)])
        options = {"parameters": sum(part.codes.size for part in parts), "cached_from": len(places[0]), **rotary}
        attend = Attend(
            name="attention",
            layer=layer,
            source="queries",
            target="attended",
            heads=shape.heads,
            key_heads=shape.key_heads,
            head_size=shape.head_size,
            key_size=len(self._key_order),
            value_size=len(self._value_order),
            scale=softmax_scale(score_scale),
            window=shape.windows[layer],
        )
        inputs = shape.heads * shape.head_size
        spread = _by_head(inputs, shape.head_size, self._value_order)
        output = self._weights(at + self._names.output, shape.width, inputs, shape.output_bias, spread)
        output = dataclasses.replace(output, scales=output.scales * units[2])
        _require_fp32(at, bool(np.isfinite(weights.scales).all() and np.isfinite(output.scales).all()))
        joining = {"parameters": shape.width * inputs, "residual": source}
        return [
            *self._linear("qkv", layer, source, "queries", norm, weights, result=E4M3, **options),
            attend,
            *self._linear("output", layer, "attended", "midstream", None, output, **joining),
        ]

    def _qkv(self, at: str) -> list[Weights]:
        shape = self._shape
        if self._is_gpt2:
            joint = self._weights(at + "attn.c_attn", 3 * shape.width, shape.width, shape.qkv_bias)
            return [joint.outputs(places) for places in np.arange(3 * shape.width).reshape(3, -1)]
        return [
            self._weights(f"{at}self_attn.{letter}_proj", heads * shape.head_size, shape.width, shape.qkv_bias)
            for letter, heads in zip("qkv", (shape.heads, shape.key_heads, shape.key_heads), strict=True)
        ]

    def _mlp(self, layer: int) -> list[Step]:
        shape, at = self._shape, f"{self._names.layer}.{layer}."
        inner, names = shape.inner_width, ["c_fc"] if self._is_gpt2 else ["gate_proj", "up_proj"]
        up = Weights.stacked([self._weights(f"{at}mlp.{name}", inner, shape.width, shape.mlp_bias) for name in names])
        options: dict[str, Any] = {"parameters": up.codes.size, "activation": shape.activation}
        if not self._is_gpt2:
            up, options["pairing"] = up.outputs(_paired(inner)), Pairing.GATED
        down = self._weights(at + self._names.down, shape.width, inner, shape.mlp_bias)
        joining = {"parameters": down.codes.size, "residual": "midstream"}
        return [
            *self._linear("up", layer, "midstream", "inner", self._norm(at + self._names.norms[1]), up, **options),
            *self._linear("down", layer, "inner", "stream", None, down, **joining),
        ]

    def _linear(
        self, name: str, layer: int | None, source: str, target: str, norm: Norm | None, weights: Weights, **more: Any
    ) -> tuple[Quantize, Project]:
        inputs = weights.codes.shape[1]
        if self._recipe == "block128":
            weights = weights.in_blocks(-(-inputs // BLOCK))
        elif weights.blocks > 1 and not self.notes:
            self.notes.append("the checkpoint has scales for blocks of 128, so those layers run as block128")
        is_blocked, scales = weights.blocks > 1, weights.scales
        is_coarse = is_blocked and np.array_equal(np.repeat(scales[::BLOCK], BLOCK, axis=0)[: len(scales)], scales)
        quantize = Quantize(
            name=f"{'norm' if norm else 'quantize'} for {name}",
            layer=layer,
            source=source,
            target=f"codes for {name}",
            columns=inputs,
            norm=norm,
            group=BLOCK if is_blocked else None,
            is_shared=self._recipe == "tensor" and not is_blocked,
        )
        scales = np.ascontiguousarray(scales[:: BLOCK if is_coarse else 1].T)
        arrays = {"codes": weights.codes, "scales": scales, "is_coarse": is_coarse, "bias": weights.bias}
        return quantize, Project(name=name, layer=layer, source=quantize.target, target=target, **arrays, **more)

    def _norm(self, name: str) -> Norm:
        width = self._shape.width
        bias = self._tensors.floats(f"{name}.bias", width) if self._is_gpt2 else None
        return Norm(self._tensors.floats(f"{name}.weight", width), self._shape.epsilon, bias)

    def _quantized(self, matrix: np.ndarray | Weights) -> Weights:
        return matrix if isinstance(matrix, Weights) else Weights.quantized(matrix, self._recipe)

    def _weights(self, name: str, outputs: int, inputs: int, biased: bool, spread: np.ndarray | None = None) -> Weights:
        """`spread` gives the places of the inputs."""
        matrix = self._tensors.matrix(name, outputs, inputs, by_input=self._is_gpt2)
        if spread is not None and len(spread) != inputs:
            if not isinstance(matrix, Weights):
                matrix = gathered(matrix, spread, 1)
            elif matrix.blocks == 1:
                matrix = Weights(gathered(matrix.codes, spread, 1), matrix.scales)
            else:
                raise ValueError(f"{name} has scales for blocks, which need a head size that {FRAGMENT} divides")
        bias = self._tensors.floats(f"{name}.bias", outputs) if biased else None
        return dataclasses.replace(self._quantized(matrix), bias=bias)


def _require_fp32(layer: str, fits: bool) -> None:
    if not fits:
        raise ValueError(f"the attention weights of {layer[:-1]} are too large or too small for scales in FP32")


def _padded(places: np.ndarray, multiple: int) -> np.ndarray:
    return pad(places, multiple, fill=PADDING)


def _paired(half: int) -> np.ndarray:
    """32 places of the first half, their 32 partners in the second, and so on."""
    return _padded(np.arange(2 * half).reshape(2, half), HALF_PAIR).reshape(2, -1, HALF_PAIR).swapaxes(0, 1).ravel()


def _by_head(count: int, head_size: int, order: np.ndarray) -> np.ndarray:
    return np.where(order == PADDING, PADDING, np.arange(0, count, head_size)[:, None] + order).ravel()


def _unit(weights: Weights, norm: Norm, growth: float) -> float:
    """A power of two in which no result exceeds E4M3's range: before its weight, a norm's row is sqrt(width) long."""
    values = weights.values()
    bounds = math.sqrt(len(norm.weight)) * np.linalg.norm(values * norm.weight, axis=1)
    bounds += 0 if norm.bias is None else np.abs(values) @ np.abs(norm.bias)
    bounds += 0 if weights.bias is None else np.abs(weights.bias)
    return 2.0 ** math.frexp(MARGIN * growth * bounds.max() / E4M3.largest)[1]
