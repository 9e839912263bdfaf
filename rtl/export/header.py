"""How a generated file's header describes its build: in words, and as the options that make it again."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from bwgmma.model.builds import UNITS, UnitConfig
from bwgmma.model.config import DotConfig
from bwgmma.model.tile.config import TileConfig

FLAGS = {"generator": "--no-generator", "vector": "--no-vector", "reset_format": "--format"}


def flag(name: str) -> str:
    return FLAGS.get(name, "--" + name.replace("_", "-"))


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


def described(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(described, value))
    if isinstance(value, DotConfig):
        rules = ",".join(f"{fmt.name}/{rule.name}" for fmt, rule in value.rules.items())
        options = f"scales={described(value.scales)} stages={value.stages or 'default'} fpga={described(value.fpga)}"
        return f"operands={rules} accumulators={described(value.accumulators)} {options}"
    if isinstance(value, UnitConfig):
        parts = ((each.name, described(getattr(value, each.name))) for each in dataclasses.fields(value))
        return " ".join(text if name == "dot" else f"{name}={text}" for name, text in parts)
    return str(getattr(value, "name", value)).lower()
