"""From a request to a checked command. What is checked comes from the instructions' records."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from amaranth.hdl import Cat, Const, Module, Mux, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.formats import FP16
from bwgmma.model.tile.constants import FRAGMENT_SIZE, SMEM_BASE, Fault
from bwgmma.model.tile.effects import Access
from bwgmma.model.tile.isa import INSTRUCTIONS, SETTINGS, Instruction
from bwgmma.model.tile.registers import ENGINES
from bwgmma.rtl.lib.adder import split_multiply_add, split_product
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named, one_hot_select, resized
from bwgmma.rtl.lib.paced_pipeline import PacedPipeline
from bwgmma.rtl.lib.pipeline import Held, StreamPipeline
from bwgmma.rtl.lib.slices import optional_register
from bwgmma.rtl.lib.streams import assign
from bwgmma.rtl.lib.style import optional_stages
from bwgmma.rtl.tile.engines import ENGINE_TYPES
from bwgmma.rtl.tile.frontend import settings
from bwgmma.rtl.tile.frontend.operands import Wires
from bwgmma.rtl.tile.plan import COUNT_BITS, GLOBAL_BITS, JOB_PHASE, OPERANDS, Origin, Plan, overlap

REQUEST = data.StructLayout({**OPERANDS, "origin": 2})
PASSED_ON = ("read_register", "clear_fault")
LINGERING = range(3, 5)
Faults = dict[Fault, list[Held]]
Part = TypeVar("Part", bound=Hashable)


def decoded_layout(plan: Plan) -> data.StructLayout:
    """`command` is for the engine that is not the scalar one, if there is such a one."""
    layouts = {name: kind.command_layout(plan) for name, kind in ENGINE_TYPES.items()}
    return data.StructLayout(
        {
            "engines": len(ENGINES),
            "command": max(layout.size for engine, layout in layouts.items() if engine != "scalar"),
            "scalar": layouts["scalar"],
            "footprint": plan.footprint,
            "fault": 3,
            "word": 32,
            "waits": 1,
            **dict.fromkeys(PASSED_ON, 1),
        }
    )


class Touched(NamedTuple):
    """The destination and then the sources, each as a start and a size; and a copy's global rows."""

    spans: list[Held]
    may_be_destination: Held
    transfer: dict[str, Held]
    has_transfer: Held


