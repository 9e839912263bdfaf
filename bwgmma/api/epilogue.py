"""`gemm`'s FP32 scales, bias and activation, as linear layers."""

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.api.operands import stacked
from bwgmma.api.quantized import spread
from bwgmma.graph.jobs import Gemm
from bwgmma.model.formats import BF16
from bwgmma.model.linear import BLOCK, Linear
from bwgmma.model.vector_constants import ACTIVATIONS, Function

Shape = tuple[int, ...]


def fp32_scales(name: str, value: ArrayLike | None, shape: Shape) -> np.ndarray | None:
    """`a_scales` or `b_scales` for an operand of this shape, with as many axes as it has, and at least two.

    Each axis has one scale, one for each element or, in the last two, one for each 128.
    """
    if value is None:
        return None
    given, is_a = arguments.float32s(name, value), name == "a_scales"
    *batch, rows, columns = shape if len(shape) > 1 else (1, *shape) if is_a else (*shape, 1)
    kept, summed = (rows, columns) if is_a else (columns, rows)
    blocks = -(-summed // BLOCK)
    if given.ndim == 1:  # One for each row of A or column of B, if there are several; else one for each block.
        scales = given[:, None] if (kept != 1 and len(shape) > 1) == is_a else given[None]
    else:
        scales = np.atleast_2d(given)
    scales = scales.reshape((1,) * (len(batch) + 2 - scales.ndim) + scales.shape)
    across, along = scales.shape[-2:] if is_a else scales.shape[:-3:-1]
    fits = along in (1, blocks) and across in (1, kept, -(-kept // BLOCK) if along == blocks else 1)
    if fits and scales.ndim == len(batch) + 2 and all(n in (1, m) for n, m in zip(scales.shape, batch, strict=False)):
        return scales
    kinds = dict.fromkeys([(kept, 1), (kept, blocks), (-(-kept // BLOCK), blocks)])
    wanted = " or ".join(str(each if is_a else each[::-1]) for each in kinds)
    raise ValueError(f"float32 {name} for {name[0]} {shape} must be one number or {wanted}, not {given.shape}")


def layers_of(
    job: Gemm,
    a: Shape,
    b: Shape,
    scale: float,
    scales: tuple[np.ndarray | None, np.ndarray | None],
    bias: ArrayLike | None,
    activation: str | None,
) -> list[Linear]:
    """One for each member of the job's batch. The user's operands had the shapes a and b, with two axes or more."""
    (left, right), n, is_coarse = scales, b[-1], False
    count = max(1 if left is None else left.shape[-1], 1 if right is None else right.shape[-2])
    if not b[-2]:  # There is nothing to scale.
        left = right = None
    elif count > 1:
        left, right = (np.ones((1, 1), np.float32) if each is None else each for each in scales)
        is_coarse = right.shape[-1] != n
    if left is not None:
        left = np.broadcast_to(spread(left, (*a[:-1], count)), (*a[:-1], count))
        left = stacked(left, a, b, is_a=True) if left.size else None
    if right is not None:
        shape = (*b[:-2], count, -(-n // BLOCK) if is_coarse else n)
        right = np.broadcast_to(spread(right, shape), shape)
        right = stacked(right, a, b, is_a=False) if right.size else None
    gate = Function.NONE if activation is None else ACTIVATIONS[arguments.one_of("activation", activation, ACTIVATIONS)]
    bias = _bias(bias, n)
    return [
        Linear(
            job.operands.part(slice(member, member + 1)),
            job.product,
            a_scales=None if left is None else left[member].T,
            b_scales=None if right is None else right[member],
            is_coarse=is_coarse,
            scale=scale,
            bias=bias,
            c=None if job.c is None else _addend(job.c[member]),
            activation=gate,
        )
        for member in range(job.shape[0] if np.prod(job.shape) else 0)
    ]


def _bias(value: ArrayLike | None, n: int) -> np.ndarray | None:
    if value is None:
        return None
    bias = arguments.float32s("bias", value)
    if bias.size != 1 and (bias.size != n or bias.shape[-1] != n):
        raise ValueError(f"bias must have the shape ({n},), one for each column, not {bias.shape}; c takes others")
    return np.broadcast_to(bias.reshape(-1), (n,))


def _addend(c: np.ndarray) -> np.ndarray:
    return c if c.dtype == BF16.dtype else arguments.float32s("c", c)
