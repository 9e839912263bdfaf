"""The cycles that each layer of a network takes on the tile."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from bwgmma.backends.estimate import Estimator
from bwgmma.backends.tile import TileBackend

OUTSIDE = "(outside any forward)"  # Backward passes, for instance.
WHOLE_MODEL = "(the model itself)"


@dataclass
class Cycles:
    are_estimated: bool
    by_layer: Counter[str] = field(default_factory=Counter)  # Each without the layers that it calls.

    @property
    def total(self) -> int:
        return self.by_layer.total()

    def __str__(self) -> str:
        width = max(map(len, self.by_layer), default=0)
        rows = (f"{name:{width}}  {each:15,}  {each / self.total:6.1%}" for name, each in self.by_layer.items())
        return "\n".join([f"{self.total:,} {'estimated ' * self.are_estimated}cycles", *rows])


@contextlib.contextmanager
def count_cycles(model: Any, backend: TileBackend) -> Iterator[Cycles]:
    """Shares out among the modules of `model` what `backend` counts within the `with` block.

    `backend` is the `Estimator` or the `Simulator` that the model's layers were given.
    """
    if not isinstance(backend, TileBackend):
        raise TypeError(f"count_cycles needs the Estimator or the Simulator that the layers use, not {backend!r}")
    cycles, running, counted = Cycles(isinstance(backend, Estimator)), [OUTSIDE], backend.cycles

    def settle() -> None:
        nonlocal counted
        if backend.cycles > counted:
            cycles.by_layer[running[-1]] += backend.cycles - counted
        counted = backend.cycles

    def enter(name: str, *_: Any) -> None:
        settle()
        running.append(name)

    def leave(*_: Any) -> None:
        settle()
        running.pop()

    with contextlib.ExitStack() as hooks:
        hooks.callback(settle)
        for name, module in model.named_modules():
            hooks.enter_context(
                module.register_forward_pre_hook(functools.partial(enter, name or WHOLE_MODEL), prepend=True)
            )
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield cycles
