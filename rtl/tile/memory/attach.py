"""TMEM and SMEM, and which engine's port goes where."""

from typing import Any

from amaranth.hdl import Module, Mux, Value
from amaranth.lib import wiring

from bwgmma.model.tile.constants import fragments, log2
from bwgmma.rtl.lib.streams import assign
from bwgmma.rtl.tile.memory.banks import BankedMemory
from bwgmma.rtl.tile.memory.narrow import NarrowMemory
from bwgmma.rtl.tile.plan import Plan

TMEM_LANES = 4  # A row of C at any fragment boundary is one access.
KIB_BIT = log2(fragments(1024))  # A and C in neighbouring KiB never meet.
Ports = dict[str, list[Any]]


def _width(port: Any) -> int:
    return fragments(len(port.data if hasattr(port, "data") else port.request.p.data) // 8)


def attach(m: Module, plan: Plan, tmem: Ports, smem: Ports, either: Ports) -> Value:
    """Makes both memories for these "reads" and "writes", in order of priority. Returns whether any waits.

    A port in `either` reaches both, by the top bit of its address.
    """
    return (_attach_narrow if plan.config.is_narrow else _attach_banked)(m, plan, tmem, smem, either)


def _attach_narrow(m: Module, plan: Plan, tmem: Ports, smem: Ports, either: Ports) -> Value:
    ports = {kind: tmem[kind] + smem[kind] + either[kind] for kind in ("reads", "writes")}
    m.submodules.memory = memory = NarrowMemory(plan, *(tuple(map(_width, each)) for each in ports.values()))
    for kind, each in ports.items():
        for port, place in zip(each, getattr(memory, kind), strict=True):
            fields = {name: port.request.p[name] for name, _ in port.request.payload.shape()}
            fields["address"] |= (port in smem[kind]) << plan.local_bits - 1
            assign(m, place.request.p, **fields)
            m.d.comb += [place.request.valid.eq(port.request.valid), port.request.ready.eq(place.request.ready)]
            results = ("data", "arrived") if kind == "reads" else ("written", "finished")
            m.d.comb += [getattr(port, name).eq(getattr(place, name)) for name in results]
    return memory.conflict


def _attach_banked(m: Module, plan: Plan, tmem: Ports, smem: Ports, either: Ports) -> Value:
    regions = range(plan.tmem_bits - log2(plan.config.regions), plan.tmem_bits)
    tmem_banks = (*range(log2(TMEM_LANES)), KIB_BIT, *regions)
    smem_banks = tuple(range(log2(max(2, *map(_width, smem["reads"])))))
    memories = []
    for name, bits, banks, own in (
        ("tmem", plan.tmem_bits, tmem_banks, tmem),
        ("smem", plan.smem_bits, smem_banks, smem),
    ):
        widths = (tuple(_width(port) for port in own[kind] + either[kind]) for kind in ("reads", "writes"))
        m.submodules[name] = memory = BankedMemory(2**bits, banks, *widths)
        memories.append(memory)
        for kind, ports in own.items():
            for port, place in zip(ports, getattr(memory, kind), strict=False):
                wiring.connect(m, port, place)
    for kind, ports in either.items():
        for n, port in enumerate(ports):
            _reach_both(m, port, *(getattr(memory, kind)[n - len(ports)] for memory in memories))
    return memories[0].conflict | memories[1].conflict


def _reach_both(m: Module, port: Any, tmem: Any, smem: Any) -> None:
    """A request waits for both memories, so that none can overtake the one before it."""
    request, in_smem = port.request, port.request.p.address[-1]
    m.d.comb += request.ready.eq(tmem.request.ready & smem.request.ready)
    for place, chosen in ((tmem, ~in_smem), (smem, in_smem)):
        m.d.comb += place.request.valid.eq(request.valid & request.ready & chosen)
        m.d.comb += [place.request.p[name].eq(request.p[name]) for name, _ in request.payload.shape()]
    pulses = ("arrived",) if hasattr(port, "data") else ("written", "finished")
    m.d.comb += [getattr(port, name).eq(getattr(tmem, name) | getattr(smem, name)) for name in pulses]
    if hasattr(port, "data"):
        m.d.comb += port.data.eq(Mux(smem.arrived, smem.data, tmem.data))
