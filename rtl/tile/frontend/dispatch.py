"""From checked commands to the engines' queues, in order; and from there to the engines, when it is safe."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile.isa import LANES, Fault
from bwgmma.model.tile.registers import ENGINES
from bwgmma.rtl.lib.adder import one_cycle_sum
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.slices import optional_register, paced
from bwgmma.rtl.lib.streams import assign, fires, short_queue, stream_of
from bwgmma.rtl.tile.engines import ENGINE_TYPES
from bwgmma.rtl.tile.engines.scalar import ScalarOp
from bwgmma.rtl.tile.frontend.decoder import decoded_layout
from bwgmma.rtl.tile.frontend.scoreboard import Scoreboard
from bwgmma.rtl.tile.frontend.status import INDEX_BITS
from bwgmma.rtl.tile.plan import FAULT_INFO, Origin, Plan

SCALAR = ENGINES.index("scalar")
WATCHED = ("under_way", "occupied", "array_waits_for")


class Dispatch(Block):
    """A faulted instruction goes to `refusal`, and to the scalar engine if it owes an answer.

    `read_register` and `clear_fault` are carried out here, once everything before them is over.
    """

    i: stream.Interface
    refusal: stream.Interface
    done: Signal
    settled: Signal
    in_job: Signal
    index: Signal
    value: Signal
    clear: Signal
    goes: Signal
    passed: Signal
    queue_full: Signal
    under_way: Signal
    occupied: Signal
    array_waits_for: Signal

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        super().__init__(
            {
                "i": In(stream.Signature(decoded_layout(plan))),
                **{engine: Out(stream.Signature(kind.command_layout(plan))) for engine, kind in ENGINE_TYPES.items()},
                "refusal": Out(stream_of({"cause": 3, "fault_info": FAULT_INFO})),
                "done": In(len(ENGINES)),
                "settled": In(1),
                "in_job": In(1),
                "index": Out(INDEX_BITS),
                "value": In(32),
                **{name: Out(1) for name in ("clear", "goes", "passed", "queue_full")},
                **{name: Out(len(ENGINES)) for name in WATCHED},
            }
        )

    def build(self, m: Module) -> None:
        given, plan = self.i.payload, self._plan
        m.submodules.scoreboard = board = Scoreboard(plan)
        job_has_failed = Signal()  # Its later instructions are already in the decoder, and must do nothing.
        refused = named(m, "refused", (given.fault != Fault.NONE) | job_has_failed)
        engines = named(m, "engines", Mux(refused, given.scalar.answers << SCALAR, given.engines))
        quiet = Signal()  # Nothing is under way, and the status has heard of every fault.
        count = Signal(32)
        # Dispatch is in order, so one full queue holds up all later instructions.
        fits = named(m, "fits", (engines & ~board.has_room) == 0)
        may_go = named(m, "may_go", ~self.i.valid | (fits & (quiet | ~(given.read_register | given.clear_fault))))
        due = paced(m, "due", self.i, may_go)
        goes = named(m, "goes", fires(due))
        refused, engines = optional_register(m, "refused", refused), optional_register(m, "engines", engines)
        m.d.sync += quiet.eq(~board.occupied.any() & self.settled & ~goes)
        with m.If(self.goes):
            m.d.sync += count.eq(one_cycle_sum(m, "next_count", count, Const(0, len(count)), Const(1)))
        m.d.sync += job_has_failed.eq(self.in_job & (job_has_failed | (goes & refused)))
        fault_info = Cat(given.word, count)
        assign(m, self.refusal.p, cause=given.fault, fault_info=fault_info)
        m.d.comb += [
            due.ready.eq(~due.valid | self.refusal.ready | ~refused),
            self.refusal.valid.eq(due.valid & refused),
            self.goes.eq(goes & ~self.in_job),
            self.clear.eq(goes & given.clear_fault),
            self.passed.eq(goes & (given.scalar.origin == Origin.WINDOW) & ~given.scalar.answers),
            self.queue_full.eq(self.i.valid & ~fits),
            self.index.eq(given.scalar.data[2:]),
            board.add.eq(Mux(goes, engines, 0)),
            board.multiplies.eq(given.engines[ENGINES.index("array")]),
            board.footprint.eq(given.footprint),
            board.waits.eq(given.waits),
            board.done.eq(self.done),
            *(getattr(self, name).eq(getattr(board, name)) for name in WATCHED),
        ]
        for n, engine in enumerate(ENGINES):
            layout = ENGINE_TYPES[engine].command_layout(plan)
            m.submodules[f"{engine}_queue"] = queue = short_queue()(layout, ENGINE_TYPES[engine].depth(plan))
            started = paced(m, f"{engine}_started", queue.o, board.may_start[n])
            wiring.connect(m, started, wiring.flipped(getattr(self, engine)))
            m.d.comb += [
                queue.i.valid.eq(board.add[n]),
                queue.i.payload.eq(self._scalar_command(m, refused) if n == SCALAR else given.command),
                board.start[n].eq(fires(started)),
            ]
            if "fault_info" in layout.members:
                m.d.comb += queue.i.p.fault_info.eq(fault_info)

    def _scalar_command(self, m: Module, refused: Any) -> data.View:
        given = self.i.payload
        command = named(m, "scalar_command", given.scalar)
        with m.If(refused):
            assign(m, command, op=ScalarOp.NOTHING, data=-1)
        with m.Elif(given.read_register):
            m.d.comb += command.data.eq(self.value.replicate(LANES))
        return command
