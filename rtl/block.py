"""The base of every component, which lets equal instances share one Verilog module."""

from typing import Any, Protocol, Self, runtime_checkable

from amaranth.hdl import Elaboratable, Module
from amaranth.lib import wiring


@runtime_checkable
class Library(Protocol):
    """A platform that keeps one definition of each distinct block."""

    def instantiate(self, block: "Block") -> Elaboratable: ...


class Block(wiring.Component):
    """A component whose circuit depends on its class and constructor arguments alone.

    In an ordinary Amaranth design it elaborates like any other component.
    """

    _MustUse__silence = True  # An instance of a shared module is never elaborated itself.
    latency: int
    identity: tuple[type["Block"], tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        block = super().__new__(cls)
        block.identity = (cls, args, kwargs)
        return block

    def build(self, m: Module) -> None:
        raise NotImplementedError

    def elaborate(self, platform: object) -> Any:
        if isinstance(platform, Library):
            return platform.instantiate(self)
        m = Module()
        self.build(m)
        return m
