"""A configuration as command-line options, and back. Each generated file's header quotes them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from bwgmma.model.builds import PRESETS, UNITS, UnitConfig
from bwgmma.model.config import ConvertConfig, DotConfig, MmaConfig
from bwgmma.model.formats import FORMATS
from bwgmma.model.modes import Rounding
from bwgmma.model.profiles import Profile, profile_of
from bwgmma.model.tile.config import TileConfig

FLAGS = {"generator": "--no-generator", "reset_format": "--format"}
DOT_FIELDS = {field.name for field in dataclasses.fields(DotConfig)} | {"rule"}


def flag(name: str) -> str:
    return FLAGS.get(name, "--" + name.replace("_", "-"))


def parameters_of(unit: str) -> set[str]:
    own = {field.name for field in dataclasses.fields(UNITS[unit])}
    has_dot = UNITS[unit] in (DotConfig, MmaConfig, TileConfig)
    return own - {"dot"} | (DOT_FIELDS | {"preset"} if has_dot else set())


def config_from(unit: str, given: Mapping[str, Any]) -> UnitConfig:
    """`given` has lists of names where the configuration has tuples. `rule` is a list of `FORMAT=PROFILE`."""
    values: dict[str, Any] = {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
    kind = UNITS[unit]
    if kind is ConvertConfig and "roundings" in values:
        modes = {mode.name.lower(): mode for mode in Rounding}
        if unknown := set(values["roundings"]) - modes.keys():
            raise ValueError(f"roundings must be among {', '.join(modes)}, not {min(unknown)!r}")
        values["roundings"] = tuple(modes[name] for name in values["roundings"])
    if kind not in (DotConfig, MmaConfig, TileConfig):
        return kind(**values)
    tile = PRESETS[values.pop("preset", "default")]
    dot = _dot_from(
        tile.dot, {name: values.pop(name) for name in DOT_FIELDS & values.keys()}, values.get("reset_format")
    )
    if kind is DotConfig:
        return dot
    if kind is MmaConfig:
        return MmaConfig(**{"dot_units": tile.dot_units, "dot": dot, "sparse": tile.sparse} | values)
    return dataclasses.replace(
        tile, **{"dot": dot, "reset_format": tile.reset_format if dot.formats == tile.dot.formats else None} | values
    )


def _dot_from(base: DotConfig, values: dict[str, Any], reset_format: str | None) -> DotConfig:
    if "profile" in values:
        values.setdefault("formats", ())
    pairs = [each.partition("=") for each in values.pop("rule", ())]
    if pairs:
        if wrong := [name for name, _, _ in pairs if name not in FORMATS]:
            raise ValueError(f"--rule takes FORMAT=PROFILE, and {wrong[0]!r} is no format")
        rules = {FORMATS[name]: profile_of(profile).rule(FORMATS[name]) for name, _, profile in pairs}
        if "formats" in values:
            rules = dataclasses.replace(base, **values).rules | rules
        values |= {"formats": tuple(rules), "profile": Profile("mixed", tuple(rules.items()))}
    dot = dataclasses.replace(base, **values)
    if reset_format in FORMATS and not values.get("formats"):  # Asking for a reset format builds it in.
        dot = dataclasses.replace(dot, formats=(*dot.formats, FORMATS[reset_format]))
    return dot


def options_of(config: UnitConfig) -> Iterator[str]:
    default = UNITS[config.unit]()
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if isinstance(value, DotConfig):
            yield from options_of(value)
        elif isinstance(config, DotConfig) and field.name == "formats":
            if config.rules != DotConfig().rules:
                yield from (
                    word for fmt, rule in config.rules.items() for word in ("--rule", f"{fmt.name}={rule.name}")
                )
        elif (field.name == "profile" or (value == getattr(default, field.name) and field.name != "reset_format")) or (
            isinstance(config, TileConfig) and field.name == "reset_format" and value == config.dot.formats[0]
        ):
            continue
        elif isinstance(value, bool):
            yield flag(field.name)
        else:
            items = value if isinstance(value, tuple) else (value,)
            yield from (flag(field.name), ",".join(str(getattr(item, "name", item)).lower() for item in items))
