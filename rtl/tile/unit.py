"""The tile's top level."""

from collections.abc import Iterable
from typing import Any, cast

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.registers import ACTIVITY, ENGINES
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.clock_gate import Clocks, scan_port
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.slices import optional_relay
from bwgmma.rtl.lib.streams import Queue, assign, fires, route, short_queue, stream_of
from bwgmma.rtl.lib.style import optional_stages
from bwgmma.rtl.tile.dma.axi import AXI_LITE, AXI_READ, AXI_WRITE
from bwgmma.rtl.tile.engines import ENGINE_TYPES
from bwgmma.rtl.tile.frontend.control import Control
from bwgmma.rtl.tile.frontend.decoder import REQUEST, Decoder
from bwgmma.rtl.tile.frontend.dispatch import Dispatch
from bwgmma.rtl.tile.frontend.status import Status
from bwgmma.rtl.tile.memory.attach import attach
from bwgmma.rtl.tile.memory.banks import FRAGMENT_BITS
from bwgmma.rtl.tile.memory.pairs import write_pair
from bwgmma.rtl.tile.plan import OPERANDS, Origin, Plan
from bwgmma.rtl.tile.sequencer.unit import Sequencer

REQUESTS_QUEUED = 4
CYCLES_TO_SETTLE = 4  # After its last instruction, a memory may still hold a write.


class Tile(Block):
    """`i` takes instructions and `o` gives their answers, in order. No output depends on an input in the same cycle.

    `busy` is set while the tile has work left, and `activity` has a bit for each engine that is at work.
    """

    i: stream.Interface
    o: stream.Interface
    m_axi: Any
    s_axil: Any
    irq: Signal
    busy: Signal
    activity: Signal
    scan_enable: Signal

    def __init__(self, config: TileConfig) -> None:
        self._plan = Plan(config)
        self.latency = Queue.latency + short_queue().latency + optional_stages(3) + Decoder.latency + 1
        super().__init__(
            {
                "i": In(stream_of(OPERANDS)),
                "o": Out(stream_of({"data": FRAGMENT_BITS})),
                "m_axi": Out(wiring.Signature(AXI_WRITE | AXI_READ)),
                "s_axil": In(wiring.Signature(AXI_LITE)),
                "irq": Out(1),
                "busy": Out(1),
                "activity": Out(len(ACTIVITY)),
                **scan_port(config.clock_gates),
            }
        )

    def build(self, m: Module) -> None:
        plan = self._plan
        clocks = Clocks(m, self.scan_enable if plan.config.clock_gates else None)
        m.submodules.control = control = Control(plan.config)
        m.submodules.requests = requests = Queue(REQUEST, REQUESTS_QUEUED)
        m.submodules.sequencer = sequencer = Sequencer()
        m.submodules.decoder = decoder = Decoder(plan)
        clocks.add("dispatch", dispatch := Dispatch(plan), "dispatch")
        m.submodules.status = status = Status(plan.config)
        engines: dict[str, Any] = {name: cast(Any, ENGINE_TYPES[name])(plan) for name in ENGINES}
        array, load, store = engines["array"], engines["load"], engines["store"]
        softmax, vector, scalar = engines["softmax"], engines["vector"], engines["scalar"]
        for name, engine in engines.items():
            clocks.add(name, engine, name)
            wiring.connect(m, getattr(dispatch, name), engine.command)
        loads, results = (
            write_pair(m, name, port) if plan.config.is_fast else [port]
            for name, port in (("loads", load.local), ("results", vector.result))
        )
        # The array's ports come first, since a cycle that it loses is never made up. Nor is one of the bus's.
        stores, scales = _ports(store, store.reads), _ports(vector, vector.tmem_writes)[1:]
        reads = [*_ports(array, array.tmem_reads), *stores, softmax.scores, *_ports(vector, vector.tmem_reads)]
        writes = [array.d, softmax.p, softmax.state, *results, *scales, *loads]
        memory_events = attach(
            m,
            clocks,
            plan,
            tmem={"reads": [*reads, scalar.source], "writes": [*writes, scalar.target]},
            smem={"reads": [array.b, *stores, scalar.source], "writes": [*loads, scalar.target]},
        )
        ordered = optional_relay(m, "ordered", sequencer.o)
        for source, sink in (
            (wiring.flipped(self.s_axil), control.bus),
            (requests.o, sequencer.i),
            (ordered, decoder.i),
            (decoder.o, dispatch.i),
            (dispatch.refusal, status.refusal),
            (load.error, status.load_error),
            (store.error, status.store_error),
        ):
            wiring.connect(m, source, sink)
        for bus in (load.bus, store.bus):
            _drive(m, self.m_axi, bus)
        with m.If(sequencer.fetching):  # No copy is under way then, so the load engine takes no beat.
            _drive(m, self.m_axi, sequencer.bus)
        m.d.comb += [each.attributes.eq(control.attributes) for each in (load, store, sequencer)]

        # What the bus has already handed over goes before the instruction port.
        from_bus, to_port = control.request.valid, scalar.answer.p.origin == Origin.PORT
        route(m, scalar.answer, (self.o, to_port), (control.answer, ~to_port))
        just_taken = Signal()  # A request takes two cycles to show at its queue's output.
        m.d.sync += just_taken.eq(fires(requests.i))
        in_front = Cat(from_bus, just_taken, requests.o.valid, sequencer.busy)
        at_work_behind = Cat(ordered.valid, decoder.busy, dispatch.occupied, ~status.settled)
        m.d.comb += [
            requests.i.valid.eq(from_bus | self.i.valid),
            requests.i.payload.eq(Mux(from_bus, control.request.payload, self.i.payload)),
            control.request.ready.eq(requests.i.ready),
            self.i.ready.eq(requests.i.ready & ~from_bus),
            self.o.p.data.eq(scalar.answer.p.data),
            control.answer.payload.eq(scalar.answer.payload),
            control.passed.eq(dispatch.passed),
            control.status.eq(Cat(self.busy, status.faulted, sequencer.has_ended)),
            control.setting.eq(decoder.setting),
            decoder.setting_index.eq(control.index),
            decoder.phase.eq(sequencer.phase),
            dispatch.in_job.eq(sequencer.phase.in_job),
            status.in_job.eq(sequencer.phase.in_job),
            status.job_fault.eq(sequencer.fault),
            sequencer.instruction_fault.eq(status.fault_in_job),
            sequencer.drained.eq(~at_work_behind.any()),
            sequencer.stop.eq(control.actions.stop_job),
            sequencer.acknowledge.eq(control.actions.acknowledge_job),
            control.value.eq(status.values[0]),
            dispatch.value.eq(status.values[1]),
            dispatch.done.eq(Cat(engine.done for engine in engines.values())),
            dispatch.settled.eq(status.settled),
            scalar.settled.eq(status.settled),
            status.indices.eq(Cat(control.index, dispatch.index)),
            status.clear.eq(control.actions.clear_fault | dispatch.clear),
            status.zero.eq(control.actions.zero_counters),
            self.irq.eq(status.faulted | (sequencer.has_ended & control.interrupts)),
            self.busy.eq(Cat(in_front, at_work_behind, scalar.answer.valid).any()),
        ]
        if plan.config.clock_gates:
            _gate_clocks(clocks, engines, dispatch, self.busy)
            m.d.comb += array.scan_enable.eq(self.scan_enable)
        at_work: dict[str, Value] = dict(zip(ENGINES, dispatch.under_way, strict=True))
        at_work |= {"array": array.working, "scalar": scalar.command.valid}
        m.d.sync += self.activity.eq(Cat(at_work[name] for name in ACTIVITY))
        assign(
            m,
            status.events,
            cycles=1,
            instructions=dispatch.goes,
            **{f"{name}_busy": busy for name, busy in at_work.items()},
            **_why_idle(m, array.working, dispatch),
            queue_full=dispatch.queue_full,
            **memory_events,
            bus_read_wait=load.waiting,
            bus_write_wait=store.waiting,
            w4_submatrices=array.expands,
        )


