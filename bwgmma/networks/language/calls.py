"""Steps as calls of a backend, with arrays for buffers."""

import numpy as np

from bwgmma.backends.model import Backend
from bwgmma.model import vector
from bwgmma.model.attention import Attention
from bwgmma.model.convert import Conversion
from bwgmma.model.formats import BF16, E4M3
from bwgmma.model.linear import Linear
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import Product
from bwgmma.model.quantization import Quantization
from bwgmma.networks.language.steps import EMBEDDED, KEYS_AT_ONCE, LOGITS, AddPositions, Attend, Project, Quantize, Task
from bwgmma.progress import Progress


class Calls:
    """One sequence of up to `capacity` tokens."""

    def __init__(self, backend: Backend, product: Product, capacity: int) -> None:
        self._backend, self._product, self._capacity = backend, product, capacity
        self.buffers: dict[str, np.ndarray] = {}
        self.caches: dict[int | None, np.ndarray] = {}
        self._scales: dict[str, np.ndarray] = {}

    def run(self, tasks: list[Task], rows: np.ndarray, progress: Progress) -> tuple[np.ndarray, None]:
        """The logits for these rows of the embedding. Nothing is timed."""
        self.buffers[EMBEDDED], done, work = rows, 0, sum(step.macs(tokens) for step, tokens, _ in tasks)
        for step, tokens, skipped in tasks:
            source = self.buffers[step.source][skipped:]
            match step:
                case AddPositions():
                    result = self._backend.linear(Linear(source, c=step.table[tokens], result=BF16))
                case Quantize():
                    job = Quantization(
                        source[:, : step.columns], Conversion(E4M3), step.group, step.is_shared, step.norm
                    )
                    result, self._scales[step.target] = self._backend.quantize(job)
                case Project():
                    result = self._project(step, source, tokens)
                case _:
                    assert isinstance(step, Attend)
                    result = self._attend(step, source, tokens)
            self.buffers[step.target] = result
            progress.report((done := done + step.macs(tokens)) / work)
        return self.buffers[LOGITS], None

    def _project(self, step: Project, source: np.ndarray, tokens: range) -> np.ndarray:
        residual = self.buffers[step.residual] if step.residual else None
        if residual is not None and step.residual_columns:
            residual = residual[:, np.arange(len(step.codes)) % step.residual_columns]
        job = Linear(
            Matrices(source.view(np.uint8)[None], step.codes.T[None]),
            self._product,
            a_scales=self._scales[step.source],
            b_scales=step.scales,
            is_coarse=step.is_coarse,
            bias=step.bias,
            c=residual,
            activation=step.activation,
            pairing=step.pairing,
            angles=None if step.angles is None else step.angles[tokens],
            rotated=step.rotated,
            result=step.result,
        )
        result = self._backend.linear(job)
        if step.cached_from is None:
            return result
        queries, new = np.hsplit(result.view(np.uint8), [step.cached_from])
        if step.layer not in self.caches:
            self.caches[step.layer] = np.zeros((self._capacity, new.shape[1]), np.uint8)
        self.caches[step.layer][tokens] = new
        return queries

    def _attend(self, step: Attend, queries: np.ndarray, tokens: range) -> np.ndarray:
        def by_head(rows: np.ndarray, heads: int, size: int) -> np.ndarray:
            return rows[:, : heads * size].reshape(len(rows), heads, size).swapaxes(0, 1)

        cache = self.caches[step.layer][: tokens.stop]
        q = by_head(queries.view(np.uint8), step.heads, step.key_size)
        k = by_head(cache, step.key_heads, step.key_size)
        v = by_head(cache[:, step.key_heads * step.key_size :], step.key_heads, step.value_size)
        products = self._product, self._product
        job = Attention(q, k, v, None, tokens.start, step.scale, KEYS_AT_ONCE, *products, window=step.window or 0)
        return vector.narrowed(self._backend.attention(job).swapaxes(0, 1).reshape(len(tokens), -1))
