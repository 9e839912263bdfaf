"""The settings' registers."""

from amaranth.hdl import Cat, Module, Shape, Signal, Value

from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.isa import SETTINGS, reset_settings


def setting_registers(config: TileConfig) -> dict[str, Signal]:
    return {
        name: Signal(Shape.cast(range(SETTINGS[name].low, SETTINGS[name].high + 1)), name=f"setting_{name}", init=value)
        for name, value in reset_settings(config).items()
    }


def accepts(name: str, register: Signal, word: Value) -> Value:
    """Whether the word is within the setting's range."""
    setting, bits = SETTINGS[name], len(register)
    value, rest = word[:bits], word[bits:]
    if register.shape().signed:
        value, rest = value.as_signed(), rest ^ value[-1].replicate(len(rest))
    return ~rest.any() & (value >= setting.low) & (value <= setting.high)


def update(m: Module, registers: dict[str, Signal], chosen: Value, word: Value, when: Value) -> None:
    for bit, register in zip(Cat(chosen), registers.values(), strict=True):
        with m.If(when & bit):
            m.d.sync += register.eq(word)
