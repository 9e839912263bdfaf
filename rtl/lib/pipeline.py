"""Pipeline registers and their flow control, written once so that arithmetic holds neither."""

from fractions import Fraction
from typing import Any

from amaranth.hdl import Module, Signal, Value
from amaranth.lib import stream

from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.style import Style, present_style


class Pipeline:
    """Describes a datapath stage by stage: `hold` a value, `cut`, and read it back as `.now`.

    Registers exist only up to the last stage that reads a value. They have no reset, and load on every
    cycle unless `advance` is given. A `density` below 1 leaves out cuts, evenly; above 1 it doubles some.
    In the FPGA style the optional cuts are made too, and sums and products are left to carry chains and DSP blocks.
    """

    def __init__(
        self, m: Module, advance: Value | None = None, density: Fraction = Fraction(1), *, style: Style | None = None
    ) -> None:
        self.m = m
        self.advance = advance
        self.style = style or present_style()
        self.cuts = 0
        self._density = density

    @property
    def stage(self) -> int:
        return int(self.cuts * self._density)

    def hold(self, name: str, value: Any) -> "Held":
        return Held(self, name, value)

    def cut(self, stages: int = 1) -> None:
        self.cuts += stages

    def optional_cut(self) -> None:
        self.cuts += self.style is Style.FPGA

    def register(self, name: str, value: Any, *, reset: bool = False) -> Any:
        result = Signal.like(value, name=name, reset_less=not reset)
        self.load(result, value)
        return result

    def carry(self, name: str, value: Any, cut: int, *, is_new: bool, reset: bool) -> Any:
        """A held value as it is behind a cut. It `is_new` at its first."""
        return self.register(name, value, reset=reset)

    def optional_register(self, name: str, value: Any) -> Any:
        """An optional cut, and the value as it is behind that."""
        self.optional_cut()
        return self.register(name, value) if self.style is Style.FPGA else value

    def load(self, register: Any, value: Any, when: Value | None = None) -> None:
        """Write a register as the pipeline advances."""
        enable = 1 if self.advance is None else self.advance
        with self.m.If(enable if when is None else enable & when):
            self.m.d.sync += register.eq(value)

    def finish(self, latency: int) -> None:
        assert self.stage == latency, f"the stated latency is {latency}, but there are {self.stage} cuts"


class Held:
    """A value that follows its transfer down a pipeline."""

    def __init__(self, pipeline: Pipeline, name: str, value: Any, *, reset: bool = False) -> None:
        self._pipeline, self._name, self._reset = pipeline, name, reset
        self._stage = self._first_stage = pipeline.stage
        self._value = named(pipeline.m, f"{name}_s{self._stage}", value)

    @property
    def now(self) -> Any:
        while self._stage < self._pipeline.stage:
            is_new = self._stage == self._first_stage
            self._stage += 1
            name = f"{self._name}_s{self._stage}"
            self._value = self._pipeline.carry(name, self._value, self._stage, is_new=is_new, reset=self._reset)
        return self._value


class StreamPipeline(Pipeline):
    """A pipeline between two streams. All stages stall together while the output waits.

    One shared enable is smaller than a handshake between each two stages. Its price is that bubbles stay.
    """

    advance: Value

    def __init__(self, m: Module, i: stream.Interface, o: stream.Interface, may_move: Value | None = None) -> None:
        is_free = o.ready | ~o.valid
        super().__init__(m, named(m, "advance", is_free if may_move is None else is_free & may_move))
        m.d.comb += i.ready.eq(self.advance)
        self._o = o
        self.valid = Held(self, "valid", i.valid, reset=True)

    def keep_if(self, condition: Value) -> None:
        """Drop the transfer in this stage unless the condition holds."""
        self.valid = Held(self, "kept", self.valid.now & condition, reset=True)

    def finish(self, latency: int) -> None:
        super().finish(latency)
        self.m.d.comb += self._o.valid.eq(self.valid.now)
