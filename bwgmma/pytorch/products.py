"""Each of torch's functions that multiplies by a weight, written as calls of that weight's `Multiplier`.

They take torch's own arguments after `weights`. They return None where they have no weight, or no form for the call.
"""

import itertools
import math
import string
from collections.abc import Callable
from typing import Any, Protocol

import torch  # pyright: ignore[reportMissingImports]
from torch.nn import functional  # pyright: ignore[reportMissingImports]

from bwgmma.pytorch.gradients import widened
from bwgmma.pytorch.multiplier import Multiplier


class Weights(Protocol):
    def of_layer(self, weight: Any) -> Multiplier | None:
        """For a tensor that is passed as a function's `weight`."""

    def of_pair(self, x: Any, weight: Any) -> Multiplier | None:
        """If the first is an activation and the second a weight."""


def _linear(weights: Weights, input: Any, weight: Any, bias: Any = None) -> Any:
    if not (multiply := weights.of_layer(weight)):
        return None
    if weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return multiply(input, weight.T, bias)
    return _plus(_times(multiply, input, weight.t()), bias)


def _plus(y: Any, addend: Any) -> Any:
    return y if addend is None else (y + addend).to(y.dtype)


def _times(multiply: Multiplier, x: Any, weight: Any) -> Any:
    """With the shapes of `matmul`. Each matrix of a batch of weights, such as an expert, is quantised by itself."""
    if weight.ndim == 1:
        return multiply(x, weight[:, None])[..., 0]
    if weight.ndim == 2:
        return multiply(x, weight)
    if x.ndim == 1:
        return _times(multiply, x[None], weight)[..., 0, :]
    batch = torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2])
    x, weight = (each.expand(*batch, -1, -1) for each in (x, weight))
    parts = [multiply(x[index], weight[index]) for index in itertools.product(*map(range, batch))]
    return torch.stack(parts).unflatten(0, batch) if parts else x @ weight


def _matmul(weights: Weights, input: Any, other: Any) -> Any:
    if multiply := weights.of_pair(input, other):
        return _times(multiply, input, other)
    if multiply := weights.of_pair(other, input):
        y = _times(multiply, *(each.mT if each.ndim > 1 else each for each in (other, input)))
        return y.mT.contiguous() if min(input.ndim, other.ndim) > 1 else y
    return None


