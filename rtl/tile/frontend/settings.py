"""The settings' registers."""

from amaranth.hdl import Cat, Module, Mux, Shape, Signal, Value
from amaranth.lib import data

from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.isa import SETTINGS, reset_settings
from bwgmma.rtl.lib.logic import select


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


def lend_to_jobs(m: Module, registers: dict[str, Signal], phase: data.View, index: Value) -> Value:
    """A job starts from the reset values, while a copy keeps the host's. Returns the host's setting of this index.

    Two banks to choose from would lie on the decoder's longest paths.
    """
    words = []
    for name, register in registers.items():
        hosts = Signal(register.shape(), name=f"hosts_{name}", reset_less=True)
        with m.If(~phase.in_job):
            m.d.sync += hosts.eq(register)
        with m.If(phase.begins | phase.ends):
            m.d.sync += register.eq(Mux(phase.ends, hosts, register.init))
        words.append(Cat(hosts, (hosts[-1] & hosts.shape().signed).replicate(32))[:32])
    return select(index, [*words, *[Cat()] * (2 ** len(index) - len(words))])
