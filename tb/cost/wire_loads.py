"""A library's wire-load models, which guess a net's capacitance and resistance from its fan-out before layout."""

from dataclasses import dataclass

from bwgmma.tb.cost.liberty import Library

LARGER_BLOCK = 10  # Longer wires are those of a block with this many times the area.


@dataclass(frozen=True)
class WireLoad:
    """`areas` are those of the blocks that the library means it for, if it says so."""

    name: str
    capacitance_per_fanout: float
    areas: tuple[float, float] | None


class WireLoads:
    def __init__(self, library: Library) -> None:
        self._path, group = library.path, library.group
        selections = group.each("wire_load_selection")
        selection = [x for x in selections if x.name == group.get("default_wire_load_selection")] or selections
        rows = selection[0].repeated["wire_load_from_area"] if selection else []
        self._models: dict[str, WireLoad] = {}
        try:
            areas = {name: (float(low), float(high)) for low, high, name in rows}
            for model in group.each("wire_load"):
                fanout, length = model.numbers("fanout_length")[:2] if "fanout_length" in model.values else (1, 0)
                capacitance = model.number("capacitance") * length / max(fanout, 1)
                self._models[model.name] = WireLoad(model.name, capacitance, areas.get(model.name))
        except ValueError:
            raise ValueError(f"the wire-load models of {library.path} are damaged") from None
        self.default = self._models.get(group.get("default_wire_load"))

    def named(self, name: str) -> WireLoad:
        if name not in self._models:
            known = ", ".join(self._models) or "none"
            raise ValueError(f"{self._path} has no wire-load model {name!r}; it has {known}")
        return self._models[name]

    def longer(self) -> WireLoad | None:
        """The model for a block ten times as large as the default is meant for, or else the heaviest that there is."""
        usual = self.default.capacitance_per_fanout if self.default else 0
        heavier = [model for model in self._models.values() if model.capacitance_per_fanout > usual]
        if self.default and self.default.areas:
            area = LARGER_BLOCK * sum(self.default.areas) / 2
            heavier = [x for x in heavier if x.areas and x.areas[0] <= area < x.areas[1]] or heavier
        return max(heavier, key=lambda model: model.capacitance_per_fanout, default=None)
