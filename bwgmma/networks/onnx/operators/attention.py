"""Attention. It is one job if Q, K and V are products of a norm's rows, since their scales can then be fixed at load.

Otherwise nothing bounds them, and it runs as two products and a softmax, with scales that the tile finds as it goes.
"""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from bwgmma.api.attention import MAX_KEYS_IN_ALL, WIDEST_HEAD
from bwgmma.graph.buffers import new_buffer
from bwgmma.graph.rows import add_term
from bwgmma.model.attention import Attention, Bias
from bwgmma.model.formats import BF16, E4M3, FP32
from bwgmma.model.matrices import pad
from bwgmma.model.tile.constants import FRAGMENT
from bwgmma.networks.onnx.builder import Builder, Codes
from bwgmma.networks.onnx.epilogue import take_epilogue
from bwgmma.networks.onnx.nodes import Node, Refusal, is_float
from bwgmma.networks.onnx.operators.masks import compact
from bwgmma.networks.onnx.operators.products import Projection, is_linear, layer, units_for
from bwgmma.networks.onnx.values import Input, Mask, Tensor, Value, broadcast, fits, loops_of, moved

KEYS_AT_ONCE = 128


class Heads(NamedTuple):
    """Q, K or V as elements of a projection's result."""

    projection: Projection
    rows: np.ndarray  # [samples, tokens]
    columns: np.ndarray  # [heads, size]

    def slices(self) -> list[slice] | None:
        """Each sample's rows, if the job can step through them."""
        found = []
        for rows in self.rows:
            loops = loops_of(rows)
            if loops is None or len(loops.sizes) > 1 or min(loops.strides, default=1) < 1:
                return None
            found.append(slice(int(rows[0]), int(rows[-1]) + 1, max(loops.strides, default=1)))
        return found


def attention(
    b: Builder, node: Node, q: Value, k: Value, v: Value, mask: Value | None = None, *cache: Any,
    scale: float | None = None, is_causal: int = 0, q_num_heads: int = 0, kv_num_heads: int = 0,
    softcap: float = 0, qk_matmul_output_mode: int = 0, softmax_precision: int = 0,
) -> Value:  # fmt: skip
    if softcap or any(each is not None for each in cache):
        raise Refusal("softcap and past keys and values are not implemented")
    is_flat = q.ndim == 3
    q, k, v = _by_head(q, q_num_heads), _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    if k.shape[:3] != v.shape[:3] or k.shape[::3] != (batch, size) or heads % k.shape[1]:
        raise Refusal(f"the shapes of its Q, K and V, {q.shape}, {k.shape} and {v.shape}, do not fit each other")
    if (group := heads // k.shape[1]) > 1:
        k, v = (moved(x, lambda array: array.repeat(group, 1)) for x in (k, v))
    bias = None if mask is None else _additive(b, mask, (batch, heads, queries, keys))
    scale = float(size**-0.5 if scale is None else scale)
    operands = _projected(b, q, k, v)
    if operands and max(size, v.shape[3]) <= WIDEST_HEAD and keys <= MAX_KEYS_IN_ALL:
        result = _fused(b, node, operands, bias, scale, bool(is_causal))
        result = moved(result, lambda places: places.reshape(batch, heads, queries, -1))
    else:
        result = _in_steps(b, node, (q, k, v), bias, scale, bool(is_causal))
    return moved(result, lambda places: places.swapaxes(1, 2).reshape(batch, queries, -1)) if is_flat else result


def _by_head(x: Value, heads: int) -> Value:
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise Refusal(f"it cannot split the shape {x.shape} into {heads} heads")
    return moved(x, lambda array: array.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2))


def _additive(b: Builder, mask: Value, shape: tuple[int, ...]) -> Value:
    """What the mask adds to the scores, in their shape."""

    def terms(array: np.ndarray) -> np.ndarray:
        values = compact(array)
        values = np.where(values, 0, -np.inf) if values.dtype.kind == "b" else values
        return np.broadcast_to(values.astype(np.float32), array.shape)

    if mask.shape[-1:] != shape[-1:] or not fits(mask.shape, shape):
        raise Refusal(f"its mask has the shape {mask.shape}, which does not fit the scores' {shape}")
    if isinstance(mask, Input) and not is_float(mask.dtype):
        if mask.dtype.kind != "b":
            raise Refusal("its mask must be boolean or floating-point")
        mask = Mask(mask.places, mask.port, 0, *(np.broadcast_to(each, mask.shape) for each in (False, True)))
    if isinstance(mask, Mask):
        mask = Mask(mask.places, mask.port, mask.pivot, terms(mask.if_equal), terms(mask.otherwise))
    return broadcast(terms(mask) if isinstance(mask, np.ndarray) else mask, shape)


def _in_steps(b: Builder, node: Node, operands: tuple[Value, ...], bias: Any, scale: float, is_causal: bool) -> Value:
    q, k, v = operands
    scores = b.apply(node, "MatMul", q, moved(k, lambda array: array.mT))
    scores = b.apply(node, "Mul", scores, np.array(scale, np.float32))
    later = np.triu(np.full(scores.shape[2:], -np.inf, np.float32), 1) if is_causal else None
    for term in bias, later:
        scores = scores if term is None else b.apply(node, "Add", scores, term)
    return b.apply(node, "MatMul", b.apply(node, "Softmax", scores, axis=3, hides=True), v)


