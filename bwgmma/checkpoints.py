"""The scales that checkpoints keep beside a narrow tensor, such as `weight_scale` beside `weight`."""

from collections.abc import Collection

import numpy as np

from bwgmma import arguments
from bwgmma.model.formats import E2M1, E4M3, NARROW_FORMATS, SCALE_DTYPE, format_of
from bwgmma.model.linear import BLOCK
from bwgmma.packing import unpack
from bwgmma.scaled_array import FP8, NARROW_SCALES, Quantized, recipe_of

# Each multiplies the codes. `_scale_inv` is named for the scale by which the weights were multiplied.
SCALE, INVERSE, SECOND = "_scale", "_scale_inv", "_scale_2"
USED = (SCALE, INVERSE, SECOND)
_OTHERS = ("_global_scale", "_zero_point", "_scales")


def companions(name: str, names: Collection[str]) -> list[str]:
    """The names that seem to hold scales for this tensor, those that we cannot use included."""
    stem, layer = name.removesuffix("_packed"), name.removesuffix("weight")
    wanted = [stem + suffix for suffix in (*USED, *_OTHERS)]
    wanted += [layer + each for each in ("scale", "scale_weight") if layer != name]
    return [each for each in wanted if each in names]


def scaled_tensor(codes: np.ndarray, scales: np.ndarray, second: np.ndarray | None = None) -> Quantized:
    """A tensor [..., N, K] with its scales. It raises ValueError if they do not fit it.

    Bytes are E8M0 scales, or E4M3 with a `second` scale. Beside those, bytes of codes may be pairs of FP4.
    """
    if scales.dtype == np.uint8:
        scales = scales.view(SCALE_DTYPE if second is None else E4M3.dtype)
    block = NARROW_SCALES.get(scales.dtype)
    if codes.dtype == np.uint8 and codes.ndim and scales.ndim and block:
        is_one_block = scales.shape[-1] == 1  # Which single codes could fill too.
        may_be_pairs = not is_one_block or (second is not None and (codes >> E2M1.bits).any())
        if may_be_pairs and scales.shape[-1] * block == 2 * codes.shape[-1]:
            codes = unpack(codes, E2M1.name)
        elif second is not None:
            codes = arguments.floats("the tensor", codes.view(E2M1.dtype))[0]
    if codes.dtype != np.uint8 and codes.dtype.type is not np.void and format_of(codes.dtype) not in NARROW_FORMATS:
        raise ValueError(f"the tensor is {codes.dtype}, not FP8, FP6 or FP4")
    if second is not None and (second.size != 1 or not block):
        raise ValueError("a second scale must be one number, beside block scales of one byte")
    if scales.size == 1 and not block:
        return Quantized(codes, None, _number(scales), "tensor", None)
    if not codes.ndim:
        raise ValueError("the tensor is one number")

    *batch, length = codes.shape
    if scales.shape == tuple(batch) and not block:
        scales = scales[..., None]
    shapes = {(*batch, -(-length // (block or BLOCK))): -1}
    if block and codes.ndim > 1:
        shapes = {(*batch[:-1], -(-batch[-1] // block), length): -2} | shapes
    elif codes.ndim > 1:
        rows = (*batch[:-1], -(-batch[-1] // BLOCK))
        square = {(*rows, -(-length // BLOCK)): None}
        shapes = {(*batch[:-1], 1, length): -2, (*rows, length): -2, (*batch, 1): -1} | shapes | square
    if scales.shape not in shapes and scales.dtype == SCALE_DTYPE and codes.dtype in [fmt.dtype for fmt in FP8]:
        return scaled_tensor(codes, scales.astype(np.float32), second)  # Blocks of 128 may have E8M0 scales too.
    if scales.shape not in shapes:
        raise ValueError(f"scales {scales.shape} fit no recipe for a tensor {codes.shape}")
    if not block:
        scales = arguments.float32s("the scale", scales)
    axis = shapes[scales.shape]
    recipe = recipe_of(codes, scales, axis or -1)
    return Quantized(codes, scales, 1.0 if second is None else _number(second), recipe, axis)


def _number(scale: np.ndarray) -> float:
    return float(arguments.factor("the scale", scale))
