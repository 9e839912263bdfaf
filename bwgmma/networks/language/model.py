"""What users call."""

import os
import warnings
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bwgmma import arguments
from bwgmma.backends import Backend, backend_of
from bwgmma.backends.backend import RunTime
from bwgmma.checkpoints.libraries import stated_block_sizes
from bwgmma.graph.graph import Graph
from bwgmma.model.formats import E4M3, FP32
from bwgmma.model.profiles import Product, Profile
from bwgmma.networks.language.architecture import architecture_of
from bwgmma.networks.language.checkpoint import Checkpoint
from bwgmma.networks.language.decoding import Settings
from bwgmma.networks.language.forward import Sequence, graphs_to_generate
from bwgmma.networks.language.network import Builder
from bwgmma.networks.language.source import CONFIG, Source
from bwgmma.networks.language.weights import RECIPES
from bwgmma.progress import Progress

MAX_TOKENS = 1 << 16


class Pass(NamedTuple):
    """One forward pass."""

    graph: Graph
    position: int  # Of its first token.
    logits: np.ndarray
    timing: RunTime | None  # Unless it ran on the golden model.
    scores: np.ndarray  # For the next token: the last logits, in `generate` after the checkpoint's settings.

    @property
    def token(self) -> int:
        if np.isnan(self.logits[-1]).any():
            raise ValueError("the logits are NaN: this model overflows FP32")
        return int(self.scores.argmax())

    @property
    def macs(self) -> int:
        return sum(operation.at(self.position).macs for operation in self.graph.operations)

    @property
    def bytes_read(self) -> int:
        return sum(operation.at(self.position).bytes_read for operation in self.graph.operations)


class LanguageModel:
    """A checkpoint with its weights in FP8. `load_model` makes one.

    It takes up to `positions` tokens. `commit` is that of a model from the hub, and `notes` say where the checkpoint is
    not used as it is.
    """

    def __init__(self, source: Source, recipe: str, profile: str | Profile, *, progress: bool = True) -> None:
        self.recipe = arguments.one_of("a model's recipe", recipe, RECIPES)
        product, config = Product.of(profile, E4M3, E4M3, FP32), source.json(CONFIG)
        self.commit = source.commit
        self.architecture = architecture_of(config)
        self.positions = min(self.architecture.positions, MAX_TOKENS)
        self._settings = Settings(source, self.architecture.vocabulary)
        tensors = Checkpoint(source, stated_block_sizes(config.get("quantization_config")))
        builder = Builder(self.architecture, tensors, recipe, product, self.positions)
        with Progress("quantising the weights", shown=arguments.truth("progress", progress)) as bar:
            self.network = builder.network(bar)
        self.notes = builder.notes

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The tokens that end a text, as the checkpoint's configurations and its tokenizer name them."""
        return self._settings.end_tokens

    def logits(self, token_ids: ArrayLike, backend: str | Backend = "model") -> np.ndarray:
        """float32 [tokens, vocabulary], from one forward pass."""
        return self.forward(token_ids, backend).logits

    def generate(
        self,
        token_ids: ArrayLike,
        new_tokens: int,
        backend: str | Backend = "model",
        *,
        stop: Collection[int] | None = None,
    ) -> list[int]:
        """The ids of up to `new_tokens` tokens, each the most likely one under the checkpoint's generation settings.

        A token in `stop` is the last. By default those are `end_tokens`, and `stop=()` goes on past them.
        """
        return [each.token for each in self.passes(token_ids, new_tokens, backend, stop=stop)]

    def forward(self, token_ids: ArrayLike, backend: str | Backend = "model") -> Pass:
        """`logits`, with what they cost."""
        ids, backend = self._checked(token_ids, 1), backend_of(backend)
        arguments.check_size("the array of logits", (len(ids), self.architecture.vocabulary))
        graph = Sequence(self.network, len(ids)).graph(len(ids), len(ids))
        with backend.load(graph) as session, backend.progress("logits") as progress:
            [logits], timing = session.run(graph, progress, [self.network.embedding[ids]])
        return Pass(graph, 0, logits, timing, logits[-1])

    def passes(
        self,
        token_ids: ArrayLike,
        new_tokens: int,
        backend: str | Backend = "model",
        *,
        stop: Collection[int] | None = None,
    ) -> list[Pass]:
        """`generate`'s: one for the prompt, and one for each new token but the last. Each has one row of logits."""
        count = arguments.integer("new_tokens", new_tokens, 0, MAX_TOKENS)
        ids, backend, rules = self._checked(token_ids, count), backend_of(backend), self._settings.rules()
        stop = self.end_tokens if stop is None else stop
        ends = {arguments.integer("a token in stop", each, -1, 2**31) for each in stop}
        prompt, new, done = ids.tolist(), list[int](), list[Pass]()
        if not count:
            return done
        graphs = graphs_to_generate(self.network, len(prompt), count)
        with backend.load(*graphs) as session, backend.progress("generate") as progress:
            for number in progress.shares([1] * count):
                graph, position = (graphs[1], len(prompt) + number - 1) if number else (graphs[0], 0)
                [logits], timing = session.run(graph, progress, [self.network.embedding[new[-1:] or prompt]], position)
                scores = rules.scores(logits[-1], prompt, new, is_last=number == count - 1)
                done.append(Pass(graph, position, logits, timing, scores))
                new.append(done[-1].token)
                if new[-1] in ends:
                    break
        return done

    def _checked(self, token_ids: ArrayLike, new_tokens: int) -> np.ndarray:
        ids, vocabulary = arguments.array("token_ids", token_ids), self.architecture.vocabulary
        if ids.ndim != 1 or not ids.size:
            raise ValueError(f"token_ids must be one sequence of at least one token, not of the shape {ids.shape}")
        if ids.dtype.kind not in "iu":
            raise TypeError(f"token_ids must be integers from 0 to {vocabulary - 1:,}, not {ids.dtype}")
        if len(bad := ids[(ids < 0) | (ids >= vocabulary)]):
            raise ValueError(f"the token id {bad[0]} is not in the vocabulary, which runs from 0 to {vocabulary - 1:,}")
        if (needed := len(ids) + max(new_tokens - 1, 0)) > self.positions:  # The last new token is never read.
            raise ValueError(f"the tokens need {needed:,} positions, past this model's limit of {self.positions:,}")
        return ids


def load_model(
    name_or_folder: str | os.PathLike[str],
    recipe: str = "rowwise",
    *,
    revision: str | None = None,
    profile: str | Profile = "exact",
    progress: bool = True,
) -> LanguageModel:
    """A Llama-family or GPT-2 checkpoint as transformers saves it, from a folder or by its name on the hub.

    `recipe` is `tensor`, `rowwise` or `block128`. Weights that are already FP8 keep their codes and scales.
    `revision` is a branch, a tag or a commit on the hub, by default `main`.
    """
    model = LanguageModel(Source(name_or_folder, revision), recipe, profile, progress=progress)
    for note in model.notes:
        warnings.warn(note, stacklevel=2)
    return model
