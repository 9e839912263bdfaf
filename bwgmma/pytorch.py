"""bwgmma for PyTorch tensors. Only this module imports torch, which is not a dependency."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch  # pyright: ignore[reportMissingImports]

import bwgmma
from bwgmma.model.formats import BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, SCALE_DTYPE

# numpy has these from ml_dtypes, under the same names, but torch cannot hand them over by itself.
SHARED = {
    getattr(torch, dtype.name): dtype
    for dtype in (*(fmt.dtype for fmt in (E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, BF16)), SCALE_DTYPE)
    if hasattr(torch, dtype.name)
}


def to_numpy(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dtype not in SHARED:
        return tensor.numpy()
    return tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.int16).numpy().view(SHARED[tensor.dtype])


def to_torch(array: np.ndarray) -> Any:
    dtype = next((theirs for theirs, ours in SHARED.items() if ours == array.dtype), None)
    if dtype is None and not issubclass(array.dtype.type, np.number | np.bool):
        raise TypeError(f"torch has no dtype for {array.dtype}")
    plain = array if dtype is None else array.view(np.uint8 if array.itemsize == 1 else np.int16)
    tensor = torch.from_numpy(plain.copy())
    return tensor if dtype is None else tensor.view(dtype)


def _on_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        device = tensors[0].device if tensors else "cpu"

        def inward(value: Any) -> Any:
            return to_numpy(value) if isinstance(value, torch.Tensor) else value

        def outward(value: Any) -> Any:
            return to_torch(value).to(device) if isinstance(value, np.ndarray) else value

        result = function(*map(inward, args), **{name: inward(value) for name, value in kwargs.items()})
        return tuple(map(outward, result)) if isinstance(result, tuple) else outward(result)

    return wrapper


convert, quantize = _on_tensors(bwgmma.convert), _on_tensors(bwgmma.quantize)
quantize_mx, dequantize_mx = _on_tensors(bwgmma.quantize_mx), _on_tensors(bwgmma.dequantize_mx)
dot, gemm = _on_tensors(bwgmma.dot), _on_tensors(bwgmma.gemm)
softmax, attention = _on_tensors(bwgmma.softmax), _on_tensors(bwgmma.attention)


def quantized_attention(q: Any, k: Any, v: Any, *, scale: float | None = None, **options: Any) -> Any:
    """`attention` for tensors of any float type, each quantised to E4M3 with one scale."""
    (q8, q_scale), (k8, k_scale), (v8, v_scale) = map(quantize, (q, k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return (attention(q8, k8, v8, scale=scale * q_scale * k_scale, **options) * v_scale).to(v.dtype)


class Linear(torch.nn.Module):
    """For inference. The weight [in, out] and each input are quantised to E4M3, each with one scale."""

    def __init__(self, weight: Any, bias: Any = None, **options: Any) -> None:
        super().__init__()
        self._weight, self._scale = bwgmma.quantize(to_numpy(weight))
        self._bias = None if bias is None else to_numpy(bias.float())
        self.options = options  # Passed to `gemm`, such as `backend` and `profile`.

    def forward(self, x: Any) -> Any:
        codes, scale = bwgmma.quantize(to_numpy(x))
        y = bwgmma.gemm(codes, self._weight, self._bias, scale=scale * self._scale, **self.options)
        return to_torch(y).to(x.device, x.dtype)


def replace_linear(model: Any, *, skip: Collection[str] = (), **options: Any) -> list[Linear]:
    """Swaps each `torch.nn.Linear`, and each `Conv1D` of transformers, whose name is not in `skip`."""
    replaced = []
    for name, layer in list(model.named_modules()):
        # Exact types only: a subclass may compute something else, or have its weight read by its parent.
        is_linear = type(layer) is torch.nn.Linear
        if name and name not in skip and (is_linear or type(layer).__name__ == "Conv1D"):
            parent, _, attribute = name.rpartition(".")
            replaced.append(Linear(layer.weight.T if is_linear else layer.weight, layer.bias, **options))
            setattr(model.get_submodule(parent), attribute, replaced[-1])
    return replaced
