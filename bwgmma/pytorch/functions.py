"""The functions of the numpy API, for tensors."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch  # pyright: ignore[reportMissingImports]

import bwgmma
from bwgmma.probabilities import attention_shape
from bwgmma.pytorch.gradients import as_quantized, attention_formula, wants_gradient, widened, with_gradient_of
from bwgmma.pytorch.tensors import FP4_PAIRS, QuantizedTensor, to_numpy, to_torch, untraced
from bwgmma.quantized import Operand, scaled_attention
from bwgmma.scaled_array import Quantized
from bwgmma.visibility import Visibility

ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
}


def _inward(value: Any) -> Any:
    if isinstance(value, QuantizedTensor):
        return value.to_numpy()
    return to_numpy(value) if isinstance(value, torch.Tensor) else value


def _on_tensors(function: Callable[..., Any], formula: Callable[..., Any] = lambda **_: None) -> Callable[..., Any]:
    """`formula` takes the same arguments and gives the unrounded result, or None if that has no gradient."""

    @untraced
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        given = (each.codes if isinstance(each, Quantized) else each for each in (*args, *kwargs.values()))
        tensors = [each for each in given if isinstance(each, torch.Tensor)]
        device = tensors[0].device if tensors else "cpu"

        def outward(value: Any) -> Any:
            if isinstance(value, Quantized):
                return QuantizedTensor(
                    outward(value.codes), outward(value.scales), value.scale, value.recipe, value.axis
                )
            if isinstance(value, tuple):
                return tuple(map(outward, value))
            return to_torch(value).to(device) if isinstance(value, np.ndarray) else value

        result: Any = function(*map(_inward, args), **{name: _inward(value) for name, value in kwargs.items()})
        result = outward(result)
        if not wants_gradient(*tensors):
            return result
        # An FP8 tensor's gradient would be FP8 too, and mostly zeros.
        is_wide = isinstance(result, torch.Tensor) and result.is_floating_point() and result.element_size() > 1
        if is_wide and (exact := formula(**inspect.signature(function).bind(*args, **kwargs).arguments)) is not None:
            return with_gradient_of(exact, result)
        warnings.warn(
            f"no gradient flows through this {function.__name__}; detach its inputs if none is wanted", stacklevel=3
        )
        return result

    return wrapper


def _numbers(*values: Any) -> list[Any]:
    """As tensors of one float type, on the device of the first that wants a gradient."""
    device = next((each.device for each in values if wants_gradient(each)), None)
    values = tuple(each.dequantize() if isinstance(each, Quantized) else each for each in values)
    tensors = [
        widened(each)
        if isinstance(each, torch.Tensor) and each.dtype != FP4_PAIRS
        else to_torch(np.asarray(_inward(each)).astype(np.float32))
        for each in values
    ]
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensors))
    return [each.to(device, dtype) for each in tensors]


def _is_plain(options: dict[str, Any]) -> bool:
    return all(options.get(name) is None for name in ("a_scales", "b_scales", "positions"))


def _dot(a: Any, b: Any, c: Any, **options: Any) -> Any:
    a, b, c = _numbers(a, b, c)
    return (a * b).sum(-1) + c if _is_plain(options) else None


def _gemm(a: Any, b: Any, c: Any = None, scale: Any = 1.0, bias: Any = None, **options: Any) -> Any:
    if not _is_plain(options):
        return None
    scale = scale if isinstance(scale, torch.Tensor) else float(scale)
    a, b, c, bias = _numbers(a, b, *(0.0 if each is None else each for each in (c, bias)))
    product = a @ b
    bias = bias.reshape(-1 if bias.numel() > 1 else ())
    return ACTIVATIONS[options.get("activation")]((scale * product).reshape(product.shape) + c + bias)


def _softmax(scores: Any, scale: float = 1.0, out_scale: float = 1.0, **_: Any) -> Any:
    is_empty = (widened(scores) == -torch.inf).all(-1, keepdim=True)
    return out_scale * (scale * widened(scores).masked_fill(is_empty, 0)).softmax(-1)


def _attention(q: Any, k: Any, v: Any, scale: Any = None, **options: Any) -> Any:
    bias = options.get("bias")
    q, k, v, added = _numbers(q, k, v, 0.0 if bias is None else bias)
    view = _visibility(q.shape, k.shape, v.shape, options)
    return attention_formula(q, k, v, q.shape[-1] ** -0.5 if scale is None else scale, view, added)


def _visibility(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], options: dict[str, Any]) -> Visibility:
    mask, window, bias = (_inward(options.get(name)) for name in ("mask", "window", "bias"))
    return Visibility.of(attention_shape(q, k, v), k[-2], options.get("causal", False), mask, window, bias)


def _prune(a: Any) -> Any:
    return torch.where(to_torch(bwgmma.prune(to_numpy(a)) == to_numpy(a)).to(a.device), a, 0)


convert, quantize = _on_tensors(bwgmma.convert), _on_tensors(bwgmma.quantize)
quantize_mx, dequantize_mx = _on_tensors(bwgmma.quantize_mx), _on_tensors(bwgmma.dequantize_mx)
dot, gemm = _on_tensors(bwgmma.dot, _dot), _on_tensors(bwgmma.gemm, _gemm)
softmax, attention = _on_tensors(bwgmma.softmax, _softmax), _on_tensors(bwgmma.attention, _attention)
prune, compress = _on_tensors(bwgmma.prune, _prune), _on_tensors(bwgmma.compress)
pack, unpack = _on_tensors(bwgmma.pack), _on_tensors(bwgmma.unpack)


@untraced
def quantized_attention(q: Any, k: Any, v: Any, *, scale: float | None = None, **options: Any) -> Any:
    """`attention` for tensors of any float type, each quantised to E4M3 with one scale. The result has v's dtype.

    With `causal`, the last query sees the last key; torch's `is_causal` pairs the first with the first, which differs
    unless there are as many queries as keys.
    """
    bias, arrays = options.get("bias"), [to_numpy(each) for each in (q, k, v)]
    options = {name: _inward(each) for name, each in options.items()}
    view = _visibility(arrays[0].shape, arrays[1].shape, arrays[2].shape, options)
    scale = float(arrays[0].shape[-1] ** -0.5 if scale is None else scale)
    q8, k8, v8 = map(Operand.quantized, view.without_hidden(*arrays))
    out = scaled_attention(q8, k8, v8, scale, np.float64 if v.dtype == torch.float64 else np.float32, **options)
    result = to_torch(out).to(q.device, v.dtype)
    if not wants_gradient(q, k, v, bias):
        return result
    q, k, v, bias = _numbers(*map(as_quantized, (q, k, v), (q8, k8, v8)), 0.0 if bias is None else bias)
    return with_gradient_of(attention_formula(q, k, v, scale, view, bias), result)
