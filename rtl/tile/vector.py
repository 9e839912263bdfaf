"""The vector engine: element by element from TMEM to TMEM, through the row scaler or the converter."""

from collections.abc import Callable
from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream

from bwgmma.model.config import TILE_K, TILE_M, TILE_N
from bwgmma.model.tile.isa import FRAGMENT
from bwgmma.rtl.convert.unit import Convert
from bwgmma.rtl.formats import per_format
from bwgmma.rtl.logic import named, resized
from bwgmma.rtl.slices import skid_after
from bwgmma.rtl.streams import assign, fires, queue_of, route, stream_of
from bwgmma.rtl.tile.access import Completion, read, write
from bwgmma.rtl.tile.plan import Engine, Plan, fragments, in_bytes, log2
from bwgmma.rtl.tile.row_scaling import RowScaling
from bwgmma.rtl.tile.walker import Header, Loop, Walker

C_ROW = 4 * TILE_N
CONVERSION = ("source_format", "format", "rounding", "saturate", "scale", "mx", "seed", "random_row")


class VectorEngine(Engine):
    source: Any
    result: Any
    scales: Any

    def __init__(self, plan: Plan) -> None:
        self._lanes, self._converter, self._depth = (plan.config.lanes, plan.config.converter, plan.entries["vector"])
        width = fragments(4 * self._lanes)
        self.tmem_writes = {"result": width} | ({"scales": 1} if self._converter.scales else {})
        super().__init__(plan, plan.engine("vector", {"source": width}, self.tmem_writes))

    def build(self, m: Module) -> None:
        given, built = self.command.payload, self._converter
        m.submodules.scaling = scaling = RowScaling(self._lanes, self._fpga)
        m.submodules.converter = converter = Convert(built)
        m.submodules.completion = completion = Completion(self._depth)
        walker, commands = self._walk_source(m, given), queue_of(m, "commands", given, self._depth)
        has_scales = named(m, "has_scales", given.converts & given.mx.any())
        takers: list[tuple[stream.Interface, Value | int]] = [(walker.i, 1), (commands.i, 1), (completion.i, 1)]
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
        pieces = skid_after(m, "pieces_skid", read(m, "reader", walker.o, self.source, narrowest[0]), self._fpga)
        step = pieces.p.step
        route(m, pieces, (converter.i, step.tag.converts), (scaling.i, ~step.tag.converts))
        assign(m, scaling.i.p, data=pieces.p.data, is_state=step.header, divides=step.tag.divides, last=step.ends[1])
        self._feed(m, pieces, converter.i)

        converted = skid_after(m, "converted_skid", converter.o, self._fpga)
        scaled = skid_after(m, "scaled_skid", scaling.o, self._fpga)
        steps = self._walk_result(m, commands.o).o
        results = stream_of({}).create()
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
            write(m, "scale", self._walk_scales(m, scale_commands.o).o, scales.o, scales.o.payload, self.scales, 0)
            m.d.comb += completion.second.eq(self.scales.finished)
        route(m, self.command, *takers)
        route(m, chosen, *sinks)
        piece = named(m, "piece", Mux(converts, converted.p.y, scaled.p.data))
        write(m, "result", steps, results, piece, self.result, narrowest[1])

    def _bytes(self, code: Value, side: str, size: Callable[[int], int]) -> Value:
        """Something that follows from the bits of an element of the source or of the result."""
        return per_format(code, getattr(self._converter, side), lambda fmt: size(fmt.storage_bits))

    def _walk_either(
        self,
        m: Module,
        name: str,
        commands: stream.Interface | None,
        given: data.View,
        converting: tuple[Value, Value, list[Loop]],
        **extra: Any,
    ) -> Walker:
        """Rescaling walks the same way for reading and writing; a conversion as `converting` says."""
        lanes = self._lanes
        scaling = [Loop(TILE_N // lanes - 1, 4 * lanes), Loop(given.last, TILE_M * C_ROW), Loop(TILE_M - 1, C_ROW)]
        address, size, loops = converting
        merged = [
            Loop(*(Mux(given.converts, x, y) for x, y in zip(*pair, strict=True)))
            for pair in zip(loops, scaling, strict=True)
        ]
        start = in_bytes(Mux(given.converts, address, given.source))
        return self._walk(m, name, commands, start, Mux(given.converts, size, log2(4 * lanes)), merged, **extra)

    def _walk_source(self, m: Module, given: data.View) -> Walker:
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
        return self._walk_either(m, "source_walker", None, given, (given.source, size, loops), headers=[state], tag=tag)

    def _walk_result(self, m: Module, commands: stream.Interface) -> Walker:
        lanes, given = self._converter.lanes, commands.payload
        size = self._bytes(given.format, "formats", lambda bits: log2(lanes * bits // 8))
        row = self._bytes(given.format, "formats", lambda bits: TILE_K * bits // 8)
        loops = [Loop(TILE_K // lanes - 1, 1 << size), Loop(0, 0), Loop(given.last, row)]
        tag = {"converts": given.converts, "mx": given.mx}
        return self._walk_either(m, "result_walker", commands, given, (given.other, size, loops), tag=tag)

    def _walk_scales(self, m: Module, commands: stream.Interface) -> Walker:
        """They follow the converted rows."""
        given = commands.payload
        size = (given.last + 1) << self._bytes(
            given.format, "formats", lambda bits: log2(fragments(TILE_K * bits // 8))
        )
        return self._walk(
            m, "scale_walker", commands, in_bytes((given.other + size)[: len(given.other)]), 0, [Loop(given.last, 1)]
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
