"""Build parameters on the command line."""

from typing import Any

from bwgmma.cli.common import Options, Parser
from bwgmma.model.build_options import config_from, flag, parameters_of
from bwgmma.model.builds import PRESETS, UnitConfig
from bwgmma.model.tile.config import TileConfig

NUMBER: dict[str, Any] = {"type": int, "metavar": "N"}
NAMES: dict[str, Any] = {"type": lambda text: text.split(","), "metavar": "LIST"}
SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
OPTIONS: dict[str, tuple[dict[str, Any], str]] = {
    "preset": ({"choices": PRESETS}, "dot, mma, tile: a named build to start from"),
    "profile": ({}, "dot, mma, tile: default exact; a GPU's name brings all its formats"),
    "formats": (NAMES, "operands (default e4m3), or the converter's results (e4m3,e5m2,ue5m3)"),
    "rule": ({"action": "append", "metavar": "FORMAT=PROFILE"}, "an operand format with a profile of its own"),
    "accumulators": (NAMES, "formats of C: fp32 (default), fp16"),
    "scales": (SWITCH, "MX block scales; for convert, a power-of-two scale and MX blocks"),
    "stages": (NUMBER, "the dot unit's latency, 1 to 12"),
    "fpga": (SWITCH, "shorter stages, for LUTs, carry chains and DSP blocks"),
    "dot_units": (NUMBER, "mma, tile: 1, 2, 4, 8 or 16 (default)"),
    "sparse": (SWITCH, "mma, tile: 2:4 sparse A"),
    "transpose": (SWITCH, "mma: B may also arrive by columns"),
    "lanes": (NUMBER, "softmax, convert, tile: elements a cycle (default 4; tile 8)"),
    "max_row": (NUMBER, "softmax: the longest row (default 1024)"),
    "roundings": (NAMES, "convert: default all that the formats allow"),
    "sources": (NAMES, "convert: default fp32"),
    "packing": (SWITCH, "convert: results may lie side by side"),
    "generator": ({"action": "store_false", "default": None}, "convert, tile: no seeded generator"),
    "convert_all": (SWITCH, "tile: a converter from and to every format, with scales"),
    "tmem_kib": (NUMBER, "tile: a power of two from 2 (default 32)"),
    "smem_kib": (NUMBER, "tile: a power of two from 1 (default 64)"),
    "reset_format": ({"metavar": "FORMAT"}, "tile: the format of A, B and P at reset"),
}


def add_options(parser: Parser, unit: str | None = None) -> None:
    group = parser.add_argument_group("build parameters")
    for name, (kind, meaning) in OPTIONS.items():
        if unit is None or name in parameters_of(unit):
            group.add_argument(flag(name), dest=name, help=meaning, **kind)


def configs(units: list[str], options: Options) -> list[UnitConfig]:
    given = {name: value for name in OPTIONS if (value := getattr(options, name, None)) is not None}
    for name in given:
        if not any(name in parameters_of(unit) for unit in units):
            raise ValueError(f"{flag(name)} is not a parameter of {' or '.join(units)}")
    return [config_from(unit, {name: given[name] for name in parameters_of(unit) & given.keys()}) for unit in units]


def tile(options: Options) -> TileConfig:
    [config] = configs(["tile"], options)
    assert isinstance(config, TileConfig)
    return config
