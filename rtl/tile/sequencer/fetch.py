"""Brings a job's record and then its program from global memory."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile import jobs
from bwgmma.model.tile.constants import FRAGMENT_SIZE, log2
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named, word_at
from bwgmma.rtl.lib.streams import assign, fires, fork
from bwgmma.rtl.tile.dma.axi import ATTRIBUTES, AXI_READ
from bwgmma.rtl.tile.dma.bursts import ROWS, address_channel, bursts_of
from bwgmma.rtl.tile.sequencer.core import FILL, JOB, WORD_BITS


class JobFetch(Block):
    """`job` must be sound, and stand still from `start` until `busy` falls. An error cuts no burst short."""

    bus: Any
    attributes: data.View
    job: data.View
    start: Signal
    busy: Signal
    failed: Signal
    fill: data.View

    def __init__(self) -> None:
        inputs = {"attributes": In(ATTRIBUTES), "job": In(JOB), "start": In(1)}
        super().__init__(
            {"bus": Out(wiring.Signature(AXI_READ)), **inputs, "busy": Out(1), "failed": Out(1), "fill": Out(FILL)}
        )

    def build(self, m: Module) -> None:
        bus, job = self.bus, self.job
        last_of_record = named(m, "last_of_record", (job.sizes - 1)[: log2(jobs.MOST_RECORD_FRAGMENTS)])
        last_of_program = named(m, "last_of_program", (job.sizes[16:] - 1)[: log2(jobs.MOST_PROGRAM_FRAGMENTS)])

        unasked = Signal(2)  # The record, then the program.
        command = Signal(data.StructLayout(ROWS))
        address = Mux(unasked[0], job.record, job.program)[FRAGMENT_SIZE:]
        length = Mux(unasked[0], last_of_record, last_of_program)
        assign(m, command, global_address=address, last_fragment=length, long_bursts=1)
        rows, bursts = bursts_of(m, command)
        fork(m, bursts, address_channel(m, bus, "ar", bursts.payload, self.attributes))
        m.d.comb += rows.valid.eq(unasked.any())
        with m.If(self.start):
            m.d.sync += unasked.eq(-1)
        with m.Elif(fires(rows)):
            m.d.sync += unasked.eq(Cat(0, unasked[0]))

        # A beat of the record stays on the bus while its words go to the registers, one a cycle.
        register, loaded = (
            Signal.like(self.fill.register, name="register"),
            Signal.like(self.fill.loaded, name="loaded"),
        )
        in_record = Signal()
        in_program = Signal()
        is_complete = Signal()
        writes_register, writes_program = in_record & bus.rvalid, in_program & bus.rvalid
        ends_beat = register[:WORD_BITS].all()
        m.d.comb += [
            bus.rready.eq(in_program | (in_record & ends_beat)),
            self.busy.eq(in_record | in_program),
            self.failed.eq(self.busy & bus.rvalid & bus.rresp[1]),
        ]
        with m.If(self.start):
            m.d.sync += [in_record.eq(1), Cat(register, loaded, is_complete).eq(0)]
        with m.Elif(writes_register):
            m.d.sync += register.eq(register + 1)
            with m.If(ends_beat & (register[WORD_BITS:] == last_of_record)):
                m.d.sync += [in_record.eq(0), in_program.eq(1)]
        with m.Elif(writes_program):
            m.d.sync += loaded.eq(loaded + 1)
            with m.If(loaded == last_of_program):
                m.d.sync += [in_program.eq(0), is_complete.eq(1)]
        assign(
            m,
            self.fill,
            writes_register=writes_register,
            register=register,
            word=word_at(register[:WORD_BITS], bus.rdata, 32),
            writes_program=writes_program,
            fragment=bus.rdata,
            loaded=loaded,
            is_complete=is_complete,
        )