def _addmm(weights: Weights, input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    is_layer = beta == alpha == 1 and mat2.ndim == 2 and input.shape == mat2.shape[1:]
    if is_layer and (multiply := weights.of_pair(mat1, mat2)):
        return multiply(mat1, mat2, input)
    y = _matmul(weights, mat1, mat2)
    return None if y is None else _plus(alpha * y, beta * input if beta else None)


def _grouped_mm(weights: Weights, input: Any, mat2: Any, offs: Any = None) -> Any:
    """The rows up to each of `offs` belong to one expert."""
    if offs is None:
        return _matmul(weights, input, mat2)
    if (input.ndim, mat2.ndim) != (2, 3) or not (multiply := weights.of_pair(input, mat2)):
        return None
    *groups, rest = input.tensor_split(offs.tolist())
    parts = [multiply(rows, expert) for rows, expert in zip(groups, mat2, strict=True) if len(rows)]
    return torch.cat([*parts, (parts[0] if parts else input).new_zeros(len(rest), mat2.shape[-1])])


def _einsum(weights: Weights, equation: Any, *operands: Any) -> Any:
    operands = tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    if len(operands) != 2 or not isinstance(equation, str):
        return None
    *inputs, result = _labels(equation, operands)
    if not weights.of_pair(*operands):
        operands, inputs = operands[::-1], inputs[::-1]
    (x, weight), (of_x, of_weight) = operands, inputs
    batch = "".join(each for each in result if each in of_x and each in of_weight)
    rows, columns = ("".join(each for each in result if each in own and each not in batch) for own in inputs)
    summed = "".join(each for each in dict.fromkeys(of_x) if each in of_weight and each not in result)
    if not summed or not (multiply := weights.of_pair(x, weight)):
        return None
    x = torch.einsum(f"{of_x}->{batch}{rows}{summed}", x)
    weight = torch.einsum(f"{of_weight}->{batch}{summed}{columns}", weight)
    row_shape, column_shape = x.shape[len(batch) : -len(summed)], weight.shape[len(batch + summed) :]
    length = math.prod(x.shape[-len(summed) :])
    if x.shape[-len(summed) :] != weight.shape[len(batch) : len(batch + summed)]:
        return None
    y = _times(
        multiply,
        x.reshape(*x.shape[: len(batch)], math.prod(row_shape), length),
        weight.reshape(*weight.shape[: len(batch)], length, math.prod(column_shape)),
    )
    return torch.einsum(f"{batch}{rows}{columns}->{result}", y.reshape((*y.shape[:-2], *row_shape, *column_shape)))


def _labels(equation: str, operands: tuple[Any, ...]) -> list[str]:
    """Of the operands' axes and of the result's, with letters in place of `...`."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    inputs, spare = left.split(","), "".join(each for each in string.ascii_letters if each not in equation)
    if not arrow:
        result = "..." + "".join(sorted(each for each in left if each.isalpha() and left.count(each) == 1))
    counts = [x.ndim - len(labels.replace("...", "")) for x, labels in zip(operands, inputs, strict=True)]
    pairs = zip((*inputs, result), (*counts, max(counts)), strict=True)
    return [labels.replace("...", spare[:count][::-1]) for labels, count in pairs]


def _per_axis(value: Any, axes: int) -> list[int]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * axes if len(values) == 1 else values


def _by_group(multiply: Multiplier, rows: Any, weight: Any, bias: Any = None) -> Any:
    """Rows [..., groups * K] times a weight [groups, K, N], as [..., groups * N]."""
    if len(weight) == 1:
        return multiply(rows, weight[0], bias)
    y = multiply(rows.flatten(0, -2).unflatten(1, (len(weight), -1)).transpose(0, 1), weight)
    return _plus(y.transpose(0, 1).flatten(1).unflatten(0, rows.shape[:-1]), bias)


def _convolution(
    weights: Weights,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    """Each patch of the input is a row of the product."""
    if not (multiply := weights.of_layer(weight)):
        return None
    axes, is_batched = weight.ndim - 2, input.ndim == weight.ndim
    strides, dilations = _per_axis(stride, axes), _per_axis(dilation, axes)
    spans = [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilations, strict=True)]
    if padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        margins = [(each, each) for each in _per_axis(0 if padding == "valid" else padding, axes)]
    patches = functional.pad(input if is_batched else input[None], [side for pair in margins[::-1] for side in pair])
    for axis, (span, step, gap) in enumerate(zip(spans, strides, dilations, strict=True), 2):
        patches = patches.unfold(axis, span, step)[..., ::gap]
    rows = patches.movedim(1, 1 + axes).flatten(1 + axes)
    y = _by_group(multiply, rows, weight.flatten(1).unflatten(0, (groups, -1)).mT, bias).movedim(-1, 1).contiguous()
    return y if is_batched else y[0]


def _transposed_convolution(
    weights: Weights,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    """Each position of the input is a row of the product, which gives a patch. torch adds the patches up."""
    if not (multiply := weights.of_layer(weight)):
        return None
    axes, kernel, is_batched = weight.ndim - 2, weight.shape[2:], input.ndim == weight.ndim
    strides, margins, extras, gaps = (_per_axis(each, axes) for each in (stride, padding, output_padding, dilation))
    x = input if is_batched else input[None]
    products = _by_group(multiply, x.movedim(1, -1), weight.flatten(1).unflatten(0, (groups, -1)))
    patches = widened(products).unflatten(-1, (groups * weight.shape[1], *kernel)).movedim(1 + axes, 1)

    spans = [(size - 1) * step + 1 for size, step in zip(x.shape[2:], strides, strict=True)]
    sizes = [
        span + (size - 1) * gap + extra for span, size, gap, extra in zip(spans, kernel, gaps, extras, strict=True)
    ]
    y = patches.new_zeros(*patches.shape[:2], *sizes)
    for taps in itertools.product(*map(range, kernel)):
        places = zip(taps, gaps, spans, strides, strict=True)
        y[..., *(slice(tap * gap, tap * gap + span, step) for tap, gap, span, step in places)] += patches[..., *taps]
    y = y[..., *(slice(margin, size - margin) for margin, size in zip(margins, sizes, strict=True))]
    y = _plus(y, None if bias is None else bias.reshape(-1, *[1] * axes)).to(products.dtype).contiguous()
    return y if is_batched else y[0]


_NAMES: dict[Callable[..., Any], tuple[str, ...]] = {
    _matmul: ("matmul", "__matmul__", "mm", "bmm", "mv", "dot"),
    _addmm: ("addmm", "addmv", "baddbmm"),
    _grouped_mm: ("_grouped_mm",),
    _einsum: ("einsum",),
    _convolution: ("conv1d", "conv2d", "conv3d"),
    _transposed_convolution: ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
}
PRODUCTS: dict[Any, Callable[..., Any]] = {functional.linear: _linear, torch.linalg.matmul: _matmul} | {
    getattr(owner, name): ours
    for ours, names in _NAMES.items()
    for name in names
    for owner in (torch, torch.Tensor)
    if hasattr(owner, name)
}
