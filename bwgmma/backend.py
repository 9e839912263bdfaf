"""What computes a result. Arguments arrive here checked, and never empty."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from bwgmma.model import convert, dot, softmax
from bwgmma.model.formats import Format
from bwgmma.model.modes import Rounding, Saturate
from bwgmma.model.threefry import random_words
from bwgmma.progress import Progress

PIECE = 1 << 16  # Elements at a time, few enough for the processor's cache.


@dataclass(frozen=True)
class Conversion:
    fmt: Format
    rounding: Rounding
    saturate: Saturate
    seed: int | None = None
    offset: int = 0


class Backend(ABC):
    """Pass one as `backend` in place of its name to set its options or read its counters."""

    name: str

    def __init__(self, *, progress: bool = True) -> None:
        self._shows_progress = progress

    def _progress(self, operation: str) -> Progress:
        return Progress(f"{operation} on {self.name}", shown=self._shows_progress)

    @abstractmethod
    def convert(self, x: np.ndarray, how: Conversion, random: np.ndarray | None) -> np.ndarray:
        """The codes of a flat float32 array."""

    @abstractmethod
    def softmax(self, scores: np.ndarray, fmt: Format, scale: float, out_exponent: int) -> np.ndarray:
        """The codes for float32 [rows, length]."""

    @abstractmethod
    def dot(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        """Codes a, b [n, K] and c [n]."""

    @abstractmethod
    def gemm(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        """Codes a [batch, M, K], b [batch, K, N] and c [batch, M, N]."""


class Model(Backend):
    """The golden model."""

    name = "model"

    def convert(self, x: np.ndarray, how: Conversion, random: np.ndarray | None) -> np.ndarray:
        codes = np.empty(len(x), how.fmt.code_dtype)
        with self._progress("convert") as progress:
            for part in progress.pieces(len(x), PIECE):
                bits = None if random is None else random[part]
                if how.seed is not None:
                    bits = random_words(how.seed, how.offset + part.start, part.stop - part.start)
                codes[part] = convert.convert(x[part], how.fmt, how.rounding, how.saturate, bits)
        return codes

    def softmax(self, scores: np.ndarray, fmt: Format, scale: float, out_exponent: int) -> np.ndarray:
        codes = np.empty(scores.shape, fmt.code_dtype)
        with self._progress("softmax") as progress:
            for rows in progress.pieces(len(scores), PIECE // scores.shape[1]):
                codes[rows] = softmax.softmax(scores[rows], fmt, scale, out_exponent)
        return codes

    def dot(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        d = np.empty_like(c)
        with self._progress("dot") as progress:
            for rows in progress.pieces(len(c), PIECE // 16):
                d[rows] = dot.dot(a[rows], b[rows], c[rows])
        return d

    def gemm(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        batch, m, n = c.shape
        d = np.empty(c.shape, c.dtype)
        with self._progress("gemm") as progress:
            for some in progress.pieces(batch, PIECE // (m * n)):
                for columns in progress.pieces(n, 512):
                    for rows in progress.pieces(m, PIECE // min(n, 512)):
                        part = some, rows, columns
                        d[part] = dot.gemm(a[some, rows], b[some, :, columns], c[part])
        return d
