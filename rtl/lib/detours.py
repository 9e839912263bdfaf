"""Pipelines that only some transfers need. The others pass them by, and all keep their order."""

from typing import Any, NamedTuple

from amaranth.hdl import Cat, Module, Signal, Value
from amaranth.lib import stream

from bwgmma.rtl.lib.logic import named, one_hot_select
from bwgmma.rtl.lib.streams import fires


class Detour(NamedTuple):
    """`block` has a `latency`, and gives a transfer on `o` for each one on `i` that `counts`."""

    block: Any
    wanted: Value
    counts: Value | int = 1


def with_detours(m: Module, name: str, source: stream.Interface, direct: Any, *detours: Detour) -> stream.Interface:
    """Each transfer of `source` takes the detour that it wants, or comes out at once as the payload `direct`.

    It waits until the other ways are empty, so a change of way costs their latency and needs no buffer.
    """
    result = stream.Signature(direct.shape()).create(path=(name,))
    occupied = [Signal(name=f"{name}{n}_occupied") for n in range(len(detours))]
    is_empty = named(m, f"{name}_is_empty", ~Cat(occupied).any())
    passes_by = named(m, f"{name}_passes_by", is_empty & ~Cat(each.wanted for each in detours).any())
    taken = [passes_by & result.ready]
    for n, (block, wanted, counts) in enumerate(detours):
        may_enter = named(m, f"{name}{n}_may_enter", wanted & (is_empty | occupied[n]))
        inside = Signal(range(block.latency + 1), name=f"{name}{n}_inside")
        enters, leaves = named(m, f"{name}{n}_enters", fires(block.i) & counts), fires(block.o)
        m.d.sync += [
            inside.eq(inside + enters - leaves),
            occupied[n].eq(enters | inside[1:].any() | (inside[0] & ~leaves)),
        ]
        m.d.comb += [block.i.valid.eq(source.valid & may_enter), block.o.ready.eq(result.ready)]
        taken.append(may_enter & block.i.ready)
    ways = [(is_empty, direct), *((used, each.block.o.payload) for used, each in zip(occupied, detours, strict=True))]
    m.d.comb += [
        source.ready.eq(source.valid & Cat(taken).any()),
        result.valid.eq(Cat(source.valid & passes_by, *(each.block.o.valid for each in detours)).any()),
        result.payload.eq(one_hot_select((used, Value.cast(payload)) for used, payload in ways)),
    ]
    return result
