"""Build parameters on the command line. Each option sets the configuration's field of the same name."""

import dataclasses
from typing import Any

from bwgmma import arguments
from bwgmma.cli.common import Options, Parser
from bwgmma.model.config import UNITS, UnitConfig
from bwgmma.model.formats import FORMATS, UE5M3
from bwgmma.model.modes import Rounding

FLAGS = {
    "dot_units": "--dot-units",
    "lanes": "--lanes",
    "max_row": "--max-row",
    "formats": "--formats",
    "roundings": "--roundings",
    "generator": "--no-generator",
}


def add_options(parser: Parser) -> None:
    group = parser.add_argument_group("build parameters")
    group.add_argument("--dot-units", type=int, metavar="N", help="mma: 1, 2, 4, 8 or 16 (default)")
    group.add_argument(
        "--lanes", type=int, metavar="N", help="softmax, convert: elements a cycle (default 4)"
    )
    group.add_argument("--max-row", type=int, metavar="N", help="softmax: the longest row (default 1024)")
    group.add_argument("--formats", metavar="LIST", help="convert: default e4m3,e5m2,ue5m3")
    group.add_argument("--roundings", metavar="LIST", help="convert: default all that the formats allow")
    group.add_argument(
        "--no-generator",
        dest="generator",
        action="store_false",
        default=None,
        help="convert: no seeded generator",
    )


def configs(units: list[str], options: Options) -> list[UnitConfig]:
    given: dict[str, Any] = {name: value for name in FLAGS if (value := getattr(options, name)) is not None}
    if "formats" in given:
        names = given["formats"].split(",")
        given["formats"] = tuple(
            dict.fromkeys(arguments.named_format("a format", n, FORMATS.values()) for n in names)
        )
    if "roundings" in given:
        names = given["roundings"].split(",")
        given["roundings"] = tuple(sorted({arguments.named_mode("a rounding", n, Rounding) for n in names}))
    fields = {unit: {field.name for field in dataclasses.fields(UNITS[unit])} for unit in units}
    for name in given:
        if not any(name in known for known in fields.values()):
            raise ValueError(f"{FLAGS[name]} is not a parameter of {' or '.join(units)}")
    if "formats" in given and UE5M3 not in given["formats"]:
        given.setdefault("roundings", tuple(mode for mode in Rounding if mode is not Rounding.HOTSWAP))
    return [UNITS[unit](**{name: given[name] for name in fields[unit] & given.keys()}) for unit in units]
