"""The read-only registers: the build, the earliest fault, and the counters."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile import registers
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.constants import log2
from bwgmma.model.tile.isa import Fault
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named, select
from bwgmma.rtl.lib.slices import optional_register
from bwgmma.rtl.lib.streams import assign, fires, stream_of
from bwgmma.rtl.tile.plan import FAULT_INFO

INDEX_BITS = log2(registers.READABLE_BY_INSTRUCTION // 4)
EVENTS = data.StructLayout(dict.fromkeys(registers.COUNTERS, 1) | dict.fromkeys(registers.ACCESSES, 5))
READERS = 2
INSTRUCTION_FAULT = data.StructLayout({"cause": 3, "word": 32})
JOB_FAULT = data.StructLayout({"job_fault": 4, "job_fault_record": 32, "job_fault_place": 11})


class Status(Block):
    """`refusal` brings faults in order. A bus error comes late, and takes the place of a younger fault.

    While `in_job`, each is shown on `fault_in_job` for a cycle instead.
    On an FPGA, a value follows its index by a cycle.
    """

    refusal: stream.Interface
    load_error: stream.Interface
    store_error: stream.Interface
    in_job: Signal
    fault_in_job: data.View
    job_fault: data.View
    clear: Signal
    zero: Signal
    events: data.View
    indices: Any
    values: Any
    faulted: Signal
    settled: Signal

    def __init__(self, config: TileConfig) -> None:
        self._config = config
        super().__init__(
            {
                "refusal": In(stream_of({"cause": 3, "fault_info": FAULT_INFO})),
                **{name: In(stream.Signature(FAULT_INFO)) for name in ("load_error", "store_error")},
                "in_job": In(1),
                "fault_in_job": Out(INSTRUCTION_FAULT),
                "job_fault": In(JOB_FAULT),
                "clear": In(1),
                "zero": In(1),
                "events": In(EVENTS),
                "indices": In(data.ArrayLayout(INDEX_BITS, READERS)),
                "values": Out(data.ArrayLayout(32, READERS)),
                "faulted": Out(1),
                "settled": Out(1),
            }
        )

    def build(self, m: Module) -> None:
        values: dict[str, Value] = {
            name: Const(value, 32) for name, value in registers.build_registers(self._config).items()
        }
        values |= self._earliest_fault(m) | {name: self.job_fault[name] for name in registers.JOB_FAULT}
        events = Signal(EVENTS)  # They come from all over the tile, so they get a cycle to arrive.
        m.d.sync += events.eq(self.events)
        for name in registers.COUNTERS:
            values[name] = counter = Signal(32, name=f"count_{name}")
            m.d.sync += counter.eq(Mux(self.zero, 0, counter + EVENTS(events)[name]))
        by_index = {registers.REGISTERS[name].offset // 4: value for name, value in values.items()}
        table = [by_index.get(n, Const(0)) for n in range(2**INDEX_BITS)]
        for n, (index, value) in enumerate(zip(self.indices, self.values, strict=True)):
            m.d.comb += value.eq(optional_register(m, f"value{n}", select(index, table)))

    def _earliest_fault(self, m: Module) -> dict[str, Value]:
        cause = Signal(3)
        word = Signal(32)
        index = Signal(32)
        load, store = self.load_error, self.store_error
        error = Signal(FAULT_INFO.size, reset_less=True)
        is_late = Signal()
        # Half of the comparison is made as the error is taken. Nothing changes the record in between.
        offered = FAULT_INFO(named(m, "offered", Mux(load.valid, load.payload, store.payload)))
        low_is_less = Signal(reset_less=True)
        m.d.comb += [
            self.faulted.eq(cause != Fault.NONE),
            self.settled.eq(~(load.valid | store.valid | is_late)),
            self.refusal.ready.eq(self.settled),
            load.ready.eq(~is_late),
            store.ready.eq(~is_late & ~load.valid),
        ]
        m.d.sync += [
            is_late.eq(fires(load) | fires(store)),
            error.eq(offered),
            low_is_less.eq(offered.index[:16] < index[:16]),
        ]
        is_older = (FAULT_INFO(error).index[16:] - index[16:] - low_is_less)[15]  # The indices wrap.
        vacant = named(m, "vacant", ~self.faulted | self.clear)
        heard = Mux(is_late, Fault.BUS, Mux(fires(self.refusal), self.refusal.p.cause, Fault.NONE))
        heard_word = Mux(is_late, FAULT_INFO(error).word, self.refusal.p.fault_info.word)
        assign(m, self.fault_in_job, cause=Mux(self.in_job, heard, Fault.NONE), word=heard_word)
        with m.If(is_late & ~self.in_job & (vacant | is_older)):
            m.d.sync += [cause.eq(Fault.BUS), Cat(word, index).eq(error)]
        with m.Elif(fires(self.refusal) & ~self.in_job & vacant):
            m.d.sync += [cause.eq(self.refusal.p.cause), Cat(word, index).eq(self.refusal.p.fault_info)]
        with m.Elif(self.clear):
            m.d.sync += Cat(cause, word, index).eq(0)
        return {"fault": cause, "fault_instruction": word, "fault_index": index}
