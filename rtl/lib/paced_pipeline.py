"""A pipeline for a stream that moves only every few cycles, with far fewer registers."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import stream

from bwgmma.rtl.lib.pipeline import StreamPipeline
from bwgmma.rtl.lib.streams import fires, stream_of


class PacedPipeline(StreamPipeline):
    """A transfer stays in the registers before the cuts `lingering`, while their stages work on it.

    So at those cuts only new values get registers, and the pipeline moves once in `len(lingering) + 1` cycles at most.
    The latency of a transfer that is alone stays the same.
    """

    def __init__(self, m: Module, i: stream.Interface, o: stream.Interface, lingering: range) -> None:
        last_stage = stream_of({}).create(path=("last_stage",))
        self._lingering = lingering
        self._is_through = Signal(name="is_through")
        super().__init__(m, i, last_stage, may_move=self._is_through)

        # The output does not wait for the transfer behind it, so it may be gone before the pipeline moves.
        is_gone = Signal(name="is_gone")
        m.d.sync += is_gone.eq((is_gone | fires(o)) & ~self.advance)
        m.d.comb += [o.valid.eq(last_stage.valid & ~is_gone), last_stage.ready.eq(o.ready | is_gone)]

    def cut(self, stages: int = 1) -> None:
        super().cut(stages)
        if self.stage == self._lingering.start - 1:
            waited = Signal(len(self._lingering), name="waited")
            self.m.d.sync += waited.eq(Mux(self.advance, 0, Cat(1, waited)))
            self.m.d.comb += self._is_through.eq(~self.valid.now | waited[-1])

    def carry(self, name: str, value: Any, cut: int, *, is_new: bool, reset: bool) -> Any:
        if cut not in self._lingering:
            return super().carry(name, value, cut, is_new=is_new, reset=reset)
        if not is_new:
            return value
        register = Signal.like(value, name=name, reset_less=not reset)
        self.m.d.sync += register.eq(value)
        return register
