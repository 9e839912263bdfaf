"""A tree of blocks as modules: each distinct block is elaborated once, and named for what it is or for its role."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from amaranth.hdl import ClockDomain, ClockSignal, Const, Fragment, Instance, Module, ResetSignal, Signal, Value
from amaranth.hdl._ir import PortDirection
from amaranth.lib import data, wiring

from bwgmma.rtl.export.axi_stream import AxiStream
from bwgmma.rtl.export.circuits import frozen, lowered
from bwgmma.rtl.export.lowering import NAMELESS
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.ram import Ram, SinglePortRam
from bwgmma.rtl.lib.streams import Buffer, Queue


@dataclass(frozen=True)
class Port:
    name: str
    is_input: bool
    value: Value


@dataclass
class Definition:
    """One Verilog module."""

    name: str
    block: Block
    circuit: bytes = b""  # It names neither itself nor the modules of its instances, so units can share it.
    key: object = None  # Instances with equal keys share it.
    instances: dict[int, str] = field(default_factory=dict)  # The name of each child block, by its `id`.
    children: list["Definition"] = field(default_factory=list)

    @property
    def ram_bits(self) -> int:
        own = self.block.bits if isinstance(self.block, Ram | SinglePortRam) else 0
        return own + sum(child.ram_bits for child in self.children)

    def named(self, rtlil: str) -> str:
        """Its lowered circuit, with the modules' names."""
        rtlil = rtlil.replace(f"module \\{NAMELESS}\n", f"module \\{self.name}\n")
        return re.sub(rf"cell \\{NAMELESS}(\d+)", lambda child: f"cell \\{self.children[int(child[1])].name}", rtlil)


def ports_of(block: Block) -> list[Port]:
    """The block's ports under their Verilog names: each field of a stream's payload is a port."""
    ports = []
    for path, member, value in block.signature.flatten(block):
        is_input = member.flow == wiring.In
        name = "_".join(map(str, path))
        if path[-1] == "payload" and isinstance(member.shape, data.StructLayout):
            stream = name.removesuffix("payload")
            ports += [Port(f"{stream}{key}", is_input, Value.cast(value[key])) for key, _ in member.shape]
        elif not isinstance(value, Const):
            ports.append(Port(name, is_input, Value.cast(value)))
    return [port for port in ports if len(port.value)]


class Modules:
    """The platform under which a block becomes an instance of a module that is elaborated once."""

    def __init__(self, top: str) -> None:
        self.top = top
        self.definitions: list[Definition] = []
        self._open: list[Definition] = []

    def define(self, block: Block, name: str) -> Definition:
        definition = Definition(name, block)
        self.definitions.append(definition)
        m = Module()
        domain: Any = ClockDomain("sync")
        m.domains.sync = domain
        block.build(m)
        definition.instances = _name_wires_after_instances(m)
        pins = {"clk": (domain.clk, PortDirection.Input), "rst": (domain.rst, PortDirection.Input)}
        if isinstance(block, AxiStream):
            active_low = Signal(name="aresetn")
            m.d.comb += domain.rst.eq(~active_low)
            pins = {"aclk": pins["clk"], "aresetn": (active_low, PortDirection.Input)}
        for port in ports_of(block):
            pin = Signal(len(port.value), name=port.name)
            m.d.comb += port.value.eq(pin) if port.is_input else pin.eq(port.value)
            pins[port.name] = (pin, PortDirection.Input if port.is_input else PortDirection.Output)
        self._open.append(definition)
        fragment = Fragment.get(m, self)
        self._open.pop()
        definition.circuit = frozen(fragment, pins)
        return definition

    def rtlil(self, cache: Path | None) -> str:
        texts = lowered([each.circuit for each in self.definitions], cache)
        return "".join(each.named(text) for each, text in zip(self.definitions, texts, strict=True))

    def instantiate(self, block: Block) -> Instance:
        parent = self._open[-1]
        role = re.sub(r"\d+$", "", parent.instances[id(block)])  # Numbered siblings have one role.
        key = (block.identity, (parent.name, role) if block.is_generic else None)
        definition = next((each for each in self.definitions if each.key == key), None)
        if definition is None:
            # A twin, because the instance's own signals belong to the module that holds it.
            definition = self.define(block.twin(), self._name(block, parent, role))
            definition.key = key
        kind = f"{NAMELESS}{len(parent.children)}"
        parent.children.append(definition)
        connections = [("i" if port.is_input else "o", port.name, port.value) for port in ports_of(block)]
        return Instance(kind, ("i", "clk", ClockSignal()), ("i", "rst", ResetSignal()), *connections)

    def _name(self, block: Block, parent: Definition, role: str) -> str:
        """`TOP_dot_core`; or for a queue, a RAM and their like, and for a second of its class, `PARENT_role_kind`."""
        kind = "_ram" if isinstance(block, SinglePortRam) else re.sub(r"([A-Z])", r"_\1", type(block).__name__).lower()
        by_role = f"{parent.name.removesuffix('_engine')}_{role}"
        if isinstance(block, Ram | SinglePortRam | Queue | Buffer):
            by_role = by_role.removesuffix(kind) + kind
        names = [*[self.top + kind] * (not block.is_generic), by_role, f"{parent.name}_{parent.instances[id(block)]}"]
        return next(name for name in names if all(each.name != name for each in self.definitions))


def _name_wires_after_instances(m: Any) -> dict[int, str]:
    # A block behind a clock gate is wrapped in the renaming of its domain.
    children = {name: getattr(child, "_elaboratable_", child) for name, (child, _) in m._named_submodules.items()}
    blocks = {name: child for name, child in children.items() if isinstance(child, Block)}
    for instance, child in blocks.items():
        for path, _, value in child.signature.flatten(child):
            if isinstance(signal := Value.cast(value), Signal):
                signal.name = "_".join([instance, *map(str, path)])
    return {id(child): instance for instance, child in blocks.items()}
