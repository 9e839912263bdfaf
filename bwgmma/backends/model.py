"""What computes a result. Arguments arrive here checked, and never empty."""

import dataclasses
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np
from threadpoolctl import threadpool_limits

from bwgmma.arguments import integer, truth
from bwgmma.model import attention, dot, linear, quantization, softmax
from bwgmma.model.attention import Attention
from bwgmma.model.config import TILE_M
from bwgmma.model.convert import Conversion, convert_codes
from bwgmma.model.formats import SCALE_BLOCK, Format
from bwgmma.model.linear import Linear
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import Product
from bwgmma.model.quantization import Quantization
from bwgmma.progress import PIECE, Progress, slices

OPERAND_PIECE = 1 << 19
ATTENTION_PIECE = 1 << 21  # Scores, or elements of K and V.
COLUMNS = 256
RESULTS_AT_ONCE = 1 << 22
WORTH_THREADS = 1 << 24  # MACs.
Converted = tuple[np.ndarray, np.ndarray | None]


class Codes(Protocol):
    """A flat array, or something that makes each piece of one when it is asked for."""

    def __len__(self) -> int: ...
    def __getitem__(self, part: slice, /) -> np.ndarray: ...


class Backend(ABC):
    """Pass one as `backend` in place of its name to set its options or read its counters."""

    name: str

    def __init__(self, *, progress: bool = True) -> None:
        self._shows_progress = truth("progress", progress)

    def _progress(self, operation: str) -> Progress:
        return Progress(f"{operation} on {self.name}", shown=self._shows_progress)

    @abstractmethod
    def convert(self, codes: Codes, how: Conversion, random: np.ndarray | None, scales: np.ndarray | None) -> Converted:
        """As `model.convert.convert_codes`."""

    @abstractmethod
    def softmax(self, scores: np.ndarray, fmt: Format, scale: float, out_exponent: int) -> np.ndarray:
        """The codes for float32 [rows, length]."""

    @abstractmethod
    def dot(self, operands: Matrices, c: np.ndarray, product: Product) -> np.ndarray:
        """A batch of products with one result each."""

    @abstractmethod
    def gemm(self, operands: Matrices, c: np.ndarray | None, product: Product) -> np.ndarray:
        """c is [batch, M, N], or None for +0."""

    @abstractmethod
    def attention(self, job: Attention) -> np.ndarray: ...

    def linear(self, job: Linear) -> np.ndarray:
        raise ValueError(f"the backend {self.name} applies no FP32 scales, bias or activation")

    def quantize(self, job: Quantization) -> tuple[np.ndarray, np.ndarray]:
        """As `model.quantization.quantize`."""
        raise ValueError(f"the backend {self.name} finds no FP32 scales")


def convert_in_pieces(
    convert: Callable[..., Converted], pieces: Iterable[slice], codes: Codes, how: Conversion, *each: np.ndarray | None
) -> Converted:
    result, scales = np.empty(len(codes), how.fmt.code_dtype), np.empty(len(codes) // SCALE_BLOCK, np.uint8)
    for part in pieces:
        moved = dataclasses.replace(how, offset=how.offset + part.start)
        result[part], found = convert(codes[part], moved, *(None if x is None else x[part] for x in each))
        if found is not None:
            scales[part.start // SCALE_BLOCK : part.stop // SCALE_BLOCK] = found
    return result, scales if how.blocks else None


class Model(Backend):
    """The golden model. Large products use `threads` cores: by default, all that the process may."""

    name = "model"

    def __init__(self, *, threads: int | None = None, progress: bool = True) -> None:
        super().__init__(progress=progress)
        available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._threads = integer("threads", threads, 1, 2**16) if threads else available or 1

    def convert(self, codes: Codes, how: Conversion, random: np.ndarray | None, scales: np.ndarray | None) -> Converted:
        with self._progress("convert") as progress:
            return convert_in_pieces(convert_codes, progress.pieces(len(codes), PIECE), codes, how, random, scales)

    def softmax(self, scores: np.ndarray, fmt: Format, scale: float, out_exponent: int) -> np.ndarray:
        codes = np.empty(scores.shape, fmt.code_dtype)
        with self._progress("softmax") as progress:
            for rows in progress.pieces(len(scores), PIECE // scores.shape[1]):
                codes[rows] = softmax.softmax(scores[rows], fmt, scale, out_exponent)
        return codes

    def dot(self, operands: Matrices, c: np.ndarray, product: Product) -> np.ndarray:
        return self.gemm(operands, c, product)

    def gemm(self, operands: Matrices, c: np.ndarray | None, product: Product) -> np.ndarray:
        (batch, m, k), n = operands.a.shape, operands.b.shape[2]
        d = np.zeros((batch, m, n), product.c.dtype) if c is None else c.copy()
        width = min(n, COLUMNS)
        height = min(m, PIECE // width)
        count = min(batch, max(PIECE // (height * width), 1))
        # Each row of a sparse A gathers a B of its own.
        per_product = count * (height + width if operands.positions is None else height * width)
        whole = np.lcm(product.rule.group, SCALE_BLOCK)  # Cutting K elsewhere would split a group or a block.
        depth = int(max(OPERAND_PIECE // per_product // whole, 1) * whole)

        def compute(part: tuple[slice, slice, slice]) -> None:
            some = operands.part(*part)
            for start in range(0, k, depth):
                d[part] = dot.gemm(some.span(start, start + depth), np.ascontiguousarray(d[part]), product)

        parts = list(itertools.product(slices(batch, count), slices(m, height), slices(n, width)))
        self._for_each("gemm", compute, parts, d.size * k)
        return d

    def attention(self, job: Attention) -> np.ndarray:
        heads, queries, _ = job.q.shape
        out = np.empty((heads, queries, job.v.shape[2]), np.float32)
        block = min(job.block, job.k.shape[1])
        height = max(min(256, ATTENTION_PIECE // block), TILE_M) // TILE_M * TILE_M
        together = min(height // queries, ATTENTION_PIECE // (block * (job.q.shape[2] + out.shape[2])))

        def compute(part: tuple[slice, slice]) -> None:
            out[part] = attention.attention(job.part(*part))

        parts = list(itertools.product(slices(heads, together), slices(queries, height)))
        self._for_each("attention", compute, parts, out.size * job.k.shape[1])
        return out

    def linear(self, job: Linear) -> np.ndarray:
        y = np.empty(job.shape, job.result.dtype)
        width = job.sums_shape[1]
        for rows in slices(len(y), RESULTS_AT_ONCE // width):
            some, results = job.rows(rows), y[rows]
            if isinstance(some.source, Matrices) and not some.is_blocked:
                some = dataclasses.replace(some, source=self.gemm(some.source, None, some.product)[0])
            # Products want many rows at once, and what follows them wants to stay in the cache.
            for few in slices(len(results), len(results) if some.is_blocked else 2 * PIECE // width):
                results[few] = linear.linear(some.rows(few), self.gemm)
        return y

    def quantize(self, job: Quantization) -> tuple[np.ndarray, np.ndarray]:
        return quantization.quantize(job)

    def _for_each(self, operation: str, compute: Callable[..., None], parts: list, macs: int) -> None:
        if len(parts) == 1 and macs < WORTH_THREADS:
            return compute(parts[0])
        pool = ThreadPoolExecutor(self._threads)
        # The matrices are too small for a BLAS' own threads to help.
        with self._progress(operation) as progress, threadpool_limits(1, "blas"):
            try:
                for done, _ in enumerate((pool.map if self._threads > 1 else map)(compute, parts), 1):
                    progress.report(done / len(parts))
            finally:
                pool.shutdown(cancel_futures=True)