class Decoder(Block):
    """Five stages: match the word; apply its record; find each span's end; compare the spans; pick the fault.

    Settings are read and written in the second alone, so each instruction sees those set before it, with no bypass.
    On an FPGA dispatch takes three cycles, so a request has the last three stages to itself. That spares a quarter
    of the registers, at the place where a board's wires are densest.
    """

    latency = 5
    i: stream.Interface
    o: stream.Interface
    busy: Any
    phase: data.View
    setting_index: Any
    setting: Any

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        super().__init__(
            {"i": In(stream.Signature(REQUEST)), "o": Out(stream.Signature(decoded_layout(plan))), "busy": Out(1)}
            | {"phase": In(JOB_PHASE), "setting_index": In(range(len(SETTINGS))), "setting": Out(32)}
        )

    def build(self, m: Module) -> None:
        pipe = PacedPipeline(m, self.i, self.o, LINGERING) if optional_stages() else StreamPipeline(m, self.i, self.o)
        occupied = []
        faults: Faults = defaultdict(list)

        def cut() -> None:
            pipe.cut()
            occupied.append(pipe.valid.now)

        x = self._match(pipe, cut, faults)
        self._check(pipe, x, faults)
        passed, touched = self._commands(pipe, x), self._touched(pipe, x)
        has_half_c = pipe.hold("has_half_c", x.is_format("c_format", [FP16]))
        cut()
        ranges, finish_global_end = self._find_ends(pipe, touched, faults)
        cut()
        global_end = pipe.hold("global_end", Mux(touched.has_transfer.now, finish_global_end(), 0))
        self._compare(pipe, ranges, touched, faults)
        cut()
        fault = pipe.hold("fault", _first_fault(faults, global_end.now > SMEM_BASE >> FRAGMENT_SIZE))
        cut()

        transfer = touched.transfer["global_address"].now, global_end.now[:GLOBAL_BITS]
        footprint = Cat(*(each.now for each in ranges), *transfer, has_half_c.now)
        assign(m, self.o.p, fault=fault.now, footprint=footprint, **{name: each.now for name, each in passed.items()})
        m.d.comb += self.busy.eq(Cat(occupied).any())
        pipe.finish(self.latency)

    def _match(self, pipe: StreamPipeline, cut: Callable[[], None], faults: Faults) -> Wires:
        """Stage 1, and the write to a setting in stage 2. An access to SMEM over the bus passes as an instruction."""
        m, registers, given = pipe.m, settings.setting_registers(self._plan.config), self.i.payload
        matches = {name: (given.word & each.fixed) == each.bits for name, each in INSTRUCTIONS.items()}
        for name in (name for name, each in INSTRUCTIONS.items() if not each.may_be_in_job):
            matches[name] &= ~self.phase.in_job
        matches["load_word"] |= given.origin == Origin.BUS_READ
        matches["store_word"] |= given.origin == Origin.BUS_WRITE
        ops = pipe.hold("op", data.StructLayout(dict.fromkeys(matches, 1))(Cat(matches.values())))
        accepted = pipe.hold(
            "accepted", Cat(settings.accepts(name, each, given.rs1) for name, each in registers.items())
        )
        request = pipe.hold("request", given)
        # The only size that takes a multiplier. It needs no setting, so it can start a stage early.
        shape = split_product(pipe, "shape", given.rd[16:][: COUNT_BITS + 1], given.rd[FRAGMENT_SIZE:16], block=4)
        cut()

        op = {name: ops.now[name] for name in INSTRUCTIONS}
        sets = named(m, "sets", Cat(op[f"set_{name}"] for name in SETTINGS))
        settings.update(m, registers, sets & accepted.now, request.now.rs1, pipe.valid.now & pipe.advance)
        hosts = settings.lend_to_jobs(m, registers, self.phase, self.setting_index)
        m.d.comb += self.setting.eq(optional_register(m, "setting", hosts))
        faults[Fault.ENCODING].append(pipe.hold("is_unknown", ~ops.now.as_value().any()))
        faults[Fault.VALUE].append(pipe.hold("is_bad_setting", (sets & ~accepted.now).any()))
        return Wires(m, self._plan, op, request.now, registers, shape.join())

    def _check(self, pipe: StreamPipeline, x: Wires, faults: Faults) -> None:
        failed = defaultdict(list)
        for check, chosen in _shared(x, lambda each: each.checks).items():
            failed[check.fault].append(chosen & check.fails(x))
        for fault, each in failed.items():
            faults[fault].append(pipe.hold(f"is_{fault.name.lower()}", Cat(each).any()))

    def _commands(self, pipe: StreamPipeline, x: Wires) -> dict[str, Held]:
        def having(test: Callable[[Instruction], object]) -> Value:
            return x.is_any(*(name for name, each in INSTRUCTIONS.items() if test(each)))

        choices = {
            name: [(chosen, _packed(kind.command_layout(self._plan), fields)) for chosen, fields in kind.commands(x)]
            for name, kind in ENGINE_TYPES.items()
        }
        # Even a request that the scalar engine has no part in says where it came from, and whether it owes an answer.
        owed = {"answers": having(lambda each: each.answers), "origin": x.request.origin}
        scalar = one_hot_select(choices.pop("scalar")) | _packed(ENGINE_TYPES["scalar"].command_layout(x.plan), owed)
        fields = {
            "engines": Cat(having(lambda each, engine=engine: engine in each.engines) for engine in ENGINES),
            "command": one_hot_select(each for group in choices.values() for each in group),
            "scalar": scalar,
            "word": x.request.word,
            "waits": having(lambda each: each.waits),
            **{name: x.op[name] for name in PASSED_ON},
        }
        return {name: pipe.hold(name, value) for name, value in fields.items()}

    def _touched(self, pipe: StreamPipeline, x: Wires) -> Touched:
        config = self._plan.config
        destinations = _shared(x, lambda each: filter(None, [each.destination]))
        sources = [
            _shared(x, lambda each, n=n: each.sources_in(config)[n : n + 1]) for n in range(self._plan.most_sources())
        ]
        spans = [self._span(pipe, "write", x, destinations)]
        spans += [self._span(pipe, f"read{n}", x, each) for n, each in enumerate(sources)]
        in_place = (Cat(chosen for one, chosen in each.items() if one.may_be_destination).any() for each in sources)
        return Touched(
            spans,
            pipe.hold("may_be_destination", Cat(in_place)),
            {name: pipe.hold(f"copy_{name}", value) for name, value in x.transfer().items()},
            pipe.hold("has_transfer", x.is_any(*(name for name, each in INSTRUCTIONS.items() if each.transfer))),
        )

    def _span(self, pipe: StreamPipeline, name: str, x: Wires, accesses: Mapping[Access, Value]) -> Held:
        """That of whichever instruction this is, or zeros. Choosing first lets all of them share the later stages."""
        bits, choices = self._plan.local_bits, []
        for access, chosen in accesses.items():
            address, size = x.address(access), Value.cast(access.size.fragments(x))
            outside = address.outside | size[bits:].any()
            span = Cat(resized(address.start, bits), resized(size, bits), address.misaligned, outside)
            choices.append((chosen & access.is_made(x), span))
        layout = data.StructLayout({"start": bits, "size": bits, "misaligned": 1, "outside": 1})
        return pipe.hold(name, layout(one_hot_select(choices)))

    def _find_ends(
        self, pipe: StreamPipeline, touched: Touched, faults: Faults
    ) -> tuple[list[Held], Callable[[], Value]]:
        """Stage 3. The end of a copy's last global row takes a multiplication, which the next stage finishes."""
        plan, spans = self._plan, [each.now for each in touched.spans]
        layout = plan.footprint["write"].shape
        ranges = [
            pipe.hold(f"range{n}", layout(Cat(span.start, (span.start + span.size)[: plan.local_bits + 1])))
            for n, span in enumerate(spans)
        ]
        faults[Fault.MISALIGNED].append(pipe.hold("misaligned", Cat(span.misaligned for span in spans).any()))
        faults[Fault.RANGE].append(pipe.hold("outside", Cat(span.outside for span in spans).any()))
        copy = {name: each.now for name, each in touched.transfer.items()}
        first_row_end = [copy["global_address"], copy["last_fragment"], Const(1)]
        return ranges, split_multiply_add(pipe, "extent", copy["stride"], copy["last_row"], first_row_end)

    def _compare(self, pipe: StreamPipeline, ranges: list[Held], touched: Touched, faults: Faults) -> None:
        """Stage 4 holds each source against the destination, and each end against its memory's."""
        plan, (write, *reads) = self._plan, (each.now for each in ranges)
        overlaps = (
            overlap(write, read) & ~(allowed & (write.start == read.start))
            for read, allowed in zip(reads, touched.may_be_destination.now, strict=True)
        )
        smem_end = 2 ** (plan.local_bits - 1) + 2**plan.smem_bits
        overruns = (Mux(each.start[-1], each.end > smem_end, each.end > 2**plan.tmem_bits) for each in (write, *reads))
        faults[Fault.OVERLAP].append(pipe.hold("overlaps", Cat(overlaps).any()))
        faults[Fault.RANGE].append(pipe.hold("too_long", Cat(overruns).any()))


def _shared(x: Wires, parts: Callable[[Instruction], Iterable[Part]]) -> dict[Part, Value]:
    """Each distinct part of the records, and whether this instruction has it. So a shared part is built once."""
    users = defaultdict(list)
    for name, instruction in INSTRUCTIONS.items():
        for part in parts(instruction):
            users[part].append(name)
    return {part: x.is_any(*names) for part, names in users.items()}


def _first_fault(faults: Faults, reaches_smem: Value) -> Value:
    found = {fault: Cat(each.now for each in causes).any() for fault, causes in faults.items()}
    found[Fault.RANGE] |= reaches_smem
    cause: Any = Fault.NONE
    for fault in sorted(found, reverse=True):
        cause = Mux(found[fault], fault, cause)
    return cause


def _packed(layout: data.StructLayout, fields: Mapping[str, Any]) -> Value:
    """Each field cut or extended to its width, and zeros for those that are not given."""
    assert fields.keys() <= layout.members.keys()
    return Cat(_fitted(fields.get(name, 0), each.width) for name, each in layout)


def _fitted(value: Any, width: int) -> Value:
    value = Value.cast(value)
    return Cat(value, value[-1].replicate(width))[:width] if value.shape().signed else resized(value, width)
