"""From an instruction's addresses to the part of TMEM or SMEM that it touches."""

from typing import NamedTuple

from amaranth.hdl import Cat, Const, Mux, Value

from bwgmma.model.tile.isa import SMEM_BASE
from bwgmma.rtl.logic import resized
from bwgmma.rtl.tile.plan import Plan
from bwgmma.rtl.tile.walker import FRAGMENT_SIZE

YES, NO = Const(1), Const(0)


class Span(NamedTuple):
    start: Value  # A local address.
    size: Value | int  # Fragments.
    misaligned: Value
    outside: Value  # Whether `start` stands for an address that is in neither memory.
    used: Value = YES


class Spans:
    """Addresses count bytes, except for `numbered`, which takes a fragment's number in TMEM."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def tmem(self, address: Value, size: Value | int, used: Value = YES) -> Span:
        return self.numbered(address[FRAGMENT_SIZE:], size)._replace(
            misaligned=address[:FRAGMENT_SIZE].any(), used=used
        )

    def numbered(self, fragment: Value, size: Value | int) -> Span:
        bits = self._plan.tmem_bits
        return Span(fragment[:bits], size, NO, fragment[bits:].any())

    def smem(self, address: Value, size: Value | int) -> Span:
        top = self._plan.smem_bits + FRAGMENT_SIZE
        start = Cat(resized(address[FRAGMENT_SIZE:top], self._plan.local_bits - 1), YES)
        return Span(start, size, address[:FRAGMENT_SIZE].any(), address[top:] != SMEM_BASE >> top)

    def local(self, address: Value, size: Value | int, tmem_only: Value = NO) -> Span:
        tmem, smem = self.tmem(address, size), self.smem(address, size)
        in_smem = address[-1] & ~tmem_only
        return tmem._replace(
            start=Mux(in_smem, smem.start, tmem.start), outside=Mux(in_smem, smem.outside, tmem.outside)
        )
