"""What the vector unit does to a product's sums: FP32 scales, a bias, an addend and an activation."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.api.balance import balanced
from bwgmma.api.operands import in_format, stacked
from bwgmma.api.quantized import FP8, spread
from bwgmma.backends.model import Backend
from bwgmma.model.formats import BF16, FP32
from bwgmma.model.linear import BLOCK, Linear
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import Product
from bwgmma.model.vector_constants import ACTIVATIONS, Function
from bwgmma.progress import slices

RESULTS_AT_ONCE = 1 << 22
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


@dataclass(frozen=True)
class Epilogue:
    scale: float
    a_scales: np.ndarray | None  # [batch, M, 1 or blocks], for the batch of `operands.batched`.
    b_scales: np.ndarray | None  # [batch, as many, N or, if coarse, one for each 128]
    is_coarse: bool
    bias: np.ndarray | None
    activation: Function

    @classmethod
    def of(
        cls,
        a: Shape,
        b: Shape,
        scale: float,
        scales: tuple[np.ndarray | None, np.ndarray | None],
        bias: ArrayLike | None,
        activation: str | None,
    ) -> "Epilogue":
        """For operands of these shapes, each with two axes or more, and `scales` from `fp32_scales`."""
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
        gate = None if activation is None else ACTIVATIONS[arguments.one_of("activation", activation, ACTIVATIONS)]
        return cls(scale, left, right, is_coarse, _bias(bias, n), gate or Function.NONE)

    def apply(self, engine: Backend, operands: Matrices, product: Product, c: np.ndarray | None, d: np.ndarray) -> None:
        """Fills d. It and c are [batch, M, N]."""
        fmt = arguments.floats("the result", d[:0])[1]
        for member in range(len(d)):
            for rows in slices(d.shape[1], RESULTS_AT_ONCE // d.shape[2]):
                job = Linear(
                    operands.part(slice(member, member + 1), rows),
                    product,
                    None if self.a_scales is None else self.a_scales[member, rows].T,
                    None if self.b_scales is None else self.b_scales[member],
                    self.is_coarse,
                    self.scale,
                    self.bias,
                    None if c is None else _addend(c[member, rows]),
                    self.activation,
                    result=fmt if fmt == BF16 else FP32,
                )
                d[member, rows] = in_format(_run(engine, job), fmt, engine)


def _bias(value: ArrayLike | None, n: int) -> np.ndarray | None:
    if value is None:
        return None
    bias = arguments.float32s("bias", value)
    if bias.size != 1 and (bias.size != n or bias.shape[-1] != n):
        raise ValueError(f"bias must have the shape ({n},), one for each column, not {bias.shape}; c takes others")
    return np.broadcast_to(bias.reshape(-1), (n,))


def _addend(c: np.ndarray) -> np.ndarray:
    return c if c.dtype == BF16.dtype else arguments.float32s("c", c)


def _run(engine: Backend, job: Linear) -> np.ndarray:
    """One job serves dense FP8. Anything else is summed first, each 128 of K by itself if those have scales."""
    operands, product = job.source, job.product
    assert isinstance(operands, Matrices)
    length = operands.a.shape[-1]
    is_plain = operands.scales is None and operands.positions is None and length > 0
    if is_plain and product.a in FP8 and product.b in FP8 and product.c == FP32:
        return engine.linear(balanced(job))

    def on_sums(some: Matrices, **changes: object) -> np.ndarray:
        sums = engine.gemm(some, None, product)[0] if length else np.zeros(job.sums_shape, np.float32)
        source = arguments.float32s("the sums", sums)
        return engine.linear(balanced(dataclasses.replace(job, source=source, product=Product(), **changes)))

    if not job.is_blocked:
        return on_sums(operands)
    assert job.a_scales is not None and job.b_scales is not None
    b_scales = spread(job.b_scales, (len(job.b_scales), job.sums_shape[1]))
    spans, total = slices(length, BLOCK if operands.positions is None else BLOCK // 2), job.c
    for n, span in enumerate(spans):
        part = {"a_scales": job.a_scales[n, None], "b_scales": np.broadcast_to(b_scales[n], (1, job.sums_shape[1]))}
        unfinished = {} if span is spans[-1] else {"bias": None, "activation": Function.NONE, "result": FP32}
        total = on_sums(operands.span(span.start, span.stop), c=total, is_coarse=False, **part, **unfinished)
    assert total is not None
    return total
