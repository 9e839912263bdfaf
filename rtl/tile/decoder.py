"""The front end: from a request to a checked command, one a cycle."""

from collections.abc import Callable, Sequence
from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile.isa import INSTRUCTIONS, SETTINGS, SMEM_BASE, Fault
from bwgmma.model.tile.registers import ENGINES
from bwgmma.rtl.adder import SplitSum, split_product
from bwgmma.rtl.block import Block
from bwgmma.rtl.logic import carry_save, named, one_hot_select, resized
from bwgmma.rtl.pipeline import Held, StreamPipeline
from bwgmma.rtl.streams import assign
from bwgmma.rtl.tile import settings
from bwgmma.rtl.tile.intents import Intent, Interpreter
from bwgmma.rtl.tile.plan import COUNT_BITS, GLOBAL_BITS, OPERANDS, Origin, Plan
from bwgmma.rtl.tile.spans import NO, Span
from bwgmma.rtl.tile.walker import FRAGMENT_SIZE

REQUEST = data.StructLayout({**OPERANDS, "origin": 2})
IN_PLACE_SPAN = 1  # Online softmax may write its state over the previous one.
PASSED_ON = ("read_register", "clear_fault")


def overlap(x: data.View, y: data.View) -> Value:
    return (x.start < y.end) & (y.start < x.end)


def decoded_layout(plan: Plan) -> data.StructLayout:
    """`command` is for the engine that is not the scalar one, if there is such a one."""
    wide = max(layout.size for engine, layout in plan.commands.items() if engine != "scalar")
    return data.StructLayout(
        {
            "engines": len(ENGINES),
            "command": wide,
            "scalar": plan.commands["scalar"],
            "footprint": plan.footprint,
            "fault": 3,
            "word": 32,
            "waits": 1,
            **dict.fromkeys(PASSED_ON, 1),
        }
    )


