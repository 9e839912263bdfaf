"""How online softmax keeps small weights, which would otherwise round to zeros in E4M3, however many there were.

A block's boost is the power of two that brings its largest weight above 1/2, and a dither evens out their rounding.
"""

from collections.abc import Sequence

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data

from bwgmma.model.formats import E4M3
from bwgmma.model.softmax_constants import CURVE_OUT_BITS, DITHER_BITS, DITHERED_FROM, MAX_BOOST
from bwgmma.rtl.lib import logic
from bwgmma.rtl.lib.logic import named

BINADES = MAX_BOOST  # A bit for each binade that could hold the largest weight, the highest at the top.
LAST_PLACE = CURVE_OUT_BITS - 1 - E4M3.frac_bits  # Of the mantissa's bits that E4M3 keeps.


def binades_seen(m: Module, weights: Sequence[data.View], starts_row: Value, taken: Value) -> Value:
    """The binades of a row's weights up to this transfer. The first transfer is the earlier maximum, and is left out.

    ORing a bit for each binade is shallower than a tree of comparators.
    """
    found = Const(0, BINADES)
    for n, weight in enumerate(weights):
        is_present = weight.mantissa[-2:].any()
        found |= named(m, f"binade{n}", is_present.shift_left(BINADES - 1) >> weight.right_shift)
    earlier = Signal(BINADES, name="earlier_binades", reset_less=True)
    seen = named(m, "binades", Mux(starts_row, 0, earlier | found))
    with m.If(taken):
        m.d.sync += earlier.eq(seen)
    return seen


def boost_of(m: Module, binades: Value, is_wanted: Value) -> Value:
    return named(m, "boost", Mux(is_wanted, logic.leading_zeros(m, "empty_binades", Cat(1, binades)), 0))


def dithered(m: Module, weights: Sequence[data.View], starts_row: Value, taken: Value, is_wanted: Value) -> Value:
    """The weights, with the small ones cut to E4M3's precision. Those of a row's first transfer stay as they are."""
    first_place = Signal(DITHER_BITS, reset_less=True)  # Guarded by starts_row.
    with m.If(taken):
        m.d.sync += first_place.eq(Mux(starts_row, 0, first_place + len(weights)))
    results = []
    for n, weight in enumerate(weights):
        threshold = Cat(1, first_place | n % 2**DITHER_BITS)
        raised = weight.mantissa[LAST_PLACE - len(threshold) :] + threshold
        rounded = raised[len(threshold) : -1].shift_left(LAST_PLACE)
        is_small = is_wanted & ~starts_row & (weight.right_shift >= DITHERED_FROM)
        results += [named(m, f"dithered{n}", Mux(is_small, rounded, weight.mantissa)), weight.right_shift]
    return Cat(results)
