"""An attention layer's weights as the tile takes them: Q, K and V come out in E4M3, with scales fixed at load."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from bwgmma.api.quantized import spread
from bwgmma.model.formats import BF16, E4M3, FP32
from bwgmma.model.linear import PAIR, Pairing
from bwgmma.model.quantization import Norm
from bwgmma.model.tile.constants import FRAGMENT
from bwgmma.networks.language import key_bias, outliers
from bwgmma.networks.language.architecture import Architecture
from bwgmma.networks.language.places import PADDING, by_head, gathered, padded, paired
from bwgmma.networks.language.weights import Layer, Weights

MARGIN = 1.125  # Rounding to E4M3 can raise an input by a sixteenth, and the rest errs by far less.


class AttentionWeights(NamedTuple):
    norm: Norm
    products: dict[str, tuple[Weights, dict[str, Any]]]  # Those that make Q, K and V, each with its options.
    output: Weights
    key_size: int  # With its padding, like the next.
    value_size: int
    score_unit: float  # What a product of Q's and K's codes counts in.


def element_orders(shape: Architecture) -> tuple[np.ndarray, np.ndarray]:
    """Where a head's elements lie in K and in V, so that every head starts on a fragment and RoPE finds its pairs."""
    elements = np.arange(shape.head_size)
    return padded(elements, FRAGMENT) if shape.frequencies is None else paired(elements), padded(elements, FRAGMENT)


