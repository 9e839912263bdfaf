"""Build parameters of each unit. None of them changes a result bit."""

from dataclasses import dataclass
from typing import ClassVar

from bwgmma.model.formats import CONVERTER_FORMATS, E4M3, E5M2, UE5M3, Format
from bwgmma.model.modes import Rounding

# One BWGMMA operation is C[M][N] += A[M][K] @ B[K][N].
TILE_M, TILE_N, TILE_K = 16, 16, 32
LONGEST_ROW = 65_536
POWERS_OF_TWO_TO_16 = (1, 2, 4, 8, 16)


def _require(name: str, value: object, allowed: range | tuple[int, ...]) -> None:
    if type(value) is not int or value not in allowed:
        choices = (
            f"an integer from {allowed[0]} to {allowed[-1]:,}"
            if isinstance(allowed, range)
            else "one of " + ", ".join(map(str, allowed))
        )
        raise ValueError(f"{name} must be {choices}, not {value!r}")


@dataclass(frozen=True)
class DotConfig:
    """The lone dot unit: E4M3 operands, profile `exact`."""

    unit: ClassVar[str] = "dot"


@dataclass(frozen=True)
class MmaConfig:
    """The BWGMMA array."""

    unit: ClassVar[str] = "mma"
    dot_units: int = 16

    def __post_init__(self) -> None:
        _require("dot_units", self.dot_units, POWERS_OF_TWO_TO_16)

    @property
    def macs_per_cycle(self) -> int:
        return self.dot_units * TILE_K


@dataclass(frozen=True)
class SoftmaxConfig:
    unit: ClassVar[str] = "softmax"
    lanes: int = 4
    max_row: int = 1024  # Rounded up to whole transfers.

    def __post_init__(self) -> None:
        _require("lanes", self.lanes, range(1, 17))
        _require("max_row", self.max_row, range(1, LONGEST_ROW + 1))

    @property
    def max_transfers(self) -> int:
        return -(-self.max_row // self.lanes)


@dataclass(frozen=True)
class ConvertConfig:
    unit: ClassVar[str] = "convert"
    lanes: int = 4
    formats: tuple[Format, ...] = (E4M3, E5M2, UE5M3)
    roundings: tuple[Rounding, ...] = tuple(Rounding)
    generator: bool = True

    def __post_init__(self) -> None:
        _require("lanes", self.lanes, POWERS_OF_TWO_TO_16)
        if not self.formats or not set(self.formats) <= set(CONVERTER_FORMATS):
            names = ", ".join(fmt.name for fmt in CONVERTER_FORMATS)
            raise ValueError(f"formats must be one or more of {names}")
        if not self.roundings or not all(isinstance(mode, Rounding) for mode in self.roundings):
            raise ValueError("roundings must be one or more members of Rounding")
        if Rounding.HOTSWAP in self.roundings and UE5M3 not in self.formats:
            raise ValueError("rounding hotswap needs the format ue5m3 in the build")


UnitConfig = DotConfig | MmaConfig | SoftmaxConfig | ConvertConfig
UNITS: dict[str, type[UnitConfig]] = {
    config.unit: config for config in (DotConfig, MmaConfig, SoftmaxConfig, ConvertConfig)
}
