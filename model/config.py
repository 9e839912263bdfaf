"""Build parameters of each unit. Formats may be given by name. Only a profile changes result bits."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np

from bwgmma.model import profiles
from bwgmma.model.formats import (
    BF16,
    CONVERTER_FORMATS,
    E2M1,
    E4M3,
    E5M2,
    FORMATS,
    FP16,
    FP32,
    FP64,
    INT32,
    OPERAND_FORMATS,
    TF32,
    UE5M3,
    Format,
)
from bwgmma.model.modes import Rounding
from bwgmma.model.profiles import Aligned, Exact, Integer, Product, Profile, Rule, Runs, ScaleFormat, profile_of

# One BWGMMA operation is C[M][N] += A[M][K] @ B[K][N]. The rule fp4 doubles K.
TILE_M, TILE_N, TILE_K = 16, 16, 32
LONGEST_ROW = 65_536
POWERS_OF_TWO_TO_16 = (1, 2, 4, 8, 16)
HARDWARE_GROUPS = (4, 8, 16, 32)
MOST_STAGES = 12


def require(name: str, value: object, allowed: range | tuple[int, ...]) -> None:
    if type(value) is not int or value not in allowed:
        choices = (
            f"an integer from {allowed[0]} to {allowed[-1]:,}"
            if isinstance(allowed, range)
            else "one of " + ", ".join(map(str, allowed))
        )
        raise ValueError(f"{name} must be {choices}, not {value!r}")


def truth(name: str, value: Any) -> bool:
    """Python would take any word for true, "false" and "none" too."""
    if value is not None and (isinstance(value, str | list | tuple) or np.ndim(value) or value not in (0, 1)):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def set_switches(config: Any) -> None:
    for field in fields(config):
        if field.type is bool:
            object.__setattr__(config, field.name, truth(field.name, getattr(config, field.name)))


def _set_formats(config: object, field: str, given: Iterable[Format | str], allowed: Collection[Format]) -> None:
    """In one order, so that equal builds are equal records."""
    chosen = [FORMATS.get(each, each) if isinstance(each, str) else each for each in given]
    wrong = [getattr(each, "name", each) for each in chosen if each not in allowed]
    if wrong or not chosen:
        names = ", ".join(fmt.name for fmt in allowed)
        raise ValueError(f"{field} must be one or more of {names}" + (f", not {wrong[0]!r}" if wrong else ""))
    object.__setattr__(config, field, tuple(fmt for fmt in allowed if fmt in chosen))


def _nearest_buildable(fmt: Format, rule: Rule, scales: bool) -> str | None:
    """What to build instead, if the hardware lacks this rule for this format."""
    if fmt in (FP32, FP64):
        return "tf32 under hopper_tf32"
    aligned = next((each.name for each in profiles.SINGLE_RULES[::-1] if fmt in each.formats), "custom")
    if isinstance(rule, Exact) and ((scales and fmt != E2M1) or fmt in (BF16, TF32)):
        return f"{fmt.name} under {'mx' if fmt in profiles.MX.formats else aligned}"
    if type(rule) is Aligned and rule.group not in HARDWARE_GROUPS:
        return f"a group of {min(HARDWARE_GROUPS, key=lambda group: abs(group - rule.group))}"
    if type(rule) is Aligned or isinstance(rule, Integer) or rule in (profiles.EXACT, profiles.FP4):
        return None
    return f"{fmt.name} under {aligned if fmt in (BF16, TF32) else 'exact'}"


@dataclass(frozen=True)
class DotConfig:
    """The dot unit. Without `formats`, a GPU's profile brings all of its formats, and any other its first."""

    unit: ClassVar[str] = "dot"
    formats: tuple[Format, ...] = ()
    profile: Profile = profiles.PROFILES["exact"]
    accumulators: tuple[Format, ...] = (FP32,)  # Of float products. Integers always go to INT32.
    scales: bool = False
    stages: int | None = None  # The latency. None gives the depth at which the stages are balanced.
    fpga: bool = False  # Shorter stages, for LUTs, carry chains and DSP blocks. An array or a tile follows it.

    def __post_init__(self) -> None:
        set_switches(self)
        profile = profile_of(self.profile)
        usual = [fmt for fmt in profile.formats if fmt not in (FP32, FP64)]
        _set_formats(
            self, "formats", self.formats or (usual if profile.name in profiles.GPUS else usual[:1]), OPERAND_FORMATS
        )
        _set_formats(self, "accumulators", self.accumulators, (FP32, FP16))
        object.__setattr__(self, "profile", profile)
        object.__setattr__(self, "scales", self.scales or self.has_fp4 or profiles.MX in self.rules.values())
        for fmt, rule in self.rules.items():
            is_scaled = self.scales and not self.has_fp4  # Beside fp4, a rule that cannot have scales goes without.
            if nearest := _nearest_buildable(fmt, rule, is_scaled):
                wanted = f"{'scaled ' * is_scaled}{fmt.name} under {rule.name}"
                raise ValueError(f"{wanted} exists in the model only; the nearest in hardware is {nearest}")
        if self.stages is not None:
            require("stages", self.stages, range(1, MOST_STAGES + 1))

    @property
    def rules(self) -> dict[Format, Rule]:
        return {fmt: self.profile.rule(fmt) for fmt in self.formats}

    @property
    def operand_bits(self) -> int:
        """The width of A and of B: one group of the format that needs most."""
        return max(rule.group * fmt.storage_bits for fmt, rule in self.rules.items())

    @property
    def has_fp4(self) -> bool:
        return profiles.FP4 in self.rules.values()

    def tile_k(self, fmt: Format) -> int:
        """The products that one BWGMMA operation adds to each C."""
        return max(self.rules[fmt].group, TILE_K)

    def scale_formats(self, fmt: Format) -> tuple[ScaleFormat, ...]:
        """The block scales that the build takes beside operands of this format."""
        rule = self.rules[fmt]
        if isinstance(rule, Runs):
            return tuple(ScaleFormat)
        if isinstance(rule, Exact):
            return (ScaleFormat.E4M3,) * (self.scales and fmt == E2M1)
        return (ScaleFormat.E8M0,) * (self.scales and rule.takes_scales)

    def has_runs(self, fmt: Format) -> bool:
        """Whether each 16 products are summed first, and have scales of their own."""
        return ScaleFormat.E4M3 in self.scale_formats(fmt)

    def scale_count(self, fmt: Format) -> int:
        """The scales of a row of A, or of a column of B, in one operation."""
        return self.tile_k(fmt) // Runs.run if self.has_runs(fmt) else 1

    @property
    def has_integers(self) -> bool:
        return any(fmt.is_integer for fmt in self.formats)

    def product(self, a: Format, b: Format, c: Format, saturate: bool = False) -> Product | None:
        """What the build computes for these formats, if it can."""
        rule = self.rules.get(a)
        if rule and rule == self.rules.get(b) and c in rule.accumulators and c in (*self.accumulators, INT32):
            return Product(a, b, c, rule, saturate and c.is_integer)
        return None