def _projected(b: Builder, *operands: Value) -> list[Heads] | None:
    """Exporters may merge the batch with the heads, so a sample is taken to be the heads that share their rows."""
    found, heads = [], 0
    for x in operands:
        if not isinstance(x, Tensor) or x.buffer not in b.projections:
            return None
        rows, columns = np.divmod(x.places.reshape(-1, *x.shape[2:]), x.pitch)
        heads = heads or int((rows[:, 0, 0] == rows[0, 0, 0]).sum())
        if len(rows) % heads:
            return None
        rows, columns = (each.reshape(-1, heads, *x.shape[2:]) for each in (rows, columns))
        found.append(Heads(b.projections[x.buffer], rows[:, 0, :, 0], columns[0, :, 0]))
        if (rows != rows[:, :1, :, :1]).any() or (columns != columns[:1, :, :1]).any() or not found[-1].slices():
            return None
    return found if len(np.unique(found[0].rows)) == found[0].rows.size else None


def _fused(b: Builder, node: Node, operands: list[Heads], bias: Any, scale: float, is_causal: bool) -> Tensor:
    q, k, v = operands
    # A channel of Q and the same of K share the room that their product leaves. Softmax cancels the mean of K.
    q_bound, k_bound = abs(scale) * q.projection.bound[q.columns], k.projection.reach[k.columns]
    largest = float((q_bound * k_bound).max()) or 1.0
    if not 2.0**FP32.min_exponent <= (score_unit := largest / E4M3.largest**2) <= FP32.largest:
        raise Refusal("the bound on its scores lies outside FP32's range")
    share = np.sqrt(q_bound * k_bound / largest)
    value_units = units_for(v.projection.bound[v.columns])
    factors = scale * share / units_for(q_bound), share / units_for(k_bound), 1 / value_units
    shifts = 0, -k.projection.mean[k.columns], 0
    codes = _codes(b, operands, factors, shifts)

    (heads, size), width = v.columns.shape, codes[2].shape[1]
    units = pad(value_units, FRAGMENT, fill=1).ravel().astype(np.float32)
    attended = new_buffer(node.name, (len(codes[0]), width), E4M3.dtype)
    useful = Fraction(q.columns.size + v.columns.size, codes[0].shape[1] + width)
    samples = zip(*(each.slices() or [] for each in operands), _biases(b, bias, len(q.rows), heads), strict=True)
    # A mean of V's codes fits E4M3 too. So a product that follows can take the result as it is, in V's units.
    reader = take_epilogue(b, node, b.source.shapes[node.outputs[0]], -1, takes=()).reader
    wide = new_buffer(node.name, attended.shape, BF16.dtype)
    for *rows, sample_bias in samples:
        views = (
            x[part].view(np.uint8).by_head(heads, x.shape[1] // heads) for x, part in zip(codes, rows, strict=True)
        )
        options = score_unit, KEYS_AT_ONCE, b.product, b.product
        job = Attention(*views, None, 0 if is_causal else None, *options, bias=sample_bias)  # pyright: ignore
        for result in wide, attended:
            b.add(node.name, job, result[rows[0]].by_head(heads, width // heads), useful=useful)
    result = b.rows(b.apply(node, "Mul", Tensor.of(wide, wide.shape), units), (0, 1))
    if is_linear(b, reader) and q.rows.size == len(attended):
        b.offered_codes[result] = Codes(attended, units=units)
    places = Tensor.of(result, result.shape).places[q.rows].reshape(*q.rows.shape, heads, -1)
    return Tensor(places[..., :size].swapaxes(1, 2), result.buffer)


def _codes(b: Builder, operands: list[Heads], factors: tuple, shifts: tuple) -> list[Any]:
    """`(x + shift) * factor` in E4M3 for each, with heads that start on fragments. One job serves all of one source."""
    views: dict[int, Any] = {}
    for source in dict.fromkeys(each.projection.source.codes for each in operands):
        parts = {}
        for n, (projection, _, columns) in enumerate(operands):
            if projection.source.codes == source:
                scales, bias = projection.scales[columns], projection.bias[columns] + shifts[n]
                padded = (pad(each, FRAGMENT).ravel() for each in (columns, scales * factors[n], bias * factors[n]))
                parts[n] = projection.weights[next(padded)], *padded
        first, own = operands[min(parts)].projection, sum(len(np.unique(operands[n].columns)) for n in parts)
        job = layer(b, first.source, *map(np.concatenate, zip(*parts.values(), strict=True)), result=E4M3)
        [result], start = b.add(first.name, job, useful=Fraction(own, job.shape[1])), 0
        for n, (weights, *_) in parts.items():
            views[n] = result[:, start : (start := start + len(weights))]
    return [views[n] for n in range(len(operands))]


def _biases(b: Builder, bias: Any, samples: int, heads: int) -> list[Bias | None]:
    """Each sample's. A matrix that all heads share, or a row that all queries do, is there once."""
    if bias is None:
        return [None] * samples
    bias = moved(bias, lambda array: array.reshape(samples, heads, *array.shape[2:]))
    for axis in range(3):
        first = (slice(None),) * axis + (slice(1),)
        if all((compact(each) == compact(each)[first]).all() for each in _arrays(bias)):
            bias = moved(bias, lambda array, first=first: array[first])
    if isinstance(bias, np.ndarray):
        if not bias.any():
            return [None] * samples
        matrices: Any = bias
    else:
        rows = b.rows(bias, (0, 1, 2, 3), np.float32)
        matrices = (rows if rows.dtype == FP32.dtype else add_term(b.graph, b.node, rows)).in_batches(*bias.shape[:3])
    of_head = np.arange(heads) % bias.shape[1]
    return [Bias(matrices[sample % bias.shape[0]], of_head) for sample in range(samples)]


def _arrays(x: Value) -> list[np.ndarray]:
    if isinstance(x, np.ndarray):
        return [x]
    return [x.places, x.if_equal, x.otherwise] if isinstance(x, Mask) else [x.places]
