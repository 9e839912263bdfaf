"""The largest score of each row."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.rtl.lib import logic
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.pipeline import StreamPipeline
from bwgmma.rtl.lib.streams import stream_of
from bwgmma.rtl.softmax.layouts import SCORE


class RowMaximum(Block):
    """One output a row: its maximum, whether it holds NaN or +Inf, and its last transfer's tag."""

    i: stream.Interface
    o: stream.Interface

    def __init__(self, lanes: int, tag: Any) -> None:
        self.latency = (lanes - 1).bit_length() + 1
        super().__init__(
            {
                "i": In(stream_of({"scores": data.ArrayLayout(SCORE, lanes), "last": 1, "tag": tag})),
                "o": Out(stream_of({"maximum": SCORE, "invalid": 1, "tag": tag})),
            }
        )

    def build(self, m: Module) -> None:
        pipe = StreamPipeline(m, self.i, self.o)
        scores = self.i.p.scores
        last, tag = pipe.hold("last", self.i.p.last), pipe.hold("tag", self.i.p.tag)
        invalid = pipe.hold("invalid", Cat(s.exp.all() & (s.frac.any() | ~s.sign) for s in scores).any())
        # Floats sort as integers after a few inversions, so a comparator needs no unpacking.
        keys = [logic.named(m, f"key{n}", _to_key(score)) for n, score in enumerate(scores)]
        while len(keys) > 1:
            pairs = [keys[n : n + 2] for n in range(0, len(keys), 2)]
            winners = [
                pipe.hold(f"larger{n}", Mux(pair[0] > pair[1], *pair) if len(pair) == 2 else pair[0])
                for n, pair in enumerate(pairs)
            ]
            pipe.cut()
            keys = [winner.now for winner in winners]

        best = Signal.like(keys[0], name="best", reset_less=True)
        any_invalid = Signal(reset_less=True)
        starts_row = Signal(init=1)
        pipe.load(best, Mux(starts_row | (keys[0] > best), keys[0], best), when=pipe.valid.now)
        pipe.load(any_invalid, invalid.now | (any_invalid & ~starts_row), when=pipe.valid.now)
        pipe.load(starts_row, last.now, when=pipe.valid.now)
        pipe.keep_if(last.now)
        pipe.cut()

        m.d.comb += [
            self.o.p.maximum.eq(Cat(logic.invert_if(~best[-1], best[:-1]), ~best[-1])),
            self.o.p.invalid.eq(any_invalid),
            self.o.p.tag.eq(tag.now),
        ]
        pipe.finish(self.latency)


def _to_key(score: data.View) -> Value:
    """An unsigned integer that sorts as the score does."""
    return Cat(logic.invert_if(score.sign, Cat(score.frac, score.exp)), ~score.sign)
