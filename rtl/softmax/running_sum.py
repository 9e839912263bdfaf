"""The state that online softmax keeps for a row."""

from amaranth.hdl import Cat, Const, Module, Mux, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model import softmax_constants as const
from bwgmma.model.formats import E4M3, FP32
from bwgmma.rtl.lib import formats
from bwgmma.rtl.lib.adder import SplitSum, split_product
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import resized
from bwgmma.rtl.lib.pipeline import StreamPipeline
from bwgmma.rtl.lib.streams import assign, stream_of
from bwgmma.rtl.lib.style import optional_stages
from bwgmma.rtl.softmax.unit import CARRIED

STATE = data.StructLayout(
    {
        "maximum": 32,
        "correction": 32,
        "total": const.RUNNING_SUM_BITS,
        "boost": const.BOOST_BITS,
        "unused": 64 - const.RUNNING_SUM_BITS - const.BOOST_BITS,
    }
)


def weight_of(code: Value) -> Value:
    """A rounded P as a weight, without its factor of 2^P_EXPONENT."""
    p = formats.element(code, E4M3)
    right_shift = (E4M3.bias + const.P_EXPONENT - formats.nominal_exponent(p))[: E4M3.exp_bits]
    return Cat(formats.significand(p).shift_left(const.CURVE_OUT_BITS - E4M3.frac_bits), right_shift)


def as_float(weight: data.View, exponent: Value) -> Value:
    """`weight * 2^exponent` as FP32, which is exact."""
    mantissa = weight.mantissa
    field = (FP32.bias - 1 + exponent + mantissa[-1] - weight.right_shift)[: FP32.exp_bits]
    fraction = mantissa[:-2].shift_left(FP32.frac_bits - len(mantissa) + 2)
    return Mux(mantissa[-2:].any(), Cat(fraction, field, Const(0, 1)), 0)


class NextState(Block):
    """`total * correction + added`, beside the new maximum and the correction. `added` has SUM_BITS of fraction.

    The total leaves the boost out. The output keeps it, so its correction also goes from the earlier boost to this one.
    """

    i: stream.Interface
    o: stream.Interface

    def __init__(self, added_bits: int) -> None:
        given = {"carried": CARRIED, "total": const.RUNNING_SUM_BITS, "added": added_bits, "boost": const.BOOST_BITS}
        super().__init__({"i": In(stream_of(given)), "o": Out(stream.Signature(STATE))})

    def build(self, m: Module) -> None:
        pipe = StreamPipeline(m, self.i, self.o)
        carried = self.i.p.carried
        maximum = pipe.hold("maximum", Mux(carried.nan, FP32.magnitude_mask, carried.maximum))
        weight = carried.correction
        correction = pipe.hold(
            "correction", weight.shape()(Cat(Mux(carried.nan, 0, weight.mantissa), weight.right_shift))
        )
        total = pipe.hold("total", self.i.p.total)
        boosted = pipe.hold("boosted", self.i.p.added[const.SUM_BITS - const.RUNNING_SUM_FRACTION_BITS :])
        boost, rise = pipe.hold("boost", carried.boost), pipe.hold("rise", carried.boost - self.i.p.boost)
        pipe.cut()

        added = pipe.hold("added", boosted.now >> boost.now)
        product = split_product(pipe, "product", total.now, correction.now.mantissa)
        pipe.cut()

        rough = pipe.hold("rough", product.join()[const.CURVE_OUT_BITS :])
        pipe.cut()

        kept = pipe.hold("kept", resized(rough.now >> correction.now.right_shift, const.RUNNING_SUM_BITS))
        pipe.optional_cut()

        new_total = SplitSum(pipe, "new_total", kept.now, added.now, width=const.RUNNING_SUM_BITS, block=6)
        pipe.cut()

        factor = as_float(correction.now, rise.now)
        assign(m, self.o.p, maximum=maximum.now, correction=factor, total=new_total.join(), boost=boost.now)
        pipe.finish(4 + optional_stages())
