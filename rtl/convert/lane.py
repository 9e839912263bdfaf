"""One FP32 number to one narrow code."""

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data
from amaranth.lib.wiring import In, Out

from bwgmma.model.formats import FP16, FP32, PORT_CODE_BITS, UE5M3, Format
from bwgmma.model.modes import Rounding, Saturate
from bwgmma.rtl.lib.adder import SplitSum
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.formats import float_layout, is_nan, nominal_exponent, per_format, significand
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.pipeline import Pipeline
from bwgmma.rtl.lib.rounder import Truncated
from bwgmma.rtl.lib.style import optional_stages

SOURCE = float_layout(FP32)
MODE = {"format": PORT_CODE_BITS, "rounding": 2, "saturate": 2}


class ConvertLane(Block):
    """Rounds `x` as `mode` says. A mode that is not built in gives an arbitrary code."""

    advance: Signal
    x: data.View
    random: Signal
    mode: data.View
    code: Signal

    def __init__(self, formats: tuple[Format, ...], roundings: tuple[Rounding, ...]) -> None:
        self._formats, self._roundings = formats, roundings
        self.latency = 2 + optional_stages(2)
        super().__init__(
            {
                "advance": In(1),
                "x": In(SOURCE),
                "random": In(32),
                "mode": In(data.StructLayout(MODE)),
                "code": Out(max(8, *(fmt.bits for fmt in formats))),
            }
        )

    def build(self, m: Module) -> None:
        pipe = Pipeline(m, self.advance)
        x = self.x
        formats = tuple(fmt for fmt in self._formats if fmt != FP32) or (FP16,)
        mode, sign = pipe.hold("mode", self.mode), pipe.hold("sign", x.sign)
        nan, non_finite = pipe.hold("nan", is_nan(x)), pipe.hold("non_finite", x.exp.all())
        whole = pipe.hold("whole", Cat(x.frac, x.exp))
        # To most formats an FP32 subnormal is so small that its exact exponent does not matter.
        field = nominal_exponent(x) if any(fmt.min_exponent == FP32.min_exponent for fmt in formats) else x.exp
        random = pipe.hold("random", self.random)
        cut = Truncated(pipe, significand(x), field - Const(FP32.bias, 9).as_signed(), formats, mode.now.format)
        # The noise covers the bits that a normal number loses, and no more.
        width = len(cut.remainder.now)
        covered = per_format(mode.now.format, formats, lambda fmt: _top_bits(FP32.frac_bits - fmt.frac_bits, width))
        noise = pipe.hold("noise", random.now[-width:] & covered)
        noisy = None
        if Rounding.HOTSWAP in self._roundings:
            positive = named(m, "positive", Mux(sign.now, 0, whole.now))
            noisy = SplitSum(pipe, "noisy", positive, random.now[12:], width=FP32.magnitude_bits, block=8)
        pipe.cut()

        # Only the noise's carry matters, so stochastic rounding shares the increment with nearest even.
        carries = (cut.remainder.now + noise.now)[-1]
        nearest = self._is(mode.now, Rounding.NEAREST_EVEN) & cut.nearest_even_is_up()
        up = pipe.hold("up", nearest | (self._is(mode.now, Rounding.STOCHASTIC) & carries))
        swapped = noisy and pipe.hold("swapped", _hotswap(m, noisy.join()))
        pipe.optional_cut()

        rounded = named(m, "rounded", Mux(up.now, cut.magnitude.now + 1, cut.magnitude.now))
        clamps = (mode.now.saturate != Saturate.NONE) | self._is(mode.now, Rounding.TOWARD_ZERO)
        clamps = named(m, "clamps", Mux(non_finite.now, mode.now.saturate == Saturate.ALL, clamps))

        def finish(fmt: Format) -> Value:
            if fmt == FP32:
                magnitude = Mux(non_finite.now & clamps, fmt.largest_code, whole.now)
                return Mux(nan.now, fmt.magnitude_mask, Cat(magnitude, sign.now))
            truncated = cut.magnitude.now
            overflows = cut.too_large.now | (truncated > fmt.largest_code) | (up.now & (truncated == fmt.largest_code))
            limit = Mux(clamps, fmt.largest_code, fmt.overflow_code)
            magnitude = named(m, f"{fmt.name}_magnitude", Mux(overflows, limit, rounded[: fmt.magnitude_bits]))
            if fmt.signed:
                negative = sign.now if fmt.has_negative_zero else sign.now & magnitude.any()
                code = magnitude | negative.shift_left(fmt.magnitude_bits)
            else:
                code = Mux(sign.now, 0, magnitude)
            return Mux(nan.now, fmt.largest_code if fmt.nan_code is None else fmt.nan_code, code)

        code = per_format(mode.now.format, self._formats, finish)
        if swapped:
            code = Mux(self._is(mode.now, Rounding.HOTSWAP) & ~nan.now, swapped.now, code)
        result = pipe.hold("code", code)
        pipe.cut()

        m.d.comb += self.code.eq(result.now)
        pipe.finish(self.latency)

    def _is(self, mode: data.View, rounding: Rounding) -> Value:
        return mode.rounding == rounding if rounding in self._roundings else Const(0, 1)


def _top_bits(count: int, width: int) -> Value:
    return Const((1 << count) - 1 << width - count, width)


def _hotswap(m: Module, noisy_bits: Value) -> Value:
    """The UE5M3 code that comgr's sequence gives for a magnitude with its noise added.

    The sequence rounds to FP16 and then truncates, so a code goes up when FP16's extra bits all carry.
    """
    noisy = SOURCE(named(m, "noisy_number", Cat(noisy_bits, 0)))
    extra = FP16.frac_bits - UE5M3.frac_bits + 1  # With FP16's guard bit.
    rebias = FP32.bias - UE5M3.bias
    kept = noisy.frac[-UE5M3.frac_bits :]
    truncated = named(m, "hotswap_truncated", Cat(kept, (noisy.exp - rebias)[: UE5M3.exp_bits]))
    normal = truncated + noisy.frac[-UE5M3.frac_bits - extra : -UE5M3.frac_bits].all()

    depth = named(m, "hotswap_depth", (rebias - noisy.exp)[:2])
    aligned = named(m, "hotswap_aligned", Cat(noisy.frac, 1)[-UE5M3.frac_bits - extra :] >> depth)
    subnormal = Mux(noisy.exp > rebias - 4, aligned[extra:] + aligned[:extra].all(), 0)

    past_fp16 = noisy.exp > FP32.bias + FP16.max_exponent
    top = Mux((noisy.exp > FP32.bias + UE5M3.max_exponent) | kept.all(), UE5M3.largest_code, truncated)
    quiet_fp16_nan = 0x7E00 >> extra - 1
    code = Mux(past_fp16, top, Mux(noisy.exp > rebias, normal[:8], subnormal))
    return Mux(is_nan(noisy), quiet_fp16_nan, code)
