"""The converter in the tile: its settings, its random bits, and its two sources."""

import dataclasses
from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bwgmma.model.config import TILE_K
from bwgmma.model.formats import FP32
from bwgmma.model.modes import Rounding
from bwgmma.model.tile.constants import log2
from bwgmma.rtl.convert.threefry import RandomWords
from bwgmma.rtl.convert.unit import Convert
from bwgmma.rtl.lib.adder import one_cycle_sum
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.formats import per_format
from bwgmma.rtl.lib.logic import named, resized
from bwgmma.rtl.lib.pipeline import StreamPipeline
from bwgmma.rtl.lib.streams import assign, count_up, fires, fork, gathered, join_if, queue_of, route, stream_of
from bwgmma.rtl.tile.engines.vector.commands import conversion_fields, last_block, picked
from bwgmma.rtl.tile.plan import Plan

MOST_RANDOM_WORDS = 4  # In a cycle. The generator is far larger than the lanes that it serves.
QUEUED = 2
SETTINGS = ("source_format", "format", "rounding", "saturate", "scale", "mx")
SEEDING = ("seed", "random_row", "random_pitch", "last_row", "last_tile")


def _is_random(rounding: Value) -> Value:
    return Cat(rounding == mode for mode in Rounding if mode.is_random).any()


class Conversions(Block):
    """Each command takes the pieces of `raw` or of `computed`, up to the one marked `last`."""

    command: stream.Interface
    raw: stream.Interface
    computed: stream.Interface
    o: stream.Interface

    def __init__(self, plan: Plan) -> None:
        self._built = built = plan.config.converter
        self._converter = Convert(dataclasses.replace(built, generator=False))
        pieces = {name: In(stream_of({"data": FP32.bits * built.lanes, "last": 1})) for name in ("raw", "computed")}
        result = Out(stream.Signature(self._converter.o.payload.shape()))
        super().__init__({"command": In(stream_of(conversion_fields(plan))), **pieces, "o": result})

    def build(self, m: Module) -> None:
        built, given = self._built, self.command.payload
        m.submodules.converter = converter = self._converter
        wiring.connect(m, converter.o, wiring.flipped(self.o))
        commands = queue_of(m, "commands", picked(given, "raw", *SETTINGS), QUEUED)
        # A signal of its own, or a linter would see a loop through `random`.
        request: Any = Signal(converter.i.payload.shape(), name="request")
        requests = self._requests(m, commands.o, request)
        m.d.comb += converter.i.payload.eq(request)
        if not built.generator:
            fork(m, self.command, commands.i)
            fork(m, requests, converter.i)
            return
        seedings = queue_of(m, "seedings", picked(given, *SEEDING), QUEUED)
        route(m, self.command, (commands.i, 1), (seedings.i, _is_random(given.rounding)))
        m.submodules.random = random = RandomPieces(seedings.o.payload.shape(), built.lanes)
        wiring.connect(m, seedings.o, random.i)
        is_random = named(m, "is_random", _is_random(request.rounding))
        fork(m, join_if(m, "with_random", requests, random.o, is_random), converter.i)
        m.d.comb += converter.i.p.random.eq(Mux(is_random, random.o.p.words, 0))

    def _requests(self, m: Module, commands: stream.Interface, request: data.View) -> stream.Interface:
        built, given, raw, computed = self._built, commands.payload, self.raw, self.computed
        chosen, requests = (stream_of({}).create(path=(name,)) for name in ("chosen", "requests"))
        m.d.comb += [
            chosen.valid.eq(commands.valid & Mux(given.raw, raw.valid, computed.valid)),
            raw.ready.eq(commands.valid & given.raw & chosen.ready),
            computed.ready.eq(commands.valid & ~given.raw & chosen.ready),
            commands.ready.eq(fires(chosen) & Mux(given.raw, raw.p.last, computed.p.last)),
        ]
        words = per_format(
            given.source_format,
            built.sources,
            lambda fmt: Cat(resized(raw.p.data.word_select(n, fmt.storage_bits), 32) for n in range(built.lanes)),
        )
        pipe = StreamPipeline(m, chosen, requests)
        x = pipe.hold("x", Mux(given.raw, words, computed.p.data))
        source = pipe.hold("source", Mux(given.raw, given.source_format, FP32.port_code))
        held = {name: pipe.hold(name, given[name]) for name in ("format", "rounding", "saturate", "scale", "mx")}
        pipe.cut()

        settings = {name: each.now for name, each in held.items()}
        assign(
            m,
            request,
            x=x.now,
            source=source.now,
            packed=1,
            **settings | {"scale": held["scale"].now.replicate(built.lanes)},
        )
        pipe.finish(1)
        return requests


class RandomPieces(Block):
    """The random words of each piece of a conversion. Past four lanes, a piece takes more than a cycle."""

    i: stream.Interface
    o: stream.Interface

    def __init__(self, seeding: Any, lanes: int) -> None:
        self._lanes = lanes
        super().__init__({"i": In(stream.Signature(seeding)), "o": Out(stream_of({"words": 32 * lanes}))})

    def build(self, m: Module) -> None:
        at_once = min(self._lanes, MOST_RANDOM_WORDS)
        m.submodules.generator = generator = RandomWords(at_once)
        self._count(m, generator.i, at_once)
        parts, found = self._lanes // at_once, generator.o
        part = Signal(range(parts))
        count_up(m, part, parts, fires(found))
        route(m, found, (self.o, part == parts - 1))
        m.d.comb += self.o.p.words.eq(gathered(m, "earlier", found.p.words.as_value(), parts, fires(found)))

    def _count(self, m: Module, indices: stream.Interface, at_once: int) -> None:
        """Indices are counted in blocks of 32."""
        given = self.i.payload
        piece = Signal(range(TILE_K // at_once))
        block = Signal.like(last_block(given), name="block")
        row = Signal.like(given.last_row, name="row")
        row_start, present = (
            Signal.like(given.random_row, name=name, reset_less=True) for name in ("start", "present")
        )
        ends_block = named(m, "ends_block", fires(indices) & piece.all())
        ends_row = named(m, "ends_row", ends_block & (block == last_block(given)))
        m.d.comb += self.i.ready.eq(ends_row & (row == given.last_row))
        assign(m, indices.p, seed=given.seed, index=Cat(piece, present).shift_left(log2(at_once)))
        m.d.sync += [indices.valid.eq(self.i.valid & ~self.i.ready), piece.eq(piece + fires(indices))]
        step = resized(Mux(block == last_block(given), given.random_pitch, block + 1), len(row_start))
        following = one_cycle_sum(m, "following", row_start, named(m, "step", step), Cat(0))
        with m.If(~indices.valid):
            m.d.sync += [row_start.eq(given.random_row), present.eq(given.random_row), row.eq(0), block.eq(0)]
        with m.Elif(ends_row):
            m.d.sync += [row_start.eq(following), present.eq(following), row.eq(row + 1), block.eq(0)]
        with m.Elif(ends_block):
            m.d.sync += [present.eq(following), block.eq(block + 1)]
