"""How a bench disturbs a unit's streams."""

import random
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Traffic:
    idle: float = 0.0  # The usual chance that a source withholds its next transfer for a cycle.
    stall: float = 0.0  # The same for the sink's `ready`.
    resets: int = 0  # False starts, each cut short by a reset with data in flight.
    seed: int = 0
    wait: float = 0.0  # The usual chance that a stall lasts until there is an offer, as AXI allows.


def pauses(rng: random.Random, chance: float) -> Iterator[bool]:
    """Whether to pause in each cycle. Spells of none and of nearly all let queues both drain and fill."""
    while True:
        spell = rng.choice([0.0, chance, chance, 0.95]) if chance else 0.0
        for _ in range(rng.choice([3, 10, 30, 60])):
            yield rng.random() < spell
