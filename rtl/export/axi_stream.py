"""A stream unit behind AXI4-Stream port names."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Value
from amaranth.lib.wiring import In, Out

from bwgmma.model.builds import UnitConfig
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.units import make_unit

PREFIXES = {"i": "s_axis", "b": "s_axis_b", "o": "m_axis"}


class AxiStream(Block):
    """`last` becomes `tlast`. The other fields lie in `tdata`, each from a byte boundary, as `places` says."""

    def __init__(self, config: UnitConfig) -> None:
        if config.unit == "tile":
            raise ValueError("the tile is not a stream unit, so it has no AXI4-Stream form")
        self.unit = make_unit(config)
        self._streams: dict[str, Any] = {
            name: getattr(self.unit, name) for name in PREFIXES if hasattr(self.unit, name)
        }
        self.places: dict[str, dict[str, range]] = {}
        ports = {}
        for name, port in self._streams.items():
            forward, back = (Out, In) if name == "o" else (In, Out)
            places, low = self.places.setdefault(PREFIXES[name], {}), 0
            for key, field in port.payload.shape():
                if field.width and key != "last":
                    places[key], low = range(low, low + field.width), low + -(-field.width // 8) * 8
            signals = {"tdata": forward(low), "tvalid": forward(1)}
            signals |= {"tlast": forward(1)} if "last" in dict(port.payload.shape()) else {}
            signals |= {} if isinstance(port.ready, Const) else {"tready": back(1)}
            ports |= {f"{PREFIXES[name]}_{signal}": member for signal, member in signals.items()}
        super().__init__(ports)

    def build(self, m: Module) -> None:
        m.submodules.unit = self.unit
        for name, port in self._streams.items():
            prefix = PREFIXES[name]
            data = getattr(self, f"{prefix}_tdata")
            pairs = [
                (Value.cast(port.p[key]), data[bits.start : bits.stop]) for key, bits in self.places[prefix].items()
            ]
            pairs.append((port.valid, getattr(self, f"{prefix}_tvalid")))
            if hasattr(self, f"{prefix}_tlast"):
                pairs.append((port.p.last, getattr(self, f"{prefix}_tlast")))
            inner, outer = (Cat(side) for side in zip(*pairs, strict=True))
            m.d.comb += outer.eq(inner) if name == "o" else inner.eq(outer)
            if (ready := getattr(self, f"{prefix}_tready", None)) is not None:
                m.d.comb += port.ready.eq(ready) if name == "o" else ready.eq(port.ready)
