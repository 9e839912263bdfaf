"""`exp(scale * (score - maximum))`, as a power of two."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model import softmax_constants as const
from bwgmma.model.formats import FP32
from bwgmma.rtl.lib import logic
from bwgmma.rtl.lib.adder import SplitSum, split_product
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.formats import nominal_exponent, significand
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.pipeline import Pipeline, StreamPipeline
from bwgmma.rtl.lib.streams import stream_of
from bwgmma.rtl.lib.style import optional_stages
from bwgmma.rtl.softmax.curve import Interpolator
from bwgmma.rtl.softmax.layouts import SCORE, WEIGHT

RATE_WIDTH = const.RATE_BITS + 2  # A significand times log2(e) is below 4.
GAP_WIDTH = const.GAP_INT_BITS + const.GAP_BITS
ALIGNED_WIDTH = FP32.frac_bits + 1 + const.GUARD_BITS


class ExponentialLane(Block):
    """One score's weight. `rate` is due `rate_stage` cycles after the other inputs.

    The difference is never normalised: one shift by the scale's exponent takes it to fixed point, and
    whatever overflows there has a weight of zero.
    """

    advance: Signal
    score: data.View
    maximum: data.View
    scale_exp: Signal
    rate: Signal
    weight: data.View

    def __init__(self) -> None:
        self.rate_stage = 3 + optional_stages(3)
        self.latency = self.rate_stage + 2 + Interpolator.latency
        super().__init__(
            {
                "advance": In(1),
                "score": In(SCORE),
                "maximum": In(SCORE),
                "scale_exp": In(FP32.exp_bits),
                "rate": In(RATE_WIDTH),
                "weight": Out(WEIGHT),
            }
        )

    def build(self, m: Module) -> None:
        pipe = Pipeline(m, self.advance)
        score, maximum = self.score, self.maximum
        masked = pipe.hold("masked", score.exp.all())
        subtract = pipe.hold("subtract", score.sign == maximum.sign)
        # Under a negative maximum, every score is at least as large in magnitude.
        swap = named(m, "swap", maximum.sign | (score.exp > maximum.exp))
        large = pipe.hold("large_operand", SCORE(Mux(swap, score, maximum)))
        small = pipe.hold("small_operand", SCORE(Mux(swap, maximum, score)))
        scale_exp = pipe.hold("scale_exp", self.scale_exp)
        pipe.optional_cut()

        large_exp = named(m, "large_exp", nominal_exponent(large.now))
        apart = pipe.hold("apart", (large_exp - nominal_exponent(small.now))[: FP32.exp_bits])
        large_bits = pipe.hold("large_bits", significand(large.now))
        small_bits = pipe.hold("small_bits", significand(small.now))
        exponent_sum = pipe.hold("exponent_sum", large_exp + scale_exp.now)
        pipe.cut()

        guard = Const(0, const.GUARD_BITS)
        aligned = named(m, "aligned", Cat(guard, small_bits.now) >> apart.now)
        addend = pipe.hold("addend", logic.invert_if(subtract.now, Cat(aligned, 0)))
        pipe.optional_cut()

        padded = Cat(guard, large_bits.now)
        blocks = SplitSum(pipe, "difference", padded, addend.now, width=ALIGNED_WIDTH + 1, block=9)
        # At this sum of exponent fields, the difference's last place is just above the gap's first.
        all_above = 2 * FP32.bias + ALIGNED_WIDTH - 1 + const.GAP_INT_BITS
        shift_bits = (GAP_WIDTH + ALIGNED_WIDTH + 1).bit_length()
        shift = pipe.hold("shift", logic.clamp(named(m, "below", all_above - exponent_sum.now), shift_bits))
        pipe.cut()

        difference = pipe.hold("difference", blocks.join(subtract.now))
        pipe.optional_cut()

        placed = named(m, "placed", Cat(Const(0, GAP_WIDTH), difference.now) >> shift.now)
        gap = pipe.hold("gap", placed[:GAP_WIDTH])
        too_far = pipe.hold("too_far", masked.now | placed[GAP_WIDTH:].any())
        pipe.cut()

        assert pipe.stage == self.rate_stage
        product = split_product(pipe, "power", gap.now, self.rate)
        pipe.cut()

        power = product.join()[const.GAP_BITS + const.RATE_BITS - const.CURVE_IN_BITS :]
        # The whole part of the power becomes a shift, so the table only has to cover one binade.
        fraction = pipe.hold("fraction", power[: const.CURVE_IN_BITS])
        whole = power[const.CURVE_IN_BITS :]
        right_shift = pipe.hold("right_shift", whole[: const.RIGHT_SHIFT_BITS])
        vanishes = pipe.hold("vanishes", too_far.now | whole[const.RIGHT_SHIFT_BITS :].any())
        pipe.cut()

        m.submodules.halving = halving = Interpolator(const.HALVING)
        m.d.comb += [halving.advance.eq(self.advance), halving.x.eq(fraction.now)]
        pipe.cut(Interpolator.latency)

        m.d.comb += [
            self.weight.mantissa.eq(Mux(vanishes.now, 0, halving.y)),
            self.weight.right_shift.eq(right_shift.now),
        ]
        pipe.finish(self.latency)


class Exponential(Block):
    """The weights of scores that do not exceed `maximum`. `scale` is positive and normal; -Inf weighs 0."""

    i: stream.Interface
    o: stream.Interface

    def __init__(self, lanes: int, tag: Any) -> None:
        self._lanes = [ExponentialLane() for _ in range(lanes)]
        self.latency = self._lanes[0].latency
        scores = {"scores": data.ArrayLayout(SCORE, lanes), "maximum": SCORE, "scale": SCORE, "tag": tag}
        weights = {"weights": data.ArrayLayout(WEIGHT, lanes), "tag": tag}
        super().__init__({"i": In(stream_of(scores)), "o": Out(stream_of(weights))})

    def build(self, m: Module) -> None:
        pipe = StreamPipeline(m, self.i, self.o)
        given = self.i.payload
        tag, scale_frac = pipe.hold("tag", given.tag), pipe.hold("scale_frac", given.scale.frac)
        pipe.cut(self._lanes[0].rate_stage - 2)

        # exp(x) is 2^(x log2 e). The scale is the same in all lanes, so it meets that constant once, here.
        product = split_product(pipe, "rate", Cat(scale_frac.now, 1), const.LOG2E)
        pipe.cut()

        rate = pipe.hold("rate", product.join()[FP32.frac_bits + const.LOG2E_BITS - const.RATE_BITS :])
        pipe.cut()

        for n, (lane, score, weight) in enumerate(zip(self._lanes, given.scores, self.o.p.weights, strict=True)):
            m.submodules[f"lane{n}"] = lane
            m.d.comb += [
                lane.advance.eq(pipe.advance),
                lane.score.eq(score),
                lane.maximum.eq(given.maximum),
                lane.scale_exp.eq(given.scale.exp),
                lane.rate.eq(rate.now),
                weight.eq(lane.weight),
            ]
        pipe.cut(self.latency - self._lanes[0].rate_stage)

        m.d.comb += self.o.p.tag.eq(tag.now)
        pipe.finish(self.latency)
