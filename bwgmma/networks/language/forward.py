"""A language model with its weights in FP8, and its forward pass as a graph. A buffer has a row for each token."""

import dataclasses
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from bwgmma.graph.buffers import Follows, new_buffer, table
from bwgmma.graph.graph import Graph
from bwgmma.model.attention import Attention
from bwgmma.model.convert import Conversion
from bwgmma.model.formats import BF16, E4M3, Format
from bwgmma.model.linear import PAIR, Linear
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import Product
from bwgmma.model.quantization import Norm, Quantization
from bwgmma.networks.language.embedding import TiedEmbedding

KEYS_AT_ONCE = 128
NO_SUMS = np.zeros((0, 0), np.float32)  # The source of a layer that has no tokens yet.


class Projection(NamedTuple):
    """`layer` lacks only what depends on the tokens. Its `angles` have a row for each position."""

    name: str
    codes: np.ndarray  # uint8 [N, K]
    layer: Linear
    parameters: int  # The weights that are not padding.
    cached_from: int | None = None  # The columns from here on join the cache.


class Stage(NamedTuple):
    """Rows are normed and quantised, and then go through each projection."""

    name: str
    norm: Norm | None
    group: int | None
    is_shared: bool
    projections: tuple[Projection, ...]

    @property
    def is_rowwise(self) -> bool:
        return not (self.group or self.is_shared)


class Heads(NamedTuple):
    """Causal attention, with so many heads of queries and of keys. A row of its cache has K, and then V."""

    queries: int
    keys: int
    size: int
    key_size: int  # With its padding, like the next.
    value_size: int
    scale: float
    window: int | None  # The keys that a query sees, with its own.


class Block(NamedTuple):
    qkv: Stage
    heads: Heads
    output: Stage
    up: Stage
    down: Stage


@dataclass(frozen=True)
class Network:
    embedding: np.ndarray  # [vocabulary, width], in BF16 unless positions are added.
    positions: np.ndarray | None  # float32 [positions, width]
    blocks: tuple[Block, ...]
    head: Stage  # Each projection adds the result of the one before, and the last gives the logits.
    product: Product
    tied: TiedEmbedding | None = None  # Then `embedding` is its table.


class Sequence:
    """The graphs of one text of up to `capacity` tokens. They share its caches."""

    def __init__(self, network: Network, capacity: int) -> None:
        self._network, self._capacity = network, capacity
        self._tables: dict[int, Any] = {}  # By the identity of their values.
        self.caches: dict[int | None, Any] = {}

    def graph(self, tokens: int, wanted: int, positions: range = range(1)) -> Graph:
        """From so many rows of the embedding to the logits of the last `wanted`. The first is at the run's position."""
        embedding, graph = self._network.embedding, Graph("logits", positions)
        graph.inputs.append(new_buffer("embedded", (tokens, embedding.shape[1]), embedding.dtype))
        graph.outputs.append(self.head(graph, self.layers(graph, graph.inputs[0])[-wanted:]))
        return graph

    def layers(self, graph: Graph, stream: Any) -> Any:
        """Adds all that comes between the embedding's rows and the head."""
        network, tokens = self._network, len(stream)
        if network.positions is not None:
            [stream] = graph.add("positions", Linear(stream, c=self._rows(network.positions, tokens), result=BF16))
        for layer, block in enumerate(network.blocks):
            queries = self._stage(graph, layer, block.qkv, stream)
            # A mean of V's codes fits E4M3 as they do, so a scale for each row would gain little.
            attended = self._attend(graph, layer, block.heads, queries, E4M3 if block.output.is_rowwise else BF16)
            stream = self._stage(graph, layer, block.output, attended, stream)
            stream = self._stage(graph, layer, block.down, self._stage(graph, layer, block.up, stream), stream)
        return stream

    def head(self, graph: Graph, stream: Any) -> Any:
        return self._stage(graph, None, self._network.head, stream)

    def _stage(self, graph: Graph, layer: int | None, stage: Stage, x: Any, addend: Any = None) -> Any:
        """Returns the last projection's result, without what it puts into the cache."""
        x = x[:, : stage.projections[0].codes.shape[1]]
        codes, scales = (x, None) if x.dtype == E4M3.dtype else _quantized(graph, layer, stage, x)
        for name, weights, job, parameters, cached_from in stage.projections:
            source = Matrices(codes.view(np.uint8)[None], weights.T[None])
            angles = None if job.angles is None else self._rows(job.angles, len(x))
            job = dataclasses.replace(job, source=source, a_scales=scales, c=addend, angles=angles)
            results = () if cached_from is None else self._queries_and_cache(layer, job.shape, cached_from)
            x = graph.add(name, job, *results, layer=layer, useful=Fraction(parameters, weights.size))[0]
            addend = x if stage is self._network.head else addend
        return x

    def _queries_and_cache(self, layer: int | None, shape: tuple[int, int], cached_from: int) -> list[Any]:
        if layer not in self.caches:
            cache_shape = self._capacity, shape[1] - cached_from
            self.caches[layer] = new_buffer(f"cache {layer}", cache_shape, E4M3.dtype, is_lasting=True)
        new_rows = self.caches[layer][: shape[0]].following(Follows.START)
        return [new_buffer("queries", (shape[0], cached_from), E4M3.dtype), new_rows] if cached_from else [new_rows]

    def _attend(self, graph: Graph, layer: int, heads: Heads, queries: Any, fmt: Format) -> Any:
        cache = self.caches[layer][: len(queries)].view(np.uint8).following(Follows.END)
        q = queries.view(np.uint8).by_head(heads.queries, heads.key_size)
        k = cache.by_head(heads.keys, heads.key_size)
        v = cache[:, heads.keys * heads.key_size :].by_head(heads.keys, heads.value_size)
        products = self._network.product, self._network.product
        job = Attention(q, k, v, None, 0, heads.scale, KEYS_AT_ONCE, *products, window=heads.window or 0)
        attended = new_buffer("attention", (len(queries), heads.queries * heads.value_size), fmt.dtype)
        useful = Fraction(2 * heads.size, heads.key_size + heads.value_size)
        graph.add("attention", job, attended.by_head(heads.queries, heads.value_size), layer=layer, useful=useful)
        return attended

    def _rows(self, values: np.ndarray, tokens: int) -> Any:
        """Those of a table for the run's tokens."""
        if id(values) not in self._tables:
            self._tables[id(values)] = table("by position", values[: self._capacity])
        return self._tables[id(values)][:tokens].following(Follows.START)


def _quantized(graph: Graph, layer: int | None, stage: Stage, x: Any) -> tuple[Any, ...]:
    if (norm := stage.norm) and norm.bias is None and stage.is_rowwise:
        norm = dataclasses.replace(norm, squared_at_once=PAIR)
    quantization = Quantization(x, Conversion(E4M3), stage.group, stage.is_shared, norm)
    return graph.add(f"{'norm' if norm else 'quantize'} for {stage.name}", quantization, layer=layer)


def graphs_to_generate(network: Network, prompt: int, new_tokens: int) -> list[Graph]:
    """The prompt's graph, and unless it gives the only new token, the one that serves all further tokens."""
    sequence, later = Sequence(network, prompt + new_tokens - 1), range(prompt, prompt + new_tokens - 1)
    return [sequence.graph(prompt, 1), *([sequence.graph(1, 1, later)] if later else [])]