def _gate_clocks(clocks: Clocks, engines: dict[str, Any], dispatch: Dispatch, busy: Value) -> None:
    """An engine's clock runs from the cycle in which it may start, so no instruction waits for it to wake."""
    has_work = {name: engines[name].command.valid | dispatch.under_way[n] for n, name in enumerate(ENGINES)}
    offers = {"load": engines["load"].error, "store": engines["store"].error, "scalar": engines["scalar"].answer}
    for name, wanted in has_work.items():
        clocks.run(name, wanted | offers[name].valid if name in offers else wanted)
    clocks.run("memories", Cat(has_work.values()).any(), cycles_after=CYCLES_TO_SETTLE)
    clocks.run("dispatch", busy, cycles_after=CYCLES_TO_SETTLE)


def _ports(engine: Any, names: Iterable[str]) -> list[Any]:
    return [getattr(engine, name) for name in names]


def _drive(m: Module, port: Any, manager: Any) -> None:
    for name, member in manager.signature.members.items():
        inner, outer = getattr(manager, name), getattr(port, name)
        m.d.comb += outer.eq(inner) if member.flow == Out else inner.eq(outer)


def _why_idle(m: Module, working: Value, dispatch: Dispatch) -> dict[str, Value]:
    """Exactly one cause for each cycle in which the array does not work."""
    blockers = dispatch.array_waits_for
    causes = {f"array_after_{name}": blockers[n] & ~blockers[:n].any() for n, name in enumerate(ENGINES)}
    causes["array_operands"] = dispatch.occupied[0] & ~blockers.any()
    causes["array_no_work"] = ~dispatch.occupied[0] & ~blockers.any()
    return {name: named(m, name, cause & ~working) for name, cause in causes.items()}
