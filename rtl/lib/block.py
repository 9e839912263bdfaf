"""The base of every component. It hands the style down, and lets equal instances share one Verilog module."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

from amaranth.hdl import Elaboratable, Module
from amaranth.lib import wiring

from bwgmma.model.builds import UnitConfig
from bwgmma.rtl.lib.style import Style, in_style, present_style


@runtime_checkable
class Library(Protocol):
    """A platform that keeps one definition of each distinct block."""

    def instantiate(self, block: "Block") -> Elaboratable: ...


class Block(wiring.Component):
    """A component whose circuit depends on its class, its constructor's arguments and its style alone.

    A block that is given a build's configuration takes the style from that, and any other from the block that makes
    it. In an ordinary Amaranth design it elaborates like any other component.
    """

    _MustUse__silence = True  # An instance of a shared module is never elaborated itself.
    only_style: ClassVar[Style | None] = None  # For a block that has the same stages on any target.
    is_generic: ClassVar[bool] = False  # Its class says too little, so its module is named after its role.
    latency: int
    style: Style
    identity: tuple[type["Block"], tuple[Any, ...], dict[str, Any], Style]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in {"__init__", "build"} & vars(cls).keys():
            setattr(cls, name, _in_own_style(vars(cls)[name]))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        block = super().__new__(cls)
        block.style = cls.only_style or _configured_style((*args, *kwargs.values())) or present_style()
        block.identity = (cls, args, kwargs, block.style)
        return block

    def twin(self) -> "Block":
        """An equal block with signals of its own."""
        kind, args, kwargs, style = self.identity
        with in_style(style):
            return kind(*args, **kwargs)

    def build(self, m: Module) -> None:
        raise NotImplementedError

    def elaborate(self, platform: object) -> Any:
        if isinstance(platform, Library):
            return platform.instantiate(self)
        m = Module()
        self.build(m)
        return m


def _configured_style(arguments: Iterable[object]) -> Style | None:
    for each in arguments:
        if isinstance(config := getattr(each, "config", each), UnitConfig):
            return Style.FPGA if config.fpga else Style.ASIC
    return None


def _in_own_style(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def styled(block: Block, *args: Any, **kwargs: Any) -> None:
        with in_style(block.style):
            method(block, *args, **kwargs)

    return styled
