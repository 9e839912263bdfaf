"""The ordering rule: an instruction starts once no earlier one that touches its memory is left."""

from dataclasses import dataclass
from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile.registers import ENGINES
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named, one_hot_select
from bwgmma.rtl.lib.slices import optional_register
from bwgmma.rtl.lib.streams import count_up
from bwgmma.rtl.tile.engines import ENGINE_TYPES
from bwgmma.rtl.tile.plan import Plan, instructions_of, overlap


@dataclass
class _Entry:
    engine: str
    valid: Signal
    footprint: Any
    taken: Value  # Whether the instruction being added goes here.


class Scoreboard(Block):
    """Each vector has a bit for each engine.

    `add` enters an instruction, which later waits for the entries that it conflicts with now, or with `waits`
    for all of them. One that is added to two engines is the scalar engine's answer for the other's work.
    On an FPGA, `footprint` and `multiplies` come a cycle before `add`.
    """

    add: Signal
    footprint: data.View
    multiplies: Signal
    waits: Signal
    start: Signal
    done: Signal
    has_room: Signal
    may_start: Signal
    under_way: Signal
    occupied: Signal
    array_waits_for: Signal

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        vectors = {name: In(len(ENGINES)) for name in ("add", "start", "done")}
        vectors |= {
            name: Out(len(ENGINES)) for name in ("has_room", "may_start", "under_way", "occupied", "array_waits_for")
        }
        super().__init__({"footprint": In(plan.footprint), "multiplies": In(1), "waits": In(1), **vectors})

    def build(self, m: Module) -> None:
        entries = {engine: self._ring(m, n, engine) for n, engine in enumerate(ENGINES)}
        every = [entry for ring in entries.values() for entry in ring]
        valid = named(m, "valid", Cat(entry.valid for entry in every))
        overlaps = optional_register(m, "overlaps", Cat(map(self._conflicts, every)))
        conflicts = named(m, "conflicts", overlaps & valid)
        for n, (engine, ring) in enumerate(entries.items()):
            possible = Cat(Const(entry.engine != engine or not ENGINE_TYPES[engine].keeps_order) for entry in every)
            awaited = conflicts
            if engine == "scalar":
                awaited = Mux(self.waits, valid, conflicts) | Cat(entry.taken for entry in every)
            # Addresses are compared once, on entry. After that an instruction only has bits, which clear as others end.
            waiting = [Signal(len(every), name=f"{engine}{k}_awaits") for k in range(len(ring))]
            for entry, each in zip(ring, waiting, strict=True):
                m.d.sync += each.eq(Mux(entry.taken, awaited, each & valid) & possible)

            following = Signal(range(len(ring)), name=f"{engine}_next")
            count_up(m, following, len(ring), self.start[n])
            # A one for each instruction under way, from bit 0 up. `start` comes too late in the cycle for an adder.
            started = Signal(len(ring), name=f"{engine}_started")
            with m.If(self.start[n] != self.done[n]):
                m.d.sync += started.eq(Mux(self.start[n], Cat(1, started), started[1:]))
            m.d.comb += [
                self.may_start[n].eq(one_hot_select((following == k, each == 0) for k, each in enumerate(waiting))),
                self.under_way[n].eq(started[0]),
                self.occupied[n].eq(Cat(entry.valid for entry in ring).any()),
            ]
            if engine == "array":
                blockers = named(
                    m, "blockers", one_hot_select((following == k, each) for k, each in enumerate(waiting))
                )
                by_engine = (
                    Cat(bit for bit, entry in zip(blockers, every, strict=True) if entry.engine == name).any()
                    for name in ENGINES
                )
                m.d.comb += self.array_waits_for.eq(Cat(by_engine))

    def _ring(self, m: Module, n: int, engine: str) -> list[_Entry]:
        size = ENGINE_TYPES[engine].depth(self._plan)
        head, tail = Signal(range(size), name=f"{engine}_head"), Signal(range(size), name=f"{engine}_tail")
        count_up(m, tail, size, self.add[n])
        count_up(m, head, size, self.done[n])
        ring = []
        for k in range(size):
            footprint = Signal(self._plan.footprint, name=f"{engine}{k}_footprint", reset_less=True)
            entry = _Entry(
                engine,
                Signal(name=f"{engine}{k}_valid"),
                footprint,
                named(m, f"{engine}{k}_taken", self.add[n] & (tail == k)),
            )
            m.d.sync += entry.valid.eq(entry.taken | (entry.valid & ~(self.done[n] & (head == k))))
            with m.If(~entry.valid):  # A free entry loads all the time, which keeps the late `add` off a wide enable.
                m.d.sync += footprint.eq(self.footprint)
            ring.append(entry)
        m.d.comb += self.has_room[n].eq(one_hot_select((tail == k, ~entry.valid) for k, entry in enumerate(ring)))
        return ring

    def _conflicts(self, entry: _Entry) -> Value:
        new, old = self.footprint, entry.footprint
        # An entry gets comparators only for what its engine's instructions can touch.
        instructions = instructions_of(entry.engine)
        found = [overlap(new.write, old.reads[n]) for n in range(self._plan.most_sources(entry.engine))]
        if any(each.destination for each in instructions):
            same_write = overlap(new.write, old.write)
            if entry.engine == "array":  # The array itself keeps operations on one C in order.
                same_write &= ~(self.multiplies & (new.write == old.write) & (new.has_half_c == old.has_half_c))
            found += [same_write, *(overlap(each, old.write) for each in new.reads)]
        if any(each.transfer for each in instructions):  # From first row to last, so interleaved copies wait too.
            found.append(overlap(new.transfer, old.transfer))
        return Cat(found).any()
