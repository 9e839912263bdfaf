"""The formulas of the instructions' records, worked out on numbers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from bwgmma.model.formats import Format
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.constants import FRAGMENT
from bwgmma.model.tile.effects import Access, Place


class Numbers:
    """`values` has the registers and the settings that the formulas read."""

    def __init__(self, config: TileConfig, values: Mapping[str, int]) -> None:
        self.config, self._values = config, values
        rows, row_bytes = divmod(values.get("rd", 0), 1 << 16)
        self.shape_fragments: Any = rows * (row_bytes // FRAGMENT)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def bits(self, value: Any, low: int, high: int) -> int:
        return value % 2**high >> low

    def choose(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        return if_true if condition else if_false

    def is_format(self, setting: str, formats: Iterable[Format]) -> bool:
        return any(self[setting] == fmt.port_code for fmt in formats)

    def per_format(self, setting: str, formats: Sequence[Format], value: Callable[[Format], Any]) -> Any:
        return next((value(fmt) for fmt in formats if self[setting] == fmt.port_code), 0)

    def span(self, access: Access) -> range:
        """Byte addresses, with SMEM's from its base."""
        start = self[access.at] * (FRAGMENT if access.place is Place.TMEM_FRAGMENT else 1)
        start += FRAGMENT * self[access.offset] if access.offset else 0
        return range(start, start + access.alignment * access.size.fragments(self))

    def used(self, accesses: Iterable[Access | None]) -> list[Access]:
        return [each for each in accesses if each and each.is_made(self)]
