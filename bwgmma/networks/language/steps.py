"""A network as steps over named buffers, each of which has a row for each token. A step is one job of the tile."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bwgmma.model.formats import BF16, Format
from bwgmma.model.linear import Pairing
from bwgmma.model.profiles import Product
from bwgmma.model.quantization import Norm
from bwgmma.model.vector_constants import Function

EMBEDDED, LOGITS = "embedded", "logits"  # The host writes the first buffer, and reads the second.
KEYS_AT_ONCE = 128


@dataclass(frozen=True, kw_only=True, eq=False)
class Step:
    name: str  # The same in every layer.
    layer: int | None
    source: str
    target: str

    def macs(self, tokens: range) -> int:
        """The products that the network needs for the tokens at these positions, without padding."""
        return 0

    def bytes_read(self, tokens: range) -> int:
        """Of the weights' codes and of the cache, each once, without padding."""
        return 0


@dataclass(frozen=True, kw_only=True, eq=False)
class AddPositions(Step):
    """From float32 to BF16."""

    table: np.ndarray  # float32 [positions, width]


@dataclass(frozen=True, kw_only=True, eq=False)
class Quantize(Step):
    """From BF16 to E4M3 with scales."""

    columns: int
    norm: Norm | None
    group: int | None
    is_shared: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class Project(Step):
    """A linear layer on what a `Quantize` made. `model.linear.Linear` explains most fields."""

    codes: np.ndarray  # [N, K]
    scales: np.ndarray
    is_coarse: bool
    bias: np.ndarray | None
    parameters: int
    residual: str | None = None
    residual_columns: int = 0  # Unless it is 0, the residual has only so many, which repeat.
    activation: Function = Function.NONE
    pairing: Pairing = Pairing.NONE
    angles: np.ndarray | None = None  # A row for each position.
    rotated: int = 0
    result: Format = BF16
    cached_from: int | None = None  # The columns from here on join the layer's cache.

    def macs(self, tokens: range) -> int:
        return len(tokens) * self.parameters

    def bytes_read(self, tokens: range) -> int:
        return self.parameters


@dataclass(frozen=True, kw_only=True, eq=False)
class Attend(Step):
    """Causal attention, from E4M3 to BF16. A row of the layer's cache has a token's heads of K, and then those of V."""

    heads: int
    key_heads: int
    head_size: int
    key_size: int  # With its padding, like the next.
    value_size: int
    scale: float
    window: int | None  # The keys that a query sees, with its own.

    def macs(self, tokens: range) -> int:
        seen = np.minimum(np.arange(tokens.start, tokens.stop) + 1, self.window or tokens.stop)
        return int(seen.sum()) * self.heads * 2 * self.head_size

    def bytes_read(self, tokens: range) -> int:
        keys = min(tokens.stop, (self.window or tokens.stop) + len(tokens) - 1)
        return keys * self.key_heads * 2 * self.head_size


class Task(NamedTuple):
    """A step for the tokens at some positions. A `Quantize` passes over the first `skipped` rows of its source."""

    step: Step
    tokens: range
    skipped: int = 0


@dataclass(frozen=True)
class Network:
    embedding: np.ndarray  # [vocabulary, width], as the first step takes it.
    body: tuple[Step, ...]
    final_norm: Quantize
    head: tuple[Project, ...]  # The last one gives the logits.
    product: Product

    def tasks(self, tokens: range, wanted: int) -> list[Task]:
        """A forward pass, with logits for the last `wanted` tokens."""
        body, last = [Task(step, tokens) for step in self.body], tokens[-wanted:]
        return [*body, Task(self.final_norm, last, len(tokens) - wanted), *(Task(step, last) for step in self.head)]
