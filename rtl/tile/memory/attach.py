"""TMEM and SMEM, and which engine's port goes where."""

from typing import Any

from amaranth.hdl import Module, Mux, Value
from amaranth.lib import wiring

from bwgmma.model.config import TILE_N
from bwgmma.model.tile.constants import fragments, log2
from bwgmma.model.tile.registers import ACCESSES
from bwgmma.rtl.lib.clock_gate import Clocks
from bwgmma.rtl.lib.logic import count_ones
from bwgmma.rtl.lib.streams import assign
from bwgmma.rtl.tile.memory.banks import BankBits, BankedMemory
from bwgmma.rtl.tile.memory.narrow import NarrowMemory
from bwgmma.rtl.tile.plan import Plan

TMEM_LANES = 4  # A row of C at any fragment boundary is one access.
# Rows of C, and its tiles, take the two sets of banks in turn, so the array holds up no other port for long.
REGION_BITS = (log2(TMEM_LANES), log2(fragments(1024)))
Ports = dict[str, list[Any]]
Events = dict[str, Value]


def _width(port: Any) -> int:
    return fragments(len(port.data if hasattr(port, "data") else port.request.p.data) // 8)


def attach(m: Module, clocks: Clocks, plan: Plan, tmem: Ports, smem: Ports) -> Events:
    """Makes both memories for these "reads" and "writes", in order of priority. Returns their counters' events.

    A port that both have reaches either, by the top bit of its address.
    """
    either = {kind: [port for port in ports if port in smem[kind]] for kind, ports in tmem.items()}
    return (_attach_narrow if plan.config.is_narrow else _attach_banked)(m, clocks, plan, tmem, smem, either)


def _attach_narrow(m: Module, clocks: Clocks, plan: Plan, tmem: Ports, smem: Ports, either: Ports) -> Events:
    tmem, smem = ({kind: [x for x in each[kind] if x not in either[kind]] for kind in each} for each in (tmem, smem))
    ports = {kind: tmem[kind] + smem[kind] + either[kind] for kind in ("reads", "writes")}
    memory = NarrowMemory(plan, *(tuple(map(_width, each)) for each in ports.values()))
    clocks.add("memory", memory, "memories")
    for kind, each in ports.items():
        for port, place in zip(each, getattr(memory, kind), strict=True):
            fields = {name: port.request.p[name] for name, _ in port.request.payload.shape()}
            fields["address"] |= (port in smem[kind]) << plan.local_bits - 1
            assign(m, place.request.p, **fields)
            m.d.comb += [place.request.valid.eq(port.request.valid), port.request.ready.eq(place.request.ready)]
            results = ("data", "arrived") if kind == "reads" else ("written", "finished")
            m.d.comb += [getattr(port, name).eq(getattr(place, name)) for name in results]
    accesses = (each[n] for n in range(2) for each in (memory.rams_read, memory.rams_written))
    return {"bank_conflict": memory.conflict, **dict(zip(ACCESSES, accesses, strict=True))}


def _attach_banked(m: Module, clocks: Clocks, plan: Plan, tmem: Ports, smem: Ports, either: Ports) -> Events:
    region = tuple(bit for bit in REGION_BITS if bit < plan.tmem_bits)
    tmem_banks = (*((bit,) for bit in range(log2(TMEM_LANES))), *[region] * log2(plan.config.regions))
    smem_banks = _smem_banks(plan, max(2, *map(_width, smem["reads"])))
    memories = []
    for name, bits, banks, own, single_port in (
        ("tmem", plan.tmem_bits, tmem_banks, tmem, False),
        ("smem", plan.smem_bits, smem_banks, smem, not plan.config.fpga),
    ):
        reads, writes = (tuple(_width(port) for port in own[kind]) for kind in ("reads", "writes"))
        clocks.add(name, memory := BankedMemory(2**bits, banks, reads, writes, single_port), "memories")
        memories.append(memory)
        for kind, ports in own.items():
            for port, place in zip(ports, getattr(memory, kind), strict=True):
                if port not in either[kind]:
                    wiring.connect(m, port, place)
    for kind, ports in either.items():
        for port in ports:
            places = (getattr(x, kind)[own[kind].index(port)] for x, own in zip(memories, (tmem, smem), strict=True))
            _reach_both(m, port, *places)
    accesses = (each for memory in memories for each in (memory.rams_read, memory.rams_written))
    counts = {name: count_ones(m, name, list(each)) for name, each in zip(ACCESSES, accesses, strict=True)}
    return {"bank_conflict": memories[0].conflict | memories[1].conflict, **counts}


def _smem_banks(plan: Plan, width: int) -> BankBits:
    """With single ports there are two sets of banks, which the array reads in turn, and so leaves to the writes.

    A load may write one fragment to each tile of B, so neighbouring tiles start in different sets.
    """
    lanes = tuple((bit,) for bit in range(log2(width)))
    sets = tuple(bit for bit in (log2(width), log2(TILE_N * width)) if bit < plan.smem_bits)
    return lanes if plan.config.fpga else (*lanes, sets)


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
