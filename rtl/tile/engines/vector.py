"""The vector engine: element by element from TMEM to TMEM, through the row scaler or the converter."""

from collections.abc import Callable
from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream

from bwgmma.model.config import TILE_K, TILE_M, TILE_N
from bwgmma.model.formats import PORT_CODE_BITS, SCALE_BITS
from bwgmma.model.tile.constants import fragments, log2
from bwgmma.model.tile.isa import FRAGMENT
from bwgmma.rtl.convert.unit import Convert
from bwgmma.rtl.lib.formats import per_format
from bwgmma.rtl.lib.logic import named, resized
from bwgmma.rtl.lib.slices import optional_skid
from bwgmma.rtl.lib.streams import assign, fires, queue_of, route, stream_of
from bwgmma.rtl.tile.engines.engine import Commands, Engine
from bwgmma.rtl.tile.frontend.operands import Wires
from bwgmma.rtl.tile.memory.access import Completion, read, write
from bwgmma.rtl.tile.memory.addresses import AddressGenerator, Header, Loop
from bwgmma.rtl.tile.plan import COUNT_BITS, Plan, in_bytes
from bwgmma.rtl.vector.row_scaling import RowScaling

C_ROW = 4 * TILE_N
CONVERSION = ("source_format", "format", "rounding", "saturate", "scale", "mx", "seed", "random_row")


