"""The rule `exact` for NVFP4: two runs, with scales in E4M3, take the place of the 32 products."""

from amaranth.hdl import Cat, Value
from amaranth.lib import data

from bwgmma.model.config import DotConfig
from bwgmma.model.formats import E4M3, Format
from bwgmma.rtl.dot import runs
from bwgmma.rtl.dot.exact import ExactDatapath, Products, Sideband
from bwgmma.rtl.dot.frame import Frame
from bwgmma.rtl.lib import logic
from bwgmma.rtl.lib.pipeline import Pipeline
from bwgmma.rtl.lib.style import Style, in_style

CUTS_OF_RUNS = 4


class ExactRunsDatapath(ExactDatapath):
    """It has the same stages on any target. E8M0 scales would need a frame of over 500 bits."""

    def __init__(self, config: DotConfig, formats: tuple[Format, ...]) -> None:
        with in_style(Style.ASIC):
            super().__init__(config, formats)
        self.cuts += CUTS_OF_RUNS
        self._frame = Frame(
            low=2 * E4M3.min_exponent - runs.FRACTION_BITS, high=2 * E4M3.max_exponent + runs.INTEGER_BITS
        )

    def compute(self, pipe: Pipeline, a: data.View, b: data.View, request: data.View) -> Value:
        with in_style(self.style):
            return super().compute(pipe, a, b, request)

    def _multiply(self, pipe: Pipeline, a: data.View, b: data.View, request: data.View) -> tuple[Products, Sideband]:
        """Stages 1 to 5."""
        operands, (to_odd, c) = self.operands, self._addend(pipe, request)
        flags = operands.flags(pipe.m, a, b, c)
        nan, exponents, significands, compressed = flags.nan, [], [], []
        for n, (pairs, negative) in enumerate(runs.runs_of(operands.lanes(a), operands.lanes(b), flags.negative)):
            x, y = runs.e4m3_scale(request.a_scale, n), runs.e4m3_scale(request.b_scale, n)
            nan |= x.nan | y.nan
            exponents.append(pipe.hold(f"run{n}_exp", x.exponent + y.exponent))
            significands.append(pipe.hold(f"run{n}_scale", x.significand * y.significand))
            compressed.append(runs.compress(pipe, f"run{n}", pairs, negative))
        side = Sideband(pipe.hold("c", c), pipe.hold("nan", nan), to_odd)
        pipe.cut()
        sums = runs.add(pipe, compressed)
        opposed = pipe.hold("opposed", Cat(each.negatives.now.any() for each in compressed))
        pipe.cut()
        signs, magnitudes = runs.take_magnitudes(pipe, sums)
        # A term that is zero counts as negative if any of its products is, which decides the sign of a zero result.
        zero_scale = Cat(each.now == 0 for each in significands)
        negative = pipe.hold("runs_negative", opposed.now & (signs | zero_scale))
        pipe.cut()
        started = runs.multiply(pipe, magnitudes, significands)
        pipe.cut()
        bits = [
            pipe.hold(f"run{n}_bits", logic.invert_if(negative.now[n], runs.finish(x))) for n, x in enumerate(started)
        ]
        return Products(bits, exponents, negative), side
