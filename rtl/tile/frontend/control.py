"""The AXI4-Lite subordinate: SMEM, the registers, and the window through which any CPU can issue instructions."""

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile import registers
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.isa import INSTRUCTIONS, LANES, SETTINGS, SMEM_BASE
from bwgmma.model.tile.registers import OFFSET_BITS, REGISTER_BASE, REGISTERS
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named, one_hot_select
from bwgmma.rtl.lib.slices import optional_register
from bwgmma.rtl.lib.streams import assign, fires, stream_of
from bwgmma.rtl.tile.dma.axi import ATTRIBUTES, AXI_LITE, OKAY, SLVERR
from bwgmma.rtl.tile.frontend.decoder import REQUEST
from bwgmma.rtl.tile.frontend.status import INDEX_BITS
from bwgmma.rtl.tile.memory.banks import FRAGMENT_BITS
from bwgmma.rtl.tile.plan import Origin

ANSWER = stream_of({"data": FRAGMENT_BITS, "origin": 2})
ACTIONS = data.StructLayout(dict(REGISTERS["control"].fields))
SETTING_REGISTERS = [f"setting_{name}" for name in SETTINGS]


class Control(Block):
    """One read and one write at a time. `request` is valid from the cycle after the bus has handed it over.

    `passed` pulses as an instruction from the window is dispatched without owing an answer.
    """

    bus: Any
    request: stream.Interface
    answer: stream.Interface
    passed: Signal
    status: Signal
    index: Signal
    value: Signal
    setting: Signal
    actions: data.View
    interrupts: Signal
    attributes: data.View

    def __init__(self, config: TileConfig) -> None:
        self._smem_bytes = config.smem_bytes
        super().__init__(
            {
                "bus": In(wiring.Signature(AXI_LITE)),
                "request": Out(stream.Signature(REQUEST)),
                "answer": In(ANSWER),
                "passed": In(1),
                "status": In(REGISTERS["status"].bits),
                "index": Out(INDEX_BITS),
                "value": In(32),
                "setting": In(32),
                "actions": Out(ACTIONS),
                "interrupts": Out(1),
                "attributes": Out(ATTRIBUTES),
            }
        )

    def build(self, m: Module) -> None:
        stored = {
            name: Signal(REGISTERS[name].bits, name=f"register_{name}", init=value)
            for name, value in registers.STORED.items()
        }
        m.d.comb += [self.interrupts.eq(stored["interrupts"]), self.attributes.eq(stored["axi_attributes"])]
        answer = Signal(FRAGMENT_BITS)
        # Instructions from the window that may yet answer. The tile's queues hold fewer than 64.
        unanswered = Signal(6)
        answered = named(m, "answered", self.answer.valid & (self.answer.p.origin == Origin.WINDOW))
        with m.If(answered):
            m.d.sync += answer.eq(self.answer.p.data)
        issued = fires(self.request) & (self.request.p.origin == Origin.WINDOW)
        m.d.sync += unanswered.eq(unanswered + issued - answered - self.passed)
        m.d.comb += self.answer.ready.eq(1)

        writes = self._write(m, stored)
        readable: dict[str, Value] = {**stored, "status": self.status, "settings": self.setting}
        readable |= {f"answer_{lane}": answer.word_select(lane, 32) for lane in range(LANES)}
        self._read(m, readable, answer_is_due=unanswered.any() | writes, may_request=~writes)

    def _capture(
        self, m: Module, channel: str, fields: dict[str, Value], when: Value, release: Value
    ) -> tuple[Any, Signal]:
        layout = data.StructLayout({name: len(value) for name, value in fields.items()})
        held, full = Signal(layout, name=f"{channel}_held", reset_less=True), Signal(name=f"{channel}_full")
        ready, valid = (getattr(self.bus, channel + name) for name in ("ready", "valid"))
        m.d.comb += ready.eq(~full & when)
        with m.If(~full):
            m.d.sync += held.eq(Cat(fields.values()))
        m.d.sync += full.eq((full & ~release) | (valid & ready))
        return held, full

    def _decoded(self, address: Value, access: str) -> dict[str, Value]:
        """What an address stands for: SMEM, or one of the registers that allow the access."""
        offset = address[2:OFFSET_BITS].shift_left(2)
        hits = {name: offset == registers.address_of(name) for name in _allowing(access)}
        if access == "r":  # The decoder picks among the settings.
            hits["settings"] = Cat(hits.pop(name) for name in SETTING_REGISTERS).any()
        return {"offset": offset, "in_smem": offset < REGISTER_BASE, "is_backed": offset < self._smem_bytes, **hits}

    def _write(self, m: Module, stored: dict[str, Signal]) -> Value:
        """Returns whether a write offers a request."""
        bus, finished = self.bus, Signal(name="write_finished")
        # AXI lets address and data come in either order, so each has a register of its own.
        target, has_address = self._capture(m, "aw", self._decoded(bus.awaddr, "w"), ~bus.bvalid, finished)
        word = {"value": bus.wdata, "strobes": bus.wstrb, "is_whole": bus.wstrb.all()}
        held, has_data = self._capture(m, "w", word, ~bus.bvalid, finished)
        offset, in_smem, value, strobes = target.offset, target.in_smem, held.value, held.strobes
        present = named(m, "write_present", has_address & has_data)
        hits = {name: named(m, f"writes_{name}", present & held.is_whole & target[name]) for name in _allowing("w")}
        requests = named(m, "write_requests", (present & in_smem) | hits["instruction"] | hits["job_start"])
        m.d.comb += finished.eq(present & (~requests | self.request.ready))
        with m.If(requests):
            m.d.comb += self.request.valid.eq(1)
            with m.If(in_smem):
                assign(m, self.request.p, origin=Origin.BUS_WRITE, rs1=SMEM_BASE | offset, mask=strobes, rs2=value)
            with m.Elif(target.job_start):
                job = {"rs1": stored["job_record"], "rs2": stored["job_program"], "rd": value}
                assign(m, self.request.p, origin=Origin.WINDOW, word=INSTRUCTIONS["run_job"].bits, **job)
            with m.Else():
                rs2 = Cat(stored[f"rs2_{lane}"] for lane in range(LANES))
                assign(
                    m,
                    self.request.p,
                    origin=Origin.WINDOW,
                    word=value,
                    rs2=rs2,
                    **{name: stored[name] for name in ("mask", "rs1", "rd")},
                )
        for name, register in stored.items():
            with m.If(hits[name]):
                m.d.sync += register.eq(value)
        m.d.comb += self.actions.eq(Mux(hits["control"], value, 0))
        with m.If(finished):
            exists = target.is_backed | Cat(hits.values()).any()
            m.d.sync += [bus.bvalid.eq(1), bus.bresp.eq(Mux(exists, OKAY, SLVERR))]
        with m.Elif(bus.bready):
            m.d.sync += bus.bvalid.eq(0)
        return requests

    def _read(self, m: Module, readable: dict[str, Value], answer_is_due: Value, may_request: Value) -> None:
        bus = self.bus
        finished = Signal(name="read_finished")
        requested = Signal()
        target, present = self._capture(m, "ar", self._decoded(bus.araddr, "r"), ~bus.rvalid, finished)
        offset, in_smem = target.offset, target.in_smem
        requests = named(m, "read_requests", present & in_smem & ~requested & may_request)
        with m.If(requests):
            m.d.comb += self.request.valid.eq(1)
            assign(m, self.request.p, origin=Origin.BUS_READ, rs1=SMEM_BASE | offset)
        m.d.sync += requested.eq((requested | (requests & self.request.ready)) & ~finished)

        present &= optional_register(m, "read_present", present)  # The status takes as long to answer.
        hits = {name: target[name] for name in (*_allowing("r"), "settings") if name not in SETTING_REGISTERS}
        in_status = Cat(hit for name, hit in hits.items() if name not in readable).any()
        waits = answer_is_due & Cat(hit for name, hit in hits.items() if name.startswith("answer")).any()
        arrived = self.answer.valid & (self.answer.p.origin == Origin.BUS_READ)
        m.d.comb += [self.index.eq(offset[2:]), finished.eq(present & Mux(in_smem, arrived, ~waits))]
        cases = [
            (in_smem, self.answer.p.data[:32]),
            (in_status, self.value),
            *((hits[name], value) for name, value in readable.items()),
        ]
        with m.If(finished):
            exists = target.is_backed | Cat(hits.values()).any()
            m.d.sync += [bus.rvalid.eq(1), bus.rdata.eq(one_hot_select(cases)), bus.rresp.eq(Mux(exists, OKAY, SLVERR))]
        with m.Elif(bus.rready):
            m.d.sync += bus.rvalid.eq(0)


def _allowing(access: str) -> list[str]:
    return [name for name, each in REGISTERS.items() if access in each.access]
