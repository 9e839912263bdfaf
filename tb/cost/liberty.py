"""Liberty files, as far as area, logic and energy need them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

TOKEN = re.compile(r'/\*.*?\*/|//[^\n]*|"[^"]*"|[(){}:;,]|(?:\[[^\]]*\]|[^\s(){}:;,"\\])+', re.DOTALL)
SCALES = {"f": 1e-15, "p": 1e-12, "n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1.0}


@dataclass
class Group:
    """`values` has each attribute's last value, and `repeated` all those of one that is written with brackets."""

    kind: str
    arguments: list[str]
    values: dict[str, list[str]] = field(default_factory=dict)
    groups: list["Group"] = field(default_factory=list)
    repeated: dict[str, list[list[str]]] = field(default_factory=lambda: defaultdict(list))

    @property
    def name(self) -> str:
        return self.arguments[0] if self.arguments else ""

    def get(self, key: str, default: str = "") -> str:
        return self.values.get(key, [default])[0]

    def number(self, key: str, default: float = 0) -> float:
        return float(self.get(key) or default)

    def numbers(self, key: str) -> np.ndarray:
        return np.array(re.findall(r"[-+.\w]+", " ".join(self.values.get(key, ()))), float)

    def each(self, *kinds: str) -> list["Group"]:
        return [group for group in self.groups if group.kind in kinds]

    def below(self, *kinds: str) -> Iterator["Group"]:
        """At any depth."""
        for group in self.groups:
            yield from [group] if group.kind in kinds else group.below(*kinds)


class Library:
    """Its cells by name, and its units in farads, volts and seconds. Energies count in farads times volts squared."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ValueError(f"the liberty file {path} does not exist")
        self.path = path
        try:
            [self.group] = _parse(path.read_text("latin-1")).each("library")
            size, unit = self.group.values.get("capacitive_load_unit", ["1", "pf"])
            self.farads = float(size) * SCALES[unit.lower().removesuffix("f")]
            self.volts, self.seconds = self._unit("voltage_unit", "1V"), self._unit("time_unit", "1ns")
            self.supply = self.group.number("nom_voltage") * self.volts
            self.cells = {cell.name: cell for cell in self.group.each("cell")}
            self.areas = {name: cell.number("area") for name, cell in self.cells.items()}
        except (ValueError, IndexError, KeyError):
            raise ValueError(f"{path} is not a liberty file, or is damaged") from None

    def _unit(self, key: str, default: str) -> float:
        [(size, prefix)] = re.findall(r"^([\d.]+) *([fpnum]?)[vs]$", self.group.get(key, default).lower())
        return float(size) * SCALES[prefix]

    @property
    def has_flops(self) -> bool:
        return any(cell.each("ff") for cell in self.cells.values())

    @property
    def joules(self) -> float:
        return self.farads * self.volts**2

    def look_up(self, table: Group, loads: np.ndarray, seconds: float) -> np.ndarray:
        """A table's values for these loads in farads, at one transition time. It is not extrapolated."""
        templates = self.group.each("lu_table_template", "power_lut_template")
        template = next((each for each in templates if each.name == table.name), Group("", []))
        axes = [
            (template.get(f"variable_{n}"), (table if f"index_{n}" in table.values else template).numbers(f"index_{n}"))
            for n in (1, 2, 3)
            if f"variable_{n}" in template.values
        ]
        values = table.numbers("values").reshape([len(index) for _, index in axes])
        for axis, (variable, index) in reversed(list(enumerate(axes))):
            if "capacitance" not in variable:
                weights = [np.interp(seconds / self.seconds, index, row) for row in np.eye(len(index))]
                values = np.moveaxis(values, axis, -1) @ weights
        load_axes = [index for variable, index in axes if "capacitance" in variable]
        if not load_axes:
            return np.full(len(loads), values)
        return np.interp(loads / self.farads, load_axes[0], values.reshape(len(values), -1)[:, 0])


def _parse(text: str) -> Group:
    tokens = [token for token in TOKEN.findall(text) if not token.startswith(("/*", "//")) and token not in ",;"]
    open_groups, at = [Group("", [])], 0
    while at < len(tokens):
        if (key := tokens[at]) == "}":
            open_groups.pop()
            at += 1
        elif tokens[at + 1] == ":":
            open_groups[-1].values[key], at = [tokens[at + 2].strip('"')], at + 3
        elif tokens[at + 1] == "(":
            end = tokens.index(")", at)
            arguments, at = [token.strip('"') for token in tokens[at + 2 : end]], end + 1
            if tokens[at : at + 1] == ["{"]:
                open_groups[-1].groups.append(group := Group(key, arguments))
                open_groups.append(group)
                at += 1
            else:
                open_groups[-1].values[key] = arguments
                open_groups[-1].repeated[key].append(arguments)
        else:
            at += 1  # The rest of an expression.
    [root] = open_groups
    return root


def truth_table(function: str, inputs: Sequence[str]) -> int:
    """Bit n is the function's value where input k is bit k of n."""
    rows = range(1 << len(inputs))
    ones = (1 << len(rows)) - 1
    columns = {name: sum((row >> k & 1) << row for row in rows) for k, name in enumerate(inputs)} | {"0": 0, "1": ones}
    tokens = [*re.findall(r"\w+|\S", function), ")"]

    def operand() -> int:
        token = tokens.pop(0)
        value = ones ^ operand() if token == "!" else either() if token == "(" else columns[token]
        while tokens[0] == "'":
            value, _ = ones ^ value, tokens.pop(0)
        while tokens[0] == "^":
            tokens.pop(0)
            value ^= operand()
        return value

    def either() -> int:
        """Up to the closing bracket. Operands side by side are a product."""
        total, product = 0, ones
        while tokens[0] != ")":
            if tokens[0] in "+|":
                total, product = total | product, ones
            if tokens[0] in "+|*&":
                tokens.pop(0)
            product &= operand()
        tokens.pop(0)
        return total | product

    try:
        return either()
    except (KeyError, IndexError):
        raise ValueError(f"the liberty function {function!r} is not one of {', '.join(inputs)}") from None
