"""The numbers that pass between softmax's stages."""

from amaranth.lib import data

from bwgmma.model import softmax_constants as const
from bwgmma.model.formats import FP32
from bwgmma.rtl.lib.formats import float_layout

SCORE = float_layout(FP32)
MANTISSA_BITS = const.CURVE_OUT_BITS + 1

# mantissa * 2^-right_shift, with the mantissa in [1/2, 1] or zero: an exponential, or a sum's reciprocal.
WEIGHT = data.StructLayout({"mantissa": MANTISSA_BITS, "right_shift": const.RIGHT_SHIFT_BITS})
