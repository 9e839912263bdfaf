"""How a -0 in A, which is online softmax's mark for a hidden key, keeps a NaN or an Inf in B out of the sum.

Zero times any finite number is zero, and one bit makes any code finite. So this costs one gate for each
multiplier, and the dot units need not know of it.
"""

from collections.abc import Sequence

from amaranth.hdl import Cat, Const, Module, Value

from bwgmma.model.config import DotConfig
from bwgmma.model.formats import E4M3, Format, Specials
from bwgmma.rtl.lib.formats import is_format, per_format
from bwgmma.rtl.lib.logic import named


def finite_where_hidden(
    m: Module, dot: DotConfig, a: Value, columns: Sequence[Value], *, hides: Value, a_format: Value, b_format: Value
) -> list[Value]:
    """The columns of B, with the top bit of the exponent forced in each element that meets a -0 of E4M3."""
    rule = dot.rules[E4M3]
    applies = named(m, "hides", hides & is_format(a_format, [E4M3]) if len(a_format) else hides)
    hidden = named(
        m, "hidden", Cat(applies & (a.word_select(k, E4M3.bits) == E4M3.sign_mask) for k in range(rule.group))
    )

    def exponent_tops(*specials: Specials) -> Value:
        def of(fmt: Format) -> Value | int:
            if dot.rules[fmt] != rule or fmt.specials not in specials:
                return 0
            below = fmt.magnitude_bits - 1
            return Cat(Cat(Const(0, below), bit, Const(0, fmt.storage_bits - below - 1)) for bit in hidden)

        return per_format(b_format, dot.formats, of) | Const(0, dot.operand_bits)

    cleared = named(m, "cleared", exponent_tops(Specials.IEEE, Specials.TOP_NAN))
    raised = named(m, "raised", exponent_tops(Specials.NEGATIVE_ZERO_NAN))
    return [column & ~cleared | raised for column in columns]
