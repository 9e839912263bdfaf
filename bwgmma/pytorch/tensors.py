"""Tensors as arrays of the same format, and back."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch  # pyright: ignore[reportMissingImports]

from bwgmma.api.packing import pack, unpack
from bwgmma.api.quantized import Quantized
from bwgmma.model.formats import BF16, E2M1, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, SCALE_DTYPE
from bwgmma.pytorch.gradients import with_gradient_of, without_gradient

# numpy has these from ml_dtypes, under the same names, but torch cannot hand them over by itself.
SHARED = {
    getattr(torch, dtype.name): dtype
    for dtype in (*(fmt.dtype for fmt in (E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, BF16)), SCALE_DTYPE)
    if hasattr(torch, dtype.name)
}
FP4_PAIRS: Any = getattr(torch, "float4_e2m1fn_x2", None)
Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """Otherwise `torch.compile` would turn our numpy code into torch operations, which round differently."""
    return cast(Function, torch.compiler.disable(function))


def to_numpy(tensor: Any) -> np.ndarray:
    """A pair of FP4 codes becomes two elements, along the last axis or, in a transposed matrix, the one before."""
    if tensor.dtype == FP4_PAIRS:
        if tensor.ndim > 1 and tensor.stride(-2) == 1 < tensor.stride(-1):
            return to_numpy(tensor.mT).mT
        return unpack(to_numpy(tensor.view(torch.uint8)), E2M1.name)
    tensor = tensor.detach().cpu()
    if tensor.dtype not in SHARED:
        return tensor.numpy()
    return tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.int16).numpy().view(SHARED[tensor.dtype])


def to_torch(array: np.ndarray) -> Any:
    """FP4 is packed in pairs along the last axis, which is the only way that torch holds it."""
    if array.dtype == E2M1.dtype and FP4_PAIRS is not None:
        if not array.ndim or array.shape[-1] % 2:
            raise ValueError(f"torch holds FP4 in pairs, so the last axis must be even; the shape is {array.shape}")
        return to_torch(pack(array)).view(FP4_PAIRS)
    dtype = next((theirs for theirs, ours in SHARED.items() if ours == array.dtype), None)
    if dtype is None and not issubclass(array.dtype.type, np.number | np.bool):
        raise TypeError(f"torch has no dtype for {array.dtype}")
    plain = array if dtype is None else array.view(np.uint8 if array.itemsize == 1 else np.int16)
    tensor = torch.from_numpy(plain.copy())
    return tensor if dtype is None else tensor.view(dtype)


class QuantizedTensor(Quantized):
    """A `Quantized` whose codes and scales are tensors."""

    source: Any = None  # The unrounded tensor, if its gradient is wanted.

    def to_numpy(self) -> Quantized:
        return Quantized(inward(self.codes), inward(self.scales), inward(self.scale), self.recipe, self.axis)

    def dequantize(self) -> Any:
        """The numbers that it stands for, with a straight-through gradient."""
        values = to_torch(self.to_numpy().dequantize()).to(self.codes.device)
        if self.source is not None:
            return with_gradient_of(self.source, values)
        return without_gradient(values, "these codes and scales", self.codes, self.scales, self.scale)


def inward(value: Any) -> Any:
    """An argument as the numpy API takes it."""
    if isinstance(value, QuantizedTensor):
        return value.to_numpy()
    return to_numpy(value) if isinstance(value, torch.Tensor) else value