class AttentionBuilder:
    """It serves all layers of a network, which share RoPE's tables."""

    def __init__(self, shape: Architecture, recipe: str, positions: int) -> None:
        self._shape, self._recipe, self._positions = shape, recipe, positions
        self._tables: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}
        self._key_order, self._value_order = element_orders(shape)

    def weights(self, norm: Norm, q: Layer, k: Layer, v: Layer, output: Layer) -> AttentionWeights:
        """Raises OverflowError if a scale leaves FP32's range."""
        shape = self._shape
        v, output = self._without_value_bias(v, output)
        v, output = outliers.even_values(v, output, norm, shape)
        if shape.frequencies is None:  # The bias adds the same to all of a query's scores, which softmax cancels.
            k = dataclasses.replace(k, bias=None)
        pairs = key_bias.large_pairs(q, k, norm, shape, len(self._key_order))
        extra: list[Layer] = []  # The part of Q that meets K's large bias, if it has one.
        if len(pairs):
            times_bias, k = key_bias.split(q, k, pairs, shape)
            extra.append(times_bias)
        q, k = outliers.even_scores(q, k, norm, shape)
        norm, (q, k, v, *extra) = outliers.even_norm(norm, [q, k, v, *extra])

        keys, key_unit = self._keys(k, norm, len(pairs))
        queries, query_unit = self._queries(q, extra, norm, len(pairs), key_unit)
        values, value_unit = self._values(v, norm)
        key_size = len(keys.codes) // shape.key_heads
        if len(pairs):  # Q and K have different tables, so each needs a job.
            for_queries, for_keys = self._rotary(pairs, len(queries.codes), len(keys.codes))
            products = {
                "kv": (Weights.stacked([keys, values]), {"parameters": 2 * k.values.size, "cached_from": 0} | for_keys),
                "q": (queries, {"parameters": q.values.size} | for_queries),
            }
        else:
            fields = {"parameters": q.values.size + 2 * k.values.size, "cached_from": len(queries.codes)}
            fields |= self._rotary(pairs, len(queries.codes) + len(keys.codes), 0)[0]
            products = {"qkv": (Weights.stacked([queries, keys, values]), fields)}

        rounded = output.inputs(by_head(shape.heads, shape.head_size, self._value_order).ravel())
        rounded = rounded.quantized(self._recipe)
        rounded = rounded.replace(scales=rounded.scales * value_unit)
        return AttentionWeights(norm, products, rounded, key_size, len(self._value_order), query_unit * key_unit)

    def _without_value_bias(self, v: Layer, output: Layer) -> tuple[Layer, Layer]:
        """Probabilities add up to 1, so the bias can join the output's, which is never rounded to E4M3."""
        if v.bias is None:
            return v, output
        bias = output.values @ outliers.for_each_query_head(v.bias, self._shape).astype(np.float64)
        bias = bias if output.bias is None else bias + output.bias
        return dataclasses.replace(v, bias=None), dataclasses.replace(output, bias=bias.astype(np.float32))

    def _keys(self, k: Layer, norm: Norm, pairs: int) -> tuple[Weights, float]:
        shape, keys = self._shape, k.quantized(self._recipe)
        unit = _unit(keys, norm, self._growth)
        inputs = key_bias.key_inputs(pairs) if pairs else np.zeros(0)
        order = np.concatenate([self._key_order, np.full(len(inputs), PADDING)])
        keys = keys.over(unit).outputs(by_head(shape.key_heads, shape.head_size, order).ravel())
        if keys.bias is not None:
            keys.bias.reshape(shape.key_heads, -1)[:, len(self._key_order) :] = inputs
        return keys, unit

    def _queries(self, q: Layer, extra: list[Layer], norm: Norm, pairs: int, key_unit: float) -> tuple[Weights, float]:
        shape = self._shape
        parts, places = [q.quantized(self._recipe)], [by_head(shape.heads, shape.head_size, self._key_order)]
        for layer in extra:
            parts.append(layer.quantized(self._recipe).over(key_bias.KEY_GAIN * key_unit))
            places.append(by_head(shape.heads, 2 * pairs, key_bias.query_order(pairs), first=len(q.values)))
        queries = Weights.stacked(parts)
        unit = _unit(queries, norm, self._growth)
        return queries.over(unit).outputs(padded(np.hstack(places).ravel(), PAIR)), unit

    def _values(self, v: Layer, norm: Norm) -> tuple[Weights, float]:
        shape, values = self._shape, v.quantized(self._recipe)
        unit, places = _unit(values, norm, 1), by_head(shape.key_heads, shape.head_size, self._value_order).ravel()
        return values.over(unit).outputs(places if shape.frequencies is None else padded(places, PAIR)), unit

    @property
    def _growth(self) -> float:
        """RoPE mixes two elements, and can raise one by sqrt(2)."""
        return 1 if self._shape.frequencies is None else math.sqrt(2)

    def _rotary(self, pairs: np.ndarray, *rotated: int) -> list[dict[str, Any]]:
        """The fields of `Linear` that turn so many columns by Q's table, and so many by K's."""
        if (frequencies := self._shape.frequencies) is None:
            return [{}, {}]
        if (key := tuple(pairs.tolist())) not in self._tables:
            turns = np.arange(self._positions)[:, None] * frequencies
            own = gathered(np.hstack([np.cos(turns), np.sin(turns)]).astype(BF16.dtype), self._key_order, 1)
            extra = key_bias.tables(turns[:, pairs]) if key else ()
            self._tables[key] = (np.hstack([own, extra[0]]), np.hstack([own, extra[1]])) if extra else (own, own)
        tables = zip(self._tables[key], rotated, strict=True)
        return [{"pairing": Pairing.ROTARY, "angles": table, "rotated": columns} for table, columns in tables]


def _unit(weights: Weights, norm: Norm, growth: float) -> float:
    """A power of two in which no result exceeds E4M3's range: before its weight, a norm's row is sqrt(width) long."""
    values = weights.codes.astype(np.float64) * spread(weights.scales, weights.codes.shape)
    bounds = math.sqrt(len(norm.weight)) * np.linalg.norm(values * norm.weight, axis=1)
    bounds += 0 if norm.bias is None else np.abs(values) @ np.abs(norm.bias)
    bounds += 0 if weights.bias is None else np.abs(weights.bias)
    unit = 2.0 ** math.frexp(MARGIN * growth * bounds.max() / E4M3.largest)[1]
    if not 2.0**FP32.min_exponent <= unit <= FP32.largest:
        raise OverflowError
    return unit
