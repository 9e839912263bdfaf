"""A job's place among the host's requests, from `run_job` to the end of its chain."""

import enum
from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile import jobs
from bwgmma.model.tile.constants import FRAGMENT_SIZE, Fault, log2
from bwgmma.model.tile.isa import INSTRUCTIONS
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.streams import fires
from bwgmma.rtl.tile.dma.axi import ATTRIBUTES, AXI_READ
from bwgmma.rtl.tile.frontend.decoder import REQUEST
from bwgmma.rtl.tile.frontend.status import INSTRUCTION_FAULT, JOB_FAULT
from bwgmma.rtl.tile.plan import JOB_PHASE, Origin
from bwgmma.rtl.tile.sequencer.core import JOB, SequencerCore
from bwgmma.rtl.tile.sequencer.fetch import JobFetch


class Rank(enum.IntEnum):
    """Faults are heard of out of order. One of a higher rank lies earlier in the program, and so takes the record."""

    NONE = 0
    IN_CORE = 1
    IN_DECODER = 2
    ON_BUS = 3


class Sequencer(Block):
    """Passes requests from `i` to `o`. After a `run_job` it passes none, and `o` has the job's instructions.

    Each job starts and ends with the tile `drained`. So its fetch has the read channel to itself, a fault belongs
    either to the host or to the job, and a job sees all that the one before it wrote.
    """

    i: stream.Interface
    o: stream.Interface
    bus: Any
    attributes: data.View
    drained: Signal
    instruction_fault: data.View
    stop: Signal
    acknowledge: Signal
    phase: data.View
    fetching: Signal
    busy: Signal
    has_ended: Signal
    fault: data.View

    def __init__(self) -> None:
        super().__init__(
            {
                "i": In(stream.Signature(REQUEST)),
                "o": Out(stream.Signature(REQUEST)),
                "bus": Out(wiring.Signature(AXI_READ)),
                "attributes": In(ATTRIBUTES),
                "instruction_fault": In(INSTRUCTION_FAULT),
                **{name: In(1) for name in ("drained", "stop", "acknowledge")},
                **{name: Out(1) for name in ("fetching", "busy", "has_ended")},
                "phase": Out(JOB_PHASE),
                "fault": Out(JOB_FAULT),
            }
        )

    def build(self, m: Module) -> None:
        m.submodules.core = core = SequencerCore()
        m.submodules.fetch = fetch = JobFetch()
        wiring.connect(m, fetch.bus, wiring.flipped(self.bus))
        job = Signal(JOB, reset_less=True)
        rank = Signal(range(len(Rank)))
        failed, run_job = named(m, "failed", rank != Rank.NONE), INSTRUCTIONS["run_job"]
        # Once one has failed, jobs are passed over until the host has seen that: they may need its results.
        accepts = fires(self.i) & ((self.i.p.word & run_job.fixed) == run_job.bits) & ~failed
        queued, checking, starting, running, goes_on = (
            Signal(name=name) for name in ("queued", "checking", "starting", "running", "goes_on")
        )
        quiet = Signal()
        m.d.sync += quiet.eq(self.drained & ~self.o.valid & ~fetch.busy & ~starting)
        at_rest = named(m, "at_rest", running & quiet & ~core.o.valid)
        m.d.sync += goes_on.eq(core.next_job.sizes.any())
        was_ended = Signal()  # `goes_on` is a cycle behind.
        m.d.sync += was_ended.eq(core.ended)
        chains = named(m, "chains", at_rest & ~failed & was_ended & goes_on)
        leaves = named(m, "leaves", at_rest & (failed | (was_ended & ~goes_on)))
        m.d.sync += [
            queued.eq(accepts | (queued & ~quiet)),
            checking.eq((queued & quiet) | chains),
            starting.eq(checking),
            running.eq(starting | (running & ~chains & ~leaves)),
            self.phase.in_job.eq((queued & quiet) | (self.phase.in_job & ~leaves)),
            self.busy.eq(accepts | (self.busy & ~leaves)),
            self.has_ended.eq(leaves | (self.has_ended & ~self.acknowledge)),
        ]
        with m.If(~self.busy & ~failed):
            m.d.sync += job.eq(Cat(self.i.p.rs1, self.i.p.rs2[:32], self.i.p.rd))
        with m.Elif(chains):
            m.d.sync += job.eq(core.next_job)
        m.d.comb += [
            self.phase.begins.eq(starting),
            self.phase.ends.eq(leaves),
            self.fetching.eq(fetch.busy),
            fetch.job.eq(job),
            fetch.attributes.eq(self.attributes),
            fetch.start.eq(starting & ~failed),
            core.fill.eq(fetch.fill),
            core.restart.eq(checking | starting),
            core.halt.eq(~running | failed),
        ]
        self._choose_requests(m, core.o)

        heard, in_core = self.instruction_fault, Signal.like(core.fault, name="in_core")
        m.d.sync += in_core.eq(core.fault)
        heard_place = heard.word[jobs.PLACE.start : jobs.PLACE.stop]
        refused = named(m, "refused", _fault_in(job))
        self._record(
            m,
            rank,
            (Rank.ON_BUS, fetch.failed, Fault.BUS, 0),
            (Rank.ON_BUS, heard.cause == Fault.BUS, Fault.BUS, heard_place),
            (Rank.IN_DECODER, heard.cause != Fault.NONE, heard.cause, heard_place),
            (Rank.IN_CORE, checking & (refused != Fault.NONE), refused, 0),
            (Rank.IN_CORE, in_core != Fault.NONE, in_core, core.place),
            (Rank.IN_CORE, self.stop & self.busy, jobs.STOPPED, Mux(running, core.place, 0)),
        )
        m.d.comb += self.fault.job_fault_record.eq(Mux(failed, job.record, 0))

    def _choose_requests(self, m: Module, issued: stream.Interface) -> None:
        m.d.comb += [
            self.o.valid.eq(Mux(self.busy, issued.valid, self.i.valid)),
            self.o.payload.eq(self.i.payload),
            self.i.ready.eq(self.o.ready & ~self.busy),
            issued.ready.eq(self.o.ready),
        ]
        with m.If(self.busy):
            m.d.comb += [self.o.p[name][:32].eq(issued.p[name]) for name in ("word", "rs1", "rs2", "rd")]
            m.d.comb += self.o.p.origin.eq(Origin.PORT)

    def _record(self, m: Module, rank: Signal, *causes: tuple[Rank, Value, Any, Any]) -> None:
        cause, place = (
            Signal.like(self.fault.job_fault, name="cause"),
            Signal.like(self.fault.job_fault_place, name="at"),
        )
        m.d.comb += [self.fault.job_fault.eq(cause), self.fault.job_fault_place.eq(place)]
        with m.If(self.acknowledge & ~self.busy):
            m.d.sync += Cat(rank, cause, place).eq(0)
        for own_rank, happens, own_cause, own_place in causes:
            with m.Elif(happens & (rank < own_rank)):
                m.d.sync += [rank.eq(own_rank), cause.eq(own_cause), place.eq(own_place)]


def _fault_in(job: data.View) -> Value:
    counts = ((job.sizes[:16], jobs.MOST_RECORD_FRAGMENTS), (job.sizes[16:], jobs.MOST_PROGRAM_FRAGMENTS))
    is_bad_size = Cat((count == 0) | (count > most) for count, most in counts).any()
    is_misaligned = (job.record | job.program)[:FRAGMENT_SIZE].any()
    page = log2(4 * jobs.PROGRAM_WORDS)
    is_too_high = Cat(each[page:] >= Const(jobs.JOB_LIMIT >> page) for each in (job.record, job.program)).any()
    return Mux(
        is_bad_size, Fault.VALUE, Mux(is_misaligned, Fault.MISALIGNED, Mux(is_too_high, Fault.RANGE, Fault.NONE))
    )
