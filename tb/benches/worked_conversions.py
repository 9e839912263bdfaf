"""Conversions whose results were worked out from the rules, apart from the model and the RTL."""

from typing import NamedTuple

from bwgmma.model.formats import E4M3, E4M3FNUZ, E5M2, UE5M3, Format
from bwgmma.model.modes import Rounding, Saturate


class Worked(NamedTuple):
    bits: int
    random: int
    fmt: Format
    rounding: Rounding
    saturate: Saturate
    code: int


NEAREST, STOCHASTIC = Rounding.NEAREST_EVEN, Rounding.STOCHASTIC
COLUMNS = ((E4M3, NEAREST), *((fmt, STOCHASTIC) for fmt in (E4M3, E5M2, E4M3FNUZ, UE5M3)), (UE5M3, Rounding.HOTSWAP))
# FP32 bits, the random word, and a code for each column; `x/y` is without and with saturation.
TABLE = """
3F800000 FFFFFFFF  38    38    3C    40    78    79
3F880000 7FFFFFFF  38    38    3C    40    78    79
3F880000 80000000  38    39    3C    41    79    79
3FFC0000 C0000000  40    40    40    48    80    80
BF980000 80000000  BA    BA    BD    C2    00    00
3A7FFFFF 80000000  00    00    14    01    28    28
3A000000 FFFFFFFF  00    01    10    01    20    21
37400000 C0000000  00    00    01    00    02    01
80000001 FFFFFFFF  80    80    80    00    00    00
43E80000 80000000  7E    7F/7E 5F    80/7F BF    BF
47780000 80000000  7F/7E 7F/7E 7C/7B 80/7F F8    F8
47E80000 FFFFFFFF  7F/7E 7F/7E 7C/7B 80/7F FF/FE FE
7F7FFFFF 00002000  7F/7E 7F/7E 7C/7B 80/7F FF/FE FC
7F800000 00001000  7F    7F    7C    80    FF    FC
7FC00000 00000000  FF    FF    FE    80    FF    FF
"""
PITFALLS = [
    Worked(0x7F80_0000, 0xFFFF_FFFF, E5M2, STOCHASTIC, Saturate.NONE, 0x7C),  # Noise must not make Inf a NaN.
    Worked(0x3A00_0000, 0xBFFF_FFFF, E4M3, STOCHASTIC, Saturate.NONE, 0x00),  # A quarter of the smallest step.
    Worked(0x3A00_0000, 0xC000_0000, E4M3, STOCHASTIC, Saturate.NONE, 0x01),
    Worked(0x43E8_8000, 0, E4M3, NEAREST, Saturate.NONE, 0x7F),  # 465 is past the tie at 464.
    Worked(0x43E8_8000, 0, E4M3, NEAREST, Saturate.FINITE, 0x7E),
    Worked(0xB980_0000, 0, E4M3FNUZ, NEAREST, Saturate.NONE, 0x00),  # Minus zero would be NaN.
    Worked(0x3BC0_0000, 0, E4M3, NEAREST, Saturate.NONE, 0x03),
    Worked(0xFF80_0000, 0, E5M2, NEAREST, Saturate.ALL, 0xFB),
    Worked(0x7F7F_FFFF, 0, E5M2, Rounding.TOWARD_ZERO, Saturate.NONE, 0x7B),
]


def worked_conversions() -> list[Worked]:
    cases = list(PITFALLS)
    for bits, random, *cells in map(str.split, TABLE.strip().splitlines()):
        for (fmt, rounding), cell in zip(COLUMNS, cells, strict=True):
            for saturate, code in ((Saturate.NONE, cell[:2]), (Saturate.FINITE, cell[-2:])):
                cases.append(Worked(int(bits, 16), int(random, 16), fmt, rounding, saturate, int(code, 16)))
    return cases
