"""The rules by which products are summed, as records. docs/reference/numerics.md states each and its evidence."""

import enum
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bwgmma.model.formats import (
    BF16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    FP16,
    FP32,
    FP64,
    INT8,
    INT32,
    OPERAND_FORMATS,
    SCALE_BIAS,
    SCALE_DTYPE,
    TF32,
    UINT8,
    Format,
)
from bwgmma.model.modes import Rounding

FLOATS = tuple(fmt for fmt in OPERAND_FORMATS if not fmt.is_integer)
TENSOR_FLOATS = tuple(fmt for fmt in FLOATS if fmt not in (FP32, FP64))
OCP_FP8, FNUZ, FP6_FP4, HALVES = (E4M3, E5M2), (E4M3FNUZ, E5M2FNUZ), (E2M3, E3M2, E2M1), (FP16, BF16)
BYTES = (INT8, UINT8)


class ScaleFormat(enum.IntEnum):
    """Of block scales. An E4M3 scale's sign is ignored."""

    E8M0 = 0
    E4M3 = 1

    @classmethod
    def of(cls, scales: np.ndarray) -> "ScaleFormat":
        return cls.E8M0 if scales.dtype == SCALE_DTYPE else cls.E4M3

    @property
    def dtype(self) -> np.dtype:
        return (SCALE_DTYPE, E4M3.dtype)[self]

    @property
    def one(self) -> int:
        """The code of 1."""
        return (SCALE_BIAS, E4M3.bias << E4M3.frac_bits)[self]


@dataclass(frozen=True)
class Rule:
    """K is cut into groups of products, lowest k first; each group's result is the next one's C."""

    name: str
    group: int
    formats: tuple[Format, ...]
    accumulators: tuple[Format, ...]
    takes_scales: ClassVar[bool] = False


@dataclass(frozen=True)
class Exact(Rule):
    """A group's exact sum, rounded once to nearest even."""

    takes_scales = True


@dataclass(frozen=True)
class Integer(Rule):
    """A group's exact sum, wrapped or saturated."""


@dataclass(frozen=True)
class Aligned(Rule):
    """NVIDIA's rule: each term is truncated `align_bits` below the group's largest nominal exponent."""

    align_bits: int
    kept_bits: int  # Of an FP32 result's fraction.
    floors: tuple[int, int] = (-133, -21)  # The lowest exponent to align to, for FP32 and for FP16 results.
    rounding: Rounding = Rounding.TOWARD_ZERO  # Of an FP32 result; FP16 always rounds to nearest even.
    takes_scales = True

    def floor(self, accumulator: Format) -> int:
        return self.floors[accumulator == FP16]


@dataclass(frozen=True)
class Interleaved(Rule):
    """FP8 through `mma.sync` on Hopper and Blackwell: two FP16 steps, and then C."""


@dataclass(frozen=True)
class Runs(Aligned):
    """Blackwell's FP4 instructions: runs of 16 products are summed exactly and scaled before they are aligned."""

    run: ClassVar[int] = 16


@dataclass(frozen=True)
class Cdna3(Rule):
    """AMD's rule. Products go to `lanes` sums in turn."""

    lanes: int = 1


BOTH = (FP32, FP16)
EXACT = Exact("exact", 32, FLOATS, (*BOTH, FP64))
FMA = Exact("fma", 1, FLOATS, (*BOTH, FP64))
INTEGER = Integer("exact", 32, BYTES, (INT32,))
VOLTA = Aligned("volta", 4, (FP16,), BOTH, 23, 23, (-131, -19))
AMPERE = Aligned("ampere", 8, HALVES, BOTH, 24, 23, (-132, -20))
AMPERE_TF32 = Aligned("ampere_tf32", 4, (TF32,), (FP32,), 24, 23, (-132, -20))
ADA_FP8 = Aligned("ada_fp8", 16, OCP_FP8 + FNUZ, BOTH, 13, 13, (-132, -20))
HOPPER = Aligned("hopper", 16, HALVES, BOTH, 25, 23)
HOPPER_TF32 = Aligned("hopper_tf32", 8, (TF32,), (FP32,), 25, 23)
HOPPER_FP8 = Aligned("hopper_fp8", 32, OCP_FP8 + FNUZ, BOTH, 13, 13)
BLACKWELL_FP8 = Aligned("blackwell_fp8", 32, OCP_FP8 + FNUZ + FP6_FP4, BOTH, 25, 23)
MX = Aligned("mx", 32, OCP_FP8 + FP6_FP4, (FP32,), 25, 23)
MMA_SYNC = Interleaved("mma_sync", 32, OCP_FP8, BOTH)
FP4 = Runs("fp4", 64, (E2M1,), (FP32,), 35, 23, (-139, -139))
CDNA3_HALVES = Cdna3("cdna3", 8, HALVES, (FP32,))
CDNA3_FP8 = Cdna3("cdna3", 16, FNUZ, (FP32,), lanes=2)


@dataclass(frozen=True)
class Profile:
    """A rule for each operand format that it covers."""

    name: str
    rules: tuple[tuple[Format, Rule], ...]

    @property
    def formats(self) -> tuple[Format, ...]:
        return tuple(fmt for fmt, _ in self.rules)

    def rule(self, fmt: Format) -> Rule:
        if rule := dict(self.rules).get(fmt):
            return rule
        covered = ", ".join(each.name for each in self.formats)
        raise ValueError(f"the profile {self.name} has no rule for {fmt.name} operands, only for {covered}")