@dataclass(frozen=True)
class MmaConfig:
    """The BWGMMA array."""

    unit: ClassVar[str] = "mma"
    dot_units: int = 16
    dot: DotConfig = DotConfig()
    transpose: bool = False  # Whether B may also arrive by columns.
    sparse: bool = False

    def __post_init__(self) -> None:
        set_switches(self)
        require("dot_units", self.dot_units, POWERS_OF_TWO_TO_16)

    @property
    def fpga(self) -> bool:
        return self.dot.fpga

    @property
    def keeps_b_in_ram(self) -> bool:
        """One dot unit reads a column a cycle, which a block RAM can serve if each transfer is whole rows of B."""
        sizes = {(rule.group, fmt.storage_bits) for fmt, rule in self.dot.rules.items()}
        is_plain = not (self.sparse or self.dot.scales) and len(sizes) == 1 and min(sizes)[0] % TILE_N == 0
        return self.fpga and self.dot_units == 1 and is_plain

    @property
    def expander_turns(self) -> int:
        """The cycles for a column of four-bit weights. Half the rate saves LUTs, and a board's DDR3 is slower."""
        return 2 if self.dot.fpga and self.dot_units == 1 else 1

    @property
    def macs_per_cycle(self) -> int:
        """For dense operands of the fastest format."""
        return self.dot_units * max(rule.group for rule in self.dot.rules.values())


@dataclass(frozen=True)
class SoftmaxConfig:
    unit: ClassVar[str] = "softmax"
    lanes: int = 4
    max_row: int = 1024  # Rounded up to whole transfers.
    fpga: bool = False

    def __post_init__(self) -> None:
        set_switches(self)
        require("lanes", self.lanes, range(1, 17))
        require("max_row", self.max_row, range(1, LONGEST_ROW + 1))

    @property
    def max_transfers(self) -> int:
        return -(-self.max_row // self.lanes)


@dataclass(frozen=True)
class VectorConfig:
    unit: ClassVar[str] = "vector"
    lanes: int = 8
    fpga: bool = False
    min_max: bool = False  # The adders can also choose the larger or the smaller.

    def __post_init__(self) -> None:
        set_switches(self)
        require("lanes", self.lanes, POWERS_OF_TWO_TO_16)


@dataclass(frozen=True)
class ConvertConfig:
    """The converter. Without `roundings`, it has all that its formats allow."""

    unit: ClassVar[str] = "convert"
    lanes: int = 4
    formats: tuple[Format, ...] = (E4M3, E5M2, UE5M3)
    roundings: tuple[Rounding, ...] = ()
    generator: bool = True
    sources: tuple[Format, ...] = (FP32,)
    scales: bool = False  # A power-of-two scale, given or found for each MX block.
    packing: bool = False
    fpga: bool = False

    def __post_init__(self) -> None:
        set_switches(self)
        require("lanes", self.lanes, POWERS_OF_TWO_TO_16)
        _set_formats(self, "formats", self.formats, CONVERTER_FORMATS)
        _set_formats(self, "sources", self.sources, CONVERTER_FORMATS)
        possible = [mode for mode in Rounding if mode is not Rounding.HOTSWAP or UE5M3 in self.formats]
        if not all(isinstance(mode, Rounding) for mode in self.roundings):
            raise ValueError("roundings must be members of Rounding")
        if not set(self.roundings) <= set(possible):
            raise ValueError("rounding hotswap needs the format ue5m3 in the build")
        object.__setattr__(self, "roundings", tuple(sorted(set(self.roundings or possible))))

    def roundings_to(self, fmt: Format) -> tuple[Rounding, ...]:
        if fmt == FP32:
            return (Rounding.NEAREST_EVEN,)
        return tuple(mode for mode in self.roundings if mode is not Rounding.HOTSWAP or fmt == UE5M3)
