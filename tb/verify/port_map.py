"""The file that says which of a user's ports is which. docs/reference/verify.md has its format."""

import re
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path

from bwgmma.model.config import TILE_K, TILE_M, TILE_N
from bwgmma.tb.verify.sources import NAME

CONTROL = ("clock", "reset", "reset_n", "in_valid", "in_ready", "out_valid", "out_ready")
REQUIRED = {"dot": ("a", "b", "c", "d"), "mma": ("a", "b", "c", "d"), "convert": ("x", "y")}
OPTIONAL = {"dot": (), "mma": ("b_valid", "b_ready", "last"), "convert": ("random",)}
SIZES = {"dot": ("products",), "mma": ("products", "rows", "columns", "b_transposed"), "convert": ()}
# An expression without the signs that could end a port's connection or start a comment.
CONSTANT = r"[\w$'`{}:,~+\- ]+"


@dataclass(frozen=True)
class PortMap:
    unit: str = ""
    top: str = ""
    latency: int | None = None
    products: int = TILE_K
    rows: int = TILE_M
    columns: int = TILE_N
    b_transposed: bool = False
    ports: dict[str, str] = field(default_factory=dict)
    constants: dict[str, str | int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.unit, str) or self.unit not in REQUIRED:
            raise ValueError(f"unit must be one of {', '.join(REQUIRED)}, not {self.unit!r}")
        if not isinstance(self.ports, dict) or not isinstance(self.constants, dict):
            raise ValueError("ports and constants must be tables")
        self._check_ports()
        self._check_values()

    @property
    def holds_b(self) -> bool:
        """Whether B has a stream of its own and stays in the array, while rows of A and C pass it."""
        return "b_valid" in self.ports

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of one operation's result."""
        return (self.rows, self.columns) if self.unit == "mma" else (1, 1)

    def _check_ports(self) -> None:
        known = {*REQUIRED[self.unit], *OPTIONAL[self.unit], *CONTROL}
        if unknown := self.ports.keys() - known:
            raise ValueError(f"[ports] has no key {min(unknown)!r}, only {', '.join(sorted(known))}")
        if missing := set(REQUIRED[self.unit]) - self.ports.keys():
            raise ValueError(f"[ports] lacks {', '.join(sorted(missing))}")
        names = [*self.ports.values(), *self.constants]
        for name in (self.top, *names):
            if not isinstance(name, str) or not re.fullmatch(NAME, name):
                raise ValueError(f"{name!r} is not a Verilog name (of the top module or of a port)")
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the port {twice[0]} is named twice")
        if (self.latency is None) != ("out_valid" in self.ports):
            raise ValueError("give either a latency or the port out_valid")
        if self.ports.keys() & {"b_valid", "b_ready", "last"} and not self.ports.keys() >= {"b_valid", "b_ready"}:
            raise ValueError("an array that holds B needs both b_valid and b_ready")

    def _check_values(self) -> None:
        products = 256 if self.unit == "mma" else 1024
        for name, low, high in (("latency", 0, 1024), ("products", 1, products), ("rows", 1, 64), ("columns", 1, 64)):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not low <= value <= high):
                raise ValueError(f"{name} must be an integer from {low} to {high:,}, not {value!r}")
        if type(self.b_transposed) is not bool:
            raise ValueError(f"b_transposed must be true or false, not {self.b_transposed!r}")
        for name, value in self.constants.items():
            if type(value) not in (str, int) or not re.fullmatch(CONSTANT, str(value)):
                raise ValueError(f'the constant {name} must be a Verilog value such as "2\'d1", not {value!r}')


def read_port_map(path: Path) -> PortMap:
    try:
        given = tomllib.loads(path.read_text("utf-8-sig"))
        if unknown := given.keys() - {each.name for each in fields(PortMap)}:
            raise ValueError(f"there is no key {min(unknown)!r}")
        port_map = PortMap(**given)
        if unused := given.keys() & (set(SIZES["mma"]) - set(SIZES[port_map.unit])):
            raise ValueError(f"{min(unused)} does not apply to the unit {port_map.unit}")
        return port_map
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"cannot use the port map {path}: {error}") from None
