"""The words in which an instruction's record says what it touches and when it faults.

Sizes and conditions are formulas. The decoder works them out on wires and the benches on numbers, so they use only what
means the same for both: `+ - * << | &`, comparisons, and the methods of `Operands`. `x == 0` stands for "not x".
"""

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from bwgmma.model.formats import Format
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.constants import FRAGMENT, Fault


class Operands(Protocol):
    """An instruction's registers, the settings at the time, and the build."""

    config: TileConfig
    shape_fragments: Any  # The rows in rd's upper half, times the fragments of a row in its lower half.

    def __getitem__(self, name: str, /) -> Any:
        """`rs1`, `rs2`, `rd`, or a setting."""
        ...

    def bits(self, value: Any, low: int, high: int) -> Any: ...

    def choose(self, condition: Any, if_true: Any, if_false: Any) -> Any: ...

    def is_format(self, setting: str, formats: Iterable[Format]) -> Any: ...

    def per_format(self, setting: str, formats: Sequence[Format], value: Callable[[Format], Any]) -> Any:
        """Arbitrary if the setting names none of the formats."""
        ...


Formula = Callable[[Operands], Any]


class Place(enum.Enum):
    """How an operand names local memory."""

    TMEM = enum.auto()
    SMEM = enum.auto()
    EITHER = enum.auto()
    TMEM_FRAGMENT = enum.auto()  # By the number of a fragment, not by a byte's address.


@dataclass(frozen=True)
class Size:
    text: str
    fragments: Formula


@dataclass(frozen=True)
class Access:
    """A span of local memory. It faults if it is misaligned or not all there, or is a source that gets overwritten."""

    name: str
    place: Place
    at: str  # The register or the setting that has its address.
    size: Size
    offset: str = ""  # A setting that moves it on by so many fragments.
    when: str | Formula = ""  # A setting that must be 1, or a condition. Otherwise there is no such access.
    is_built: Callable[[TileConfig], bool] = lambda config: True
    alignment: int = FRAGMENT
    may_be_destination: bool = False  # Whether the destination may start at the same address.

    def is_made(self, x: Operands) -> Any:
        return self.when(x) if callable(self.when) else x[self.when] if self.when else 1


@dataclass(frozen=True)
class Transfer:
    """The global memory at rs2: one fragment, or with a `stride` setting, rows of the shape in rd."""

    writes: bool
    stride: str = ""
    shape: str = "rd"  # Or the setting that has the shape instead.


@dataclass(frozen=True)
class Check:
    """A cause of a fault, beyond those that follow from the spans."""

    fault: Fault
    text: str
    fails: Formula
