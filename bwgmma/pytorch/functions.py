"""The functions of the numpy API, for tensors."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch  # pyright: ignore[reportMissingImports]

import bwgmma
from bwgmma.api.quantized import Quantized
from bwgmma.pytorch import macs
from bwgmma.pytorch.float_attention import attention_formula, visibility
from bwgmma.pytorch.gradients import no_gradient, wants_gradient, widened, with_gradient_of, without_gradient
from bwgmma.pytorch.tensors import FP4_PAIRS, QuantizedTensor, inward, to_numpy, to_torch, untraced

ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
}


def _on_tensors(
    function: Callable[..., Any],
    formula: Callable[..., Any] = lambda **_: None,
    count: Callable[..., int] = lambda *_, **__: 0,
) -> Callable[..., Any]:
    """`formula` takes the same arguments and gives the unrounded result, or None if that has no gradient.

    `count` gives the MACs, from the result's shape and the arguments as arrays.
    """
    signature = inspect.signature(function)

    @untraced
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        parts = (part for each in given.values() for part in (each if isinstance(each, Quantized) else (each,)))
        tensors = [each for each in parts if isinstance(each, torch.Tensor)]
        arrays = {name: inward(value) for name, value in given.items()}
        found = function(**arrays)
        macs.record(on_bwgmma=count(_shape(found[0] if isinstance(found, tuple) else found), **arrays))
        result = _outward(found, tensors[0].device if tensors else "cpu")
        if not wants_gradient(*tensors):
            return result
        return _with_gradient(result, formula(**given), f"this {function.__name__}", tensors)

    return wrapper


def _shape(array: Any) -> tuple[int, ...]:
    return np.shape(array.codes if isinstance(array, Quantized) else array)


def _outward(value: Any, device: Any) -> Any:
    if isinstance(value, Quantized):
        codes, scales = _outward((value.codes, value.scales), device)
        return QuantizedTensor(codes, scales, value.scale, value.recipe, value.axis)
    if isinstance(value, tuple):
        return tuple(_outward(each, device) for each in value)
    return to_torch(value).to(device) if isinstance(value, np.ndarray) else value


def _with_gradient(result: Any, exact: Any, what: str, inputs: list[Any]) -> Any:
    """torch would round a gradient of codes to their format. So a `Quantized` carries it beside them."""
    if isinstance(result, Quantized):
        return result.replace(codes=without_gradient(result.codes, f"the bare codes of {what}", *inputs), source=exact)
    if isinstance(result, tuple):
        return without_gradient(result[0], f"the bare codes of {what}", *inputs), *result[1:]
    if not result.is_floating_point():
        raise no_gradient(what)
    if exact is not None and result.element_size() > 1:
        return with_gradient_of(exact, result)
    return without_gradient(result, what, *inputs)


def _number(value: Any) -> Any:
    value = value.dequantize() if isinstance(value, Quantized) else value
    if isinstance(value, torch.Tensor) and value.dtype != FP4_PAIRS:
        return widened(value)
    return without_gradient(to_torch(np.asarray(inward(value)).astype(np.float32)), "a tensor of FP4 codes", value)


def _numbers(*values: Any) -> list[Any]:
    """As tensors of one float type, on the device of the first that wants a gradient."""
    tensors = [_number(each) for each in values]
    device = next((each.device for each in tensors if wants_gradient(each)), None)
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensors))
    return [each.to(device, dtype) for each in tensors]


def _convert(x: Any, scale: Any = None, **_: Any) -> Any:
    return _number(x) if scale is None else None


def _quantize(x: Any, **_: Any) -> Any:
    return _number(x).clone()  # The caller may go on to change x in place.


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


def _softmax(scores: Any, scale: Any = 1.0, out_scale: Any = None, **_: Any) -> Any:
    out_scale = 1.0 if out_scale is None else out_scale
    is_empty = (widened(scores) == -torch.inf).all(-1, keepdim=True)
    return out_scale * (scale * widened(scores).masked_fill(is_empty, 0)).softmax(-1)


def _attention(q: Any, k: Any, v: Any, scale: Any = None, **options: Any) -> Any:
    bias = options.get("bias")
    q, k, v, added = _numbers(q, k, v, 0.0 if bias is None else bias)
    view = visibility(q.shape, k.shape, v.shape, options)
    return attention_formula(q, k, v, q.shape[-1] ** -0.5 if scale is None else scale, view, added)


def _prune(a: Any) -> Any:
    if a.element_size() == 1:
        return None
    return torch.where(to_torch(bwgmma.prune(to_numpy(a)) == to_numpy(a)).to(a.device), a, 0)


def _product_macs(result: tuple[int, ...], a: Any, **_: Any) -> int:
    return math.prod(result) * _shape(a)[-1]


def _attention_macs(result: tuple[int, ...], k: Any, **_: Any) -> int:
    return macs.attention_macs(result, _shape(k))


convert, quantize = _on_tensors(bwgmma.convert, _convert), _on_tensors(bwgmma.quantize, _quantize)
quantize_mx, dequantize_mx = _on_tensors(bwgmma.quantize_mx), _on_tensors(bwgmma.dequantize_mx)
dot, gemm = _on_tensors(bwgmma.dot, _dot, _product_macs), _on_tensors(bwgmma.gemm, _gemm, _product_macs)
softmax = _on_tensors(bwgmma.softmax, _softmax)
attention = _on_tensors(bwgmma.attention, _attention, _attention_macs)
prune, compress = _on_tensors(bwgmma.prune, _prune), _on_tensors(bwgmma.compress)
pack, unpack = _on_tensors(bwgmma.pack), _on_tensors(bwgmma.unpack)
