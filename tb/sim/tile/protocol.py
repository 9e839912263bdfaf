"""What passes between a link and its simulator, as little-endian 32-bit words. host.cpp reads the same."""

from typing import NamedTuple

REQUEST_WORDS = 9
READ_LATENCY = 32  # Cycles from an address to its first beat, and from a burst's last beat to its response.
PATIENCE = 200_000  # Cycles without any transfer that mean a hang.


class Order(NamedTuple):
    """The requests follow."""

    requests: int
    answers: int
    cycles: int
    reset: int


class Outcome(NamedTuple):
    """There follow four words an answer, (ok, data) for each bus transfer, and (cycle, activity) for each change."""

    cycles: int
    interrupt: int
    busy: int
    answers: int
    transfers: int
    changes: int