def _profile(name: str, *parts: Rule | tuple[tuple[Format, ...], Rule]) -> Profile:
    pairs = [part if isinstance(part, tuple) else (part.formats, part) for part in parts]
    return Profile(name, tuple((fmt, rule) for formats, rule in pairs for fmt in formats))


SCALAR_UNITS = ((FP32, FP64), FMA)
SINGLE_RULES = (FMA, VOLTA, AMPERE, AMPERE_TF32, ADA_FP8, HOPPER, HOPPER_TF32, HOPPER_FP8, BLACKWELL_FP8)
PROFILES = {
    profile.name: profile
    for profile in (
        _profile("exact", EXACT, INTEGER),
        *(_profile(rule.name, rule) for rule in (*SINGLE_RULES, MX, MMA_SYNC, FP4)),
        _profile("cdna3", CDNA3_HALVES, CDNA3_FP8),
        _profile("v100", VOLTA, SCALAR_UNITS),
        _profile("a100", AMPERE, AMPERE_TF32, INTEGER, SCALAR_UNITS),
        _profile("ada", (OCP_FP8, ADA_FP8), AMPERE, AMPERE_TF32, INTEGER, SCALAR_UNITS),
        _profile("h100", (OCP_FP8, HOPPER_FP8), HOPPER, HOPPER_TF32, INTEGER, SCALAR_UNITS),
        _profile("b200", (OCP_FP8 + FP6_FP4, BLACKWELL_FP8), HOPPER, HOPPER_TF32, INTEGER, SCALAR_UNITS),
        _profile("mi300", CDNA3_HALVES, CDNA3_FP8, INTEGER, SCALAR_UNITS),
    )
}
GPUS = ("v100", "a100", "ada", "h100", "b200", "mi300")
CUSTOM_RANGES = {"group": range(1, 65), "align_bits": range(1, 41), "kept_bits": range(1, 24)}
CUSTOM_ROUNDINGS = {mode.name.lower(): mode for mode in (Rounding.TOWARD_ZERO, Rounding.NEAREST_EVEN)}


def custom(group: int = 32, align_bits: int = 25, kept_bits: int = 23, rounding: str = "toward_zero") -> Profile:
    """NVIDIA's rule with parameters of your own, for every float format up to TF32."""
    given = {"group": group, "align_bits": align_bits, "kept_bits": kept_bits}
    for name, allowed in CUSTOM_RANGES.items():
        if isinstance(given[name], bool | float) or given[name] not in allowed:
            raise ValueError(f"{name} must be an integer from {allowed[0]} to {allowed[-1]}, not {given[name]!r}")
    if rounding not in CUSTOM_ROUNDINGS:
        raise ValueError(f"a custom profile's rounding must be {' or '.join(CUSTOM_ROUNDINGS)}, not {rounding!r}")
    name = "custom:" + ",".join(f"{key}={value}" for key, value in (given | {"rounding": rounding}).items())
    mode = CUSTOM_ROUNDINGS[rounding]
    return _profile(
        name, Aligned(name, int(group), TENSOR_FLOATS, BOTH, int(align_bits), int(kept_bits), rounding=mode)
    )


def profile_of(profile: str | Profile) -> Profile:
    """From a name, or from `custom:KEY=VALUE,...` with the arguments of `custom`."""
    if isinstance(profile, Profile):
        return profile
    if isinstance(profile, str) and profile.partition(":")[0] == "custom":
        pairs = [pair.partition("=") for pair in profile.partition(":")[2].split(",") if pair]
        given: dict = {key: int(value) if value.isdecimal() else value for key, _, value in pairs}
        if unknown := given.keys() - {*CUSTOM_RANGES, "rounding"}:
            raise ValueError(f"a custom profile has {', '.join(CUSTOM_RANGES)} and rounding, not {min(unknown)!r}")
        return custom(**given)
    if not isinstance(profile, str) or profile not in PROFILES:
        raise ValueError(f"profile must be one of {', '.join(PROFILES)} or custom:..., not {profile!r}")
    return PROFILES[profile]


@dataclass(frozen=True)
class Product:
    """Everything but the data that decides a product's bits."""

    a: Format = E4M3
    b: Format = E4M3
    c: Format = FP32
    rule: Rule = EXACT
    saturate: bool = False

    @classmethod
    def of(cls, profile: str | Profile, a: Format, b: Format, c: Format, saturate: bool = False) -> "Product":
        chosen = profile_of(profile)
        rule = chosen.rule(a)
        if chosen.rule(b) != rule:
            raise ValueError(f"the profile {chosen.name} cannot multiply {a.name} by {b.name}")
        if c not in rule.accumulators:
            allowed = " or ".join(fmt.dtype.name for fmt in rule.accumulators)
            raise TypeError(f"c must be {allowed} for {a.name} operands under {chosen.name}, not {c.dtype.name}")
        if saturate and not c.is_integer:
            raise ValueError("saturate applies to integer operands only")
        return cls(a, b, c, rule, saturate)
