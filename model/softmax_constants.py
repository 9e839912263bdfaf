"""The widths and tables that define softmax's bits. docs/reference/numerics.md has the error budget behind them."""

from dataclasses import dataclass
from decimal import Decimal, localcontext
from fractions import Fraction

GUARD_BITS = 1  # Kept below the larger operand's last place in `maximum - score`.
LOG2E_BITS = 24  # Fraction bits of the constant log2(e).
RATE_BITS = 21  # Fraction bits of the scale's significand times log2(e).
GAP_INT_BITS = 5  # A gap of 32 is 46 binades, which no output format can see.
GAP_BITS = 18  # Fraction bits of the difference times the scale's power of two.
RIGHT_SHIFT_BITS = 6  # A weight of 2^-64 or less is zero.
CURVE_IN_BITS = 17
CURVE_OUT_BITS = 18  # Fraction bits of a curve's value, which lies in [1/2, 1].
SUM_BITS = 33  # Fraction bits of a row's sum: 65,536 truncated weights lose less than 2^-17.
PRODUCT_BITS = 20  # Fraction bits of a weight's mantissa times the reciprocal.
OUT_SCALE_BITS = 6  # The signed exponent of `out_scale` at the ports.


@dataclass(frozen=True)
class Curve:
    """A falling function on [0, 1], as straight lines between evenly spaced knots."""

    knots: tuple[int, ...]

    @property
    def index_bits(self) -> int:
        return (len(self.knots) - 1).bit_length() - 1


# Exact arithmetic, so that the tables do not depend on a maths library.
with localcontext(prec=40):
    LOG2E = round(2**LOG2E_BITS / Decimal(2).ln())
    HALVING = Curve(tuple(round(2 ** (CURVE_OUT_BITS - Decimal(n) / 64)) for n in range(65)))  # 2^-x
RECIPROCAL = Curve(tuple(round(2**CURVE_OUT_BITS / (1 + Fraction(n, 128))) for n in range(129)))  # 1/(1+x)

# Online softmax writes P as E4M3 times 2^P_EXPONENT, and keeps the sum of the rounded P in fixed point.
P_EXPONENT = 8
RUNNING_SUM_BITS, RUNNING_SUM_FRACTION_BITS = 48, 24  # In units of 2^P_EXPONENT.
# A block far below the row's maximum gets up to so many more powers of two. That keeps weights down to 2^-33,
# so even 2^24 keys below those hold at most 2^-9 of the sum.
BOOST_BITS = 4
MAX_BOOST = 2**BOOST_BITS - 1
# Weights of 2^-14 and less matter only in their thousands, so their rounding errors must cancel, even if all are
# equal. Each is rounded up or down at one of 8 thresholds, by its place in the block.
DITHERED_FROM, DITHER_BITS = 14, 3
