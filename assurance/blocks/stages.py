"""A pipeline that stalls as a whole, for the testbenches of blocks that are one."""

import random
from collections import deque

from assurance.blocks.replay import Cycle


class Stages:
    """An item is a `Cycle` with the inputs of one transfer, and the outputs that it gives `latency` stages later."""

    def __init__(self, rng: random.Random, latency: int) -> None:
        self._rng = rng
        self._held: deque[Cycle | None] = deque([None] * latency, maxlen=latency)

    def offer(self, item: Cycle, *, valid: bool = True, answered: bool = True) -> list[Cycle]:
        """The cycles until it is taken, which is in the last. Unless it is `answered`, it has no output."""
        cycles, due = [], self._held[0]
        while True:
            o_ready = self._rng.random() > 0.1
            moves, shown = o_ready or not due, due or Cycle()
            given = {**item.given, "i_valid": valid, "o_ready": o_ready}
            cycles.append(Cycle(given, {**shown.wanted, "o_valid": bool(due), "i_ready": moves}, shown.unknown))
            if moves:
                self._held.append(item if valid and answered else None)
                return cycles
