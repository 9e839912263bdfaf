"""What a circuit is built for. The library's parts read this, so that the units need not.

In standard cells a gate is cheap and a flop is dear, and synthesis makes slow adders. An FPGA has a flop behind
every LUT, fast carry chains and multipliers, and slow wires. So it wants more stages, and whole sums and products.
"""

import contextlib
import enum
from collections.abc import Iterator
from contextvars import ContextVar


class Style(enum.Enum):
    ASIC = enum.auto()
    FPGA = enum.auto()


_present = ContextVar("style", default=Style.ASIC)


def present_style() -> Style:
    """That of the block which is being constructed or built."""
    return _present.get()


@contextlib.contextmanager
def in_style(style: Style) -> Iterator[None]:
    token = _present.set(style)
    try:
        yield
    finally:
        _present.reset(token)


def optional_stages(count: int = 1) -> int:
    """The latency of this many optional cuts, skid buffers or registers: only an FPGA has them."""
    return count if present_style() is Style.FPGA else 0