class VectorEngine(Engine):
    full_depth = 4
    source: Any
    result: Any
    scales: Any

    def __init__(self, plan: Plan) -> None:
        self._lanes, self._converter = plan.config.lanes, plan.config.converter
        width = fragments(4 * self._lanes)
        self.tmem_writes = {"result": width} | ({"scales": 1} if self._converter.scales else {})
        super().__init__(plan, {"source": width}, self.tmem_writes, plan.tmem_bits)

    @classmethod
    def command_layout(cls, plan: Plan) -> data.StructLayout:
        """`other` is a conversion's result, or the states by which rows are scaled in place."""
        has_scales, has_generator = plan.config.converter.scales, plan.config.generator
        return data.StructLayout(
            {
                **dict.fromkeys(("source", "other", "stride"), plan.tmem_bits),
                "last": COUNT_BITS,
                **dict.fromkeys(("converts", "divides", "dense"), 1),
                **dict.fromkeys(("source_format", "format"), PORT_CODE_BITS),
                **dict.fromkeys(("rounding", "saturate"), 2),
                "scale": SCALE_BITS * has_scales,
                "mx": 2 * has_scales,
                **dict.fromkeys(("seed", "random_row"), 32 * has_generator),
            }
        )

    @classmethod
    def commands(cls, x: Wires) -> Commands:
        last, dense = x["rd"][:COUNT_BITS] - 1, x.op["convert_rows"]
        scaling = {
            "source": x.start("rescale", "tiles"),
            "other": x.start("rescale", "state"),
            "last": last,
            "divides": x.op["normalize"],
        }
        conversion = {
            "source": x.start("convert_rows", "source"),
            "other": x.start("convert_rows", "result"),
            "last": Mux(dense, last, TILE_M - 1),
            "converts": 1,
            "dense": dense,
            "source_format": x["convert_from"],
            "format": x["convert_to"],
            "scale": x["convert_scale"],
            **{name: x[name] for name in ("stride", "rounding", "saturate", "mx", "seed", "random_row")},
        }
        return [(x.is_any("rescale", "normalize"), scaling), (x.is_any("convert_tile", "convert_rows"), conversion)]

    def build(self, m: Module) -> None:
        given, built = self.command.payload, self._converter
        m.submodules.scaling = scaling = RowScaling(self._lanes)
        m.submodules.converter = converter = Convert(built)
        m.submodules.completion = completion = Completion(self._depth)
        addresses, commands = self._source_addresses(m, given), queue_of(m, "commands", given, self._depth)
        has_scales = named(m, "has_scales", given.converts & given.mx.any())
        takers: list[tuple[stream.Interface, Value | int]] = [(addresses.i, 1), (commands.i, 1), (completion.i, 1)]
        m.d.comb += [
            completion.i.p.has_second.eq(has_scales),
            completion.first.eq(self.result.finished),
            self.done.eq(completion.done),
        ]

        narrowest = [
            log2(min(built.lanes * fmt.storage_bits // 8, 4 * self._lanes))
            for each in (built.sources, built.formats)
            for fmt in [min(each, key=lambda fmt: fmt.bits)]
        ]
        pieces = optional_skid(m, "pieces_skid", read(m, "reader", addresses.o, self.source, narrowest[0]))
        step = pieces.p.step
        route(m, pieces, (converter.i, step.tag.converts), (scaling.i, ~step.tag.converts))
        assign(m, scaling.i.p, data=pieces.p.data, is_state=step.header, divides=step.tag.divides, last=step.ends[1])
        self._feed(m, pieces, converter.i)

        converted = optional_skid(m, "converted_skid", converter.o)
        scaled = optional_skid(m, "scaled_skid", scaling.o)
        steps = self._result_addresses(m, commands.o).o
        results = stream_of({}).create()
        # The two paths differ in length, so the next address says which one's result is due.
        converts = steps.p.tag.converts
        chosen = stream_of({}).create()
        m.d.comb += [
            chosen.valid.eq(steps.valid & Mux(converts, converted.valid, scaled.valid)),
            converted.ready.eq(fires(chosen) & converts),
            scaled.ready.eq(fires(chosen) & ~converts),
        ]
        sinks: list[tuple[stream.Interface, Value | int]] = [(results, 1)]
        if built.scales:
            scale_commands, scales = (
                queue_of(m, "scale_commands", given, self._depth),
                queue_of(m, "found", converted.p.scale, 2),
            )
            takers.append((scale_commands.i, has_scales))
            sinks.append((scales.i, converts & steps.p.tag.mx.any() & steps.p.ends[0]))
            write(m, "scale", self._scales_addresses(m, scale_commands.o).o, scales.o, scales.o.payload, self.scales, 0)
            m.d.comb += completion.second.eq(self.scales.finished)
        route(m, self.command, *takers)
        route(m, chosen, *sinks)
        piece = named(m, "piece", Mux(converts, converted.p.y, scaled.p.data))
        write(m, "result", steps, results, piece, self.result, narrowest[1])

    def _bytes(self, code: Value, side: str, size: Callable[[int], int]) -> Value:
        """Something that follows from the bits of an element of the source or of the result."""
        return per_format(code, getattr(self._converter, side), lambda fmt: size(fmt.storage_bits))

    def _either_addresses(
        self,
        m: Module,
        name: str,
        commands: stream.Interface | None,
        given: data.View,
        converting: tuple[Value, Value, list[Loop]],
        **extra: Any,
    ) -> AddressGenerator:
        """Rescaling reads and writes the same addresses; a conversion has those that `converting` says."""
        lanes = self._lanes
        scaling = [Loop(TILE_N // lanes - 1, 4 * lanes), Loop(given.last, TILE_M * C_ROW), Loop(TILE_M - 1, C_ROW)]
        address, size, loops = converting
        merged = [
            Loop(*(Mux(given.converts, x, y) for x, y in zip(*pair, strict=True)))
            for pair in zip(loops, scaling, strict=True)
        ]
        start = in_bytes(Mux(given.converts, address, given.source))
        return self._addresses(m, name, commands, start, Mux(given.converts, size, log2(4 * lanes)), merged, **extra)

    def _source_addresses(self, m: Module, given: data.View) -> AddressGenerator:
        lanes = self._converter.lanes
        size = self._bytes(given.source_format, "sources", lambda bits: log2(lanes * bits // 8))
        half_row = named(m, "half_row", self._bytes(given.source_format, "sources", lambda bits: TILE_N * bits // 8))
        loops = [
            Loop(TILE_N // lanes - 1, 1 << size),
            Loop(1, Mux(given.dense, half_row, in_bytes(given.stride))),
            Loop(given.last, half_row << given.dense),
        ]
        state = Header(~given.converts, in_bytes(given.other), FRAGMENT)
        tag = {name: given[name] for name in ("converts", "divides", *CONVERSION)}
        return self._either_addresses(
            m, "source_addresses", None, given, (given.source, size, loops), headers=[state], tag=tag
        )

    def _result_addresses(self, m: Module, commands: stream.Interface) -> AddressGenerator:
        lanes, given = self._converter.lanes, commands.payload
        size = self._bytes(given.format, "formats", lambda bits: log2(lanes * bits // 8))
        row = self._bytes(given.format, "formats", lambda bits: TILE_K * bits // 8)
        loops = [Loop(TILE_K // lanes - 1, 1 << size), Loop(0, 0), Loop(given.last, row)]
        tag = {"converts": given.converts, "mx": given.mx}
        return self._either_addresses(m, "result_addresses", commands, given, (given.other, size, loops), tag=tag)

    def _scales_addresses(self, m: Module, commands: stream.Interface) -> AddressGenerator:
        """They follow the converted rows."""
        given = commands.payload
        size = (given.last + 1) << self._bytes(
            given.format, "formats", lambda bits: log2(fragments(TILE_K * bits // 8))
        )
        return self._addresses(
            m, "scale_addresses", commands, in_bytes((given.other + size)[: len(given.other)]), 0, [Loop(given.last, 1)]
        )

    def _feed(self, m: Module, pieces: stream.Interface, converter: stream.Interface) -> None:
        built, step = self._converter, pieces.p.step
        tag = step.tag
        x = per_format(
            tag.source_format,
            built.sources,
            lambda fmt: Cat(resized(pieces.p.data.word_select(n, fmt.storage_bits), 32) for n in range(built.lanes)),
        )
        assign(
            m,
            converter.p,
            x=x,
            source=tag.source_format,
            format=tag.format,
            rounding=tag.rounding,
            saturate=tag.saturate,
            scale=tag.scale.replicate(built.lanes),
            mx=tag.mx,
            packed=1,
        )
        if built.generator:
            later_row = Signal.like(tag.random_row, name="later_row", reset_less=True)
            piece = Signal(range(TILE_K // built.lanes))
            row = named(m, "random_row", Mux(step.first_turn, tag.random_row, later_row))
            with m.If(fires(converter)):
                m.d.sync += piece.eq(piece + 1)
                with m.If(step.ends[1]):
                    m.d.sync += later_row.eq(row + 1)
            assign(m, converter.p, seeded=1, seed=tag.seed, index=Cat(piece, row).shift_left(log2(built.lanes)))