class Decoder(Block):
    """Settings are read and written in one stage, so each instruction sees those set before it."""

    latency = 5
    i: stream.Interface
    o: stream.Interface
    busy: Any

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        super().__init__(
            {"i": In(stream.Signature(REQUEST)), "o": Out(stream.Signature(decoded_layout(plan))), "busy": Out(1)}
        )

    def build(self, m: Module) -> None:
        plan, pipe = self._plan, StreamPipeline(m, self.i, self.o, fpga=self._plan.config.fpga)
        registers, given = settings.setting_registers(plan.config), self.i.payload
        matches = {name: (given.word & each.fixed) == each.bits for name, each in INSTRUCTIONS.items()}
        matches["load_word"] |= given.origin == Origin.BUS_READ
        matches["store_word"] |= given.origin == Origin.BUS_WRITE
        ops = pipe.hold("op", data.StructLayout(dict.fromkeys(matches, 1))(Cat(matches.values())))
        accepted = pipe.hold(
            "accepted", Cat(settings.accepts(name, each, given.rs1) for name, each in registers.items())
        )
        request = pipe.hold("request", given)
        copied = split_product(pipe, "copied", given.rd[16:][: COUNT_BITS + 1], given.rd[FRAGMENT_SIZE:16], block=4)
        pipe.cut()
        occupied = [pipe.valid.now]

        op = {name: ops.now[name] for name in INSTRUCTIONS}
        sets = named(m, "sets", Cat(op[f"set_{name}"] for name in SETTINGS))
        settings.update(m, registers, sets & accepted.now, request.now.rs1, pipe.valid.now & pipe.advance)
        interpreter = Interpreter(plan, op, request.now, registers, copied.join())
        intents = interpreter.intents()
        for n, intent in enumerate(intents):
            intent.chosen = named(m, f"intent{n}", intent.chosen)
        own = {Fault.ENCODING: ~ops.now.as_value().any(), Fault.VALUE: (sets & ~accepted.now).any()}
        faults = {
            fault: pipe.hold(
                f"is_{fault.name.lower()}",
                own.get(fault, NO)
                | Cat(each.chosen & each.faults[fault] for each in intents if fault in each.faults).any(),
            )
            for fault in (Fault.ENCODING, Fault.FORMAT, Fault.VALUE, Fault.MISALIGNED, Fault.RANGE)
        }
        passed = self._commands(pipe, intents, op, request.now)
        spans = [self._merged(pipe, "write", [(each.chosen, each.write) for each in intents])]
        spans += [
            self._merged(pipe, f"read{n}", [(each.chosen, each.reads.get(n)) for each in intents])
            for n in range(plan.footprint["reads"].shape.length)
        ]
        in_place = pipe.hold("in_place", op["softmax_next"])
        geometry = {name: pipe.hold(f"copy_{name}", value) for name, value in interpreter.copy_geometry().items()}
        pipe.cut()
        occupied.append(pipe.valid.now)

        ranges = [
            pipe.hold(
                f"range{n}",
                plan.footprint["write"].shape(
                    Cat(span.now.start, (span.now.start + span.now.size)[: plan.local_bits + 1])
                ),
            )
            for n, span in enumerate(spans)
        ]
        misaligned = pipe.hold("misaligned", Cat(span.now.misaligned for span in spans).any())
        outside = pipe.hold("outside", Cat(span.now.outside for span in spans).any())
        far_end = _far_end(pipe, {name: each.now for name, each in geometry.items()})
        pipe.cut()
        occupied.append(pipe.valid.now)

        is_copy = passed["engines"].now[ENGINES.index("load")] | passed["engines"].now[ENGINES.index("store")]
        end = pipe.hold("far_end", Mux(is_copy, far_end(), 0))
        write, *reads = (each.now for each in ranges)
        shares = [overlap(write, each) for each in reads]
        shares[IN_PLACE_SPAN] &= ~(in_place.now & (write.start == reads[IN_PLACE_SPAN].start))
        overlaps = pipe.hold("overlaps", Cat(shares).any())
        too_long = pipe.hold("too_long", Cat(self._overruns(each.now) for each in ranges).any())
        pipe.cut()
        occupied.append(pipe.valid.now)

        found = {fault: each.now for fault, each in faults.items()} | {Fault.OVERLAP: overlaps.now}
        found[Fault.MISALIGNED] |= misaligned.now
        found[Fault.RANGE] |= outside.now | too_long.now | (end.now > SMEM_BASE >> FRAGMENT_SIZE)
        cause: Any = Fault.NONE
        for fault in sorted(found, reverse=True):
            cause = Mux(found[fault], fault, cause)
        fault = pipe.hold("fault", cause)
        pipe.cut()

        footprint = Cat(*(each.now for each in ranges), geometry["far"].now, end.now[:GLOBAL_BITS])
        assign(m, self.o.p, fault=fault.now, footprint=footprint, **{name: each.now for name, each in passed.items()})
        m.d.comb += self.busy.eq(Cat(*occupied, self.o.valid).any())
        pipe.finish(self.latency)

    def _commands(
        self, pipe: StreamPipeline, intents: Sequence[Intent], op: dict[str, Value], request: Any
    ) -> dict[str, Held]:
        def packed(intent: Intent) -> tuple[Value, Value]:
            layout = self._plan.commands[intent.engine]
            parts = (_fitted(intent.command.get(name, 0), each.width) for name, each in layout if name != "culprit")
            return intent.chosen, Cat(parts)

        answers = Cat(op[name] for name, each in INSTRUCTIONS.items() if each.answers).any()
        scalar = one_hot_select(packed(each) for each in intents if each.engine == "scalar")
        fields = {
            "engines": Cat(Cat(each.chosen for each in intents if each.engine == engine).any() for engine in ENGINES),
            "command": one_hot_select(packed(each) for each in intents if each.engine != "scalar"),
            "scalar": Cat(scalar[:-3], answers, request.origin),
            "word": request.word,
            "waits": Cat(op[name] for name, each in INSTRUCTIONS.items() if each.waits).any(),
            **{name: op[name] for name in PASSED_ON},
        }
        return {name: pipe.hold(name, value) for name, value in fields.items()}

    def _merged(self, pipe: StreamPipeline, name: str, cases: Sequence[tuple[Value, Span | None]]) -> Held:
        """The span of whichever instruction this is, or zeros."""
        bits = self._plan.local_bits
        layout = data.StructLayout({"start": bits, "size": bits, "misaligned": 1, "outside": 1})

        def packed(span: Span) -> Value:
            size = Value.cast(span.size)
            return Cat(
                resized(span.start, bits), resized(size, bits), span.misaligned, span.outside | size[bits:].any()
            )

        choices = [(chosen & span.used, packed(span)) for chosen, span in cases if span]
        return pipe.hold(name, layout(one_hot_select(choices) if choices else Const(0, layout.size)))

    def _overruns(self, span: data.View) -> Value:
        plan = self._plan
        return Mux(
            span.start[-1], span.end > 2 ** (plan.local_bits - 1) + 2**plan.smem_bits, span.end > 2**plan.tmem_bits
        )


def _fitted(value: Any, width: int) -> Value:
    value = Value.cast(value)
    return Cat(value, value[-1].replicate(width))[:width] if value.shape().signed else resized(value, width)


def _far_end(pipe: StreamPipeline, copy: dict[str, Value]) -> Callable[[], Value]:
    """Just past the last global fragment of a copy, for the next stage to call."""
    if pipe.fpga:
        last_row = split_product(pipe, "last_row", copy["stride"], copy["last_row"])
        first_end = pipe.hold("first_end", copy["far"] + copy["last_fragment"] + 1)
        return lambda: last_row.join() + first_end.now
    width = GLOBAL_BITS + COUNT_BITS + 1
    rows = [Mux(bit, copy["stride"], 0).shift_left(n) for n, bit in enumerate(copy["last_row"])]
    rows = carry_save(pipe.m, "extent", [*rows, copy["far"], copy["last_fragment"], Const(1)], down_to=2, width=width)
    return SplitSum(pipe, "extent", rows[0], rows[1], width=width, block=4).join
