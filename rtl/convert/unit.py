"""The converter: a choice of random bits and of scales, source modifiers, rounding lanes and the merge."""

from collections.abc import Sequence
from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.config import ConvertConfig
from bwgmma.model.formats import FP32, PORT_CODE_BITS, SCALE_BIAS, SCALE_BITS, SCALE_BLOCK
from bwgmma.model.modes import BlockScaling, Saturate
from bwgmma.model.threefry_constants import INDEX_BITS, SEED_BITS
from bwgmma.rtl.convert.blocks import BlockScale
from bwgmma.rtl.convert.lane import MODE, ConvertLane
from bwgmma.rtl.convert.scaling import ScaleLane
from bwgmma.rtl.convert.threefry import RandomWords
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.formats import is_format, per_format
from bwgmma.rtl.lib.logic import named, one_hot_select
from bwgmma.rtl.lib.pipeline import StreamPipeline
from bwgmma.rtl.lib.slices import isolated
from bwgmma.rtl.lib.streams import Queue, fires, fork, join, stream_of


def is_built(config: ConvertConfig, source: Value, fmt: Value, rounding: Value, saturate: Value) -> Value:
    modes = Cat(
        (fmt == each.port_code) & (rounding == mode) for each in config.formats for mode in config.roundings_to(each)
    )
    return modes.any() & is_format(source, config.sources) & (saturate <= max(Saturate))


class Convert(Block):
    """Each lane converts `x` and puts the code into `dest`, at `byte_sel`. One transfer a cycle.

    The mode is part of each transfer. One that the build lacks sets `error` and leaves `dest` unchanged.
    """

    i: stream.Interface
    o: stream.Interface

    def __init__(self, config: ConvertConfig) -> None:
        self._config = config
        self._widens = config.scales or config.sources != (FP32,) or FP32 in config.formats
        self._lanes = [ConvertLane(config.formats, config.roundings) for _ in range(config.lanes)]
        self._cuts = self._lanes[0].latency + ScaleLane.latency * self._widens
        self.latency = self._cuts + RandomWords.latency * config.generator
        self.latency += (BlockScale(config).latency + Queue.latency) * config.scales
        words = data.ArrayLayout(32, config.lanes)
        self._request = {
            "x": words,
            "random": words,
            "dest": words,
            **MODE,
            "neg": 1,
            "abs": 1,
            "byte_sel": 2,
            "source": PORT_CODE_BITS * (len(config.sources) > 1),
            "scale": data.ArrayLayout(SCALE_BITS * config.scales, config.lanes),
            "mx": 2 * config.scales,
            "packed": int(config.packing),
        }
        seeding = {"seeded": 1, "seed": SEED_BITS, "index": INDEX_BITS} if config.generator else {}
        result = {"y": words, "error": 1, "scale": SCALE_BITS * config.scales}
        super().__init__({"i": In(stream_of(self._request | seeding)), "o": Out(stream_of(result))})

    def build(self, m: Module) -> None:
        config = self._config
        source = stream_of({**self._request, "misaligned": 1}).create(path=("request",))
        if config.generator:
            self._add_random_bits(m, source)
        else:
            fork(m, self.i, source)
            m.d.comb += source.payload.eq(self.i.payload)
        if config.scales:
            source = self._with_block_scales(m, source)
        pipe = StreamPipeline(m, source, self.o)
        given = source.payload
        built = is_built(config, self._source(given), given.format, given.rounding, given.saturate)
        error = pipe.hold("error", given.misaligned | ~built | (given.mx > max(BlockScaling)))
        held = {name: pipe.hold(name, given[name]) for name in self._request}
        numbers = self._scaled(pipe, given) if self._widens else list(given.x)

        for n, (lane, x) in enumerate(zip(self._lanes, numbers, strict=True)):
            m.submodules[f"lane{n}"] = lane
            m.d.comb += [
                lane.advance.eq(pipe.advance),
                lane.x.eq(Cat(x[:-1], (x[-1] & ~held["abs"].now) ^ held["neg"].now)),
                lane.random.eq(held["random"].now[n]),
                lane.mode.eq(Cat(held[field].now for field in MODE)),
            ]
        pipe.cut(self._lanes[0].latency)

        settings = (held[name].now for name in ("dest", "format", "byte_sel", "packed"))
        y = self._merged(m, [lane.code for lane in self._lanes], error.now, *settings)
        m.d.comb += [self.o.p.y.eq(y), self.o.p.error.eq(error.now), self.o.p.scale.eq(held["scale"].now[0])]
        pipe.finish(self._cuts)

    def _source(self, request: data.View) -> Value:
        sources = self._config.sources
        return request.source if len(sources) > 1 else Const(min(fmt.port_code for fmt in sources), PORT_CODE_BITS)

    def _scaled(self, pipe: StreamPipeline, request: data.View) -> list[Value]:
        m, config, source = pipe.m, self._config, self._source(request)
        widths = [
            per_format(code, each, lambda fmt: fmt.bits)
            for code, each in ((request.format, config.formats), (source, config.sources))
        ]
        multiply, final = (
            named(m, "multiply", widths[0] > widths[1]),
            named(m, "final", request.format == FP32.port_code),
        )
        lanes = [ScaleLane(config.sources) for _ in range(config.lanes)]
        for n, lane in enumerate(lanes):
            m.submodules[f"scale{n}"] = lane
            m.d.comb += [
                lane.advance.eq(pipe.advance),
                lane.x.eq(request.x[n]),
                lane.source.eq(source),
                lane.scale.eq(request.scale[n] if config.scales else SCALE_BIAS),
                lane.multiply.eq(multiply),
                lane.final.eq(final),
                lane.may_overflow.eq(final & (request.saturate == Saturate.NONE)),
            ]
        pipe.cut(ScaleLane.latency)
        return [lane.y for lane in lanes]

    def _merged(
        self, m: Module, codes: Sequence[Value], error: Value, dest: Any, code: Value, byte_sel: Value, packed: Value
    ) -> Value:
        formats = self._config.formats
        sizes = sorted({fmt.storage_bits for fmt in formats})
        chosen = {bits: is_format(code, [fmt for fmt in formats if fmt.storage_bits == bits]) for bits in sizes}
        if len(sizes) == 1:
            chosen = {sizes[0]: Const(1)}
        merged = []
        for bits in sizes:
            size = max(bits, 8)
            replaced = [named(m, f"replace{bits}_{n}", byte_sel[size // 16 :] == n) for n in range(32 // size)]
            words = Cat(
                Mux(replace, lane[:size], word.word_select(n, size))
                for lane, word in zip(codes, dest, strict=True)
                for n, replace in enumerate(replaced)
            )
            merged.append((chosen[bits], Mux(packed, Cat(lane[:bits] for lane in codes), words)))
        return Mux(error, dest, one_hot_select(merged))

    def _add_random_bits(self, m: Module, result: stream.Interface) -> None:
        """The requests, with the generator's words in place of the caller's where they ask for them."""
        lanes, given = self._config.lanes, self.i.payload
        m.submodules.generator = generator = RandomWords(lanes)
        held = data.StructLayout({"request": result.payload.shape(), "seeded": 1})
        m.submodules.waiting = waiting = Queue(held, RandomWords.latency + 1)
        # The request waits in a queue, which is smaller than flops for it in each of the generator's stages.
        fork(m, self.i, generator.i, waiting.i)
        at_rest = isolated(m, "at_rest", self.i)  # The queue already shields all else.
        misaligned = given.seeded & given.index[: (lanes - 1).bit_length()].any()
        m.d.comb += [
            generator.i.p.seed.eq(at_rest.seed),
            generator.i.p.index.eq(at_rest.index),
            waiting.i.p.request.eq(Cat(*(given[field] for field in self._request), misaligned)),
            waiting.i.p.seeded.eq(given.seeded),
        ]
        join(m, waiting.o, generator.o, result)
        m.d.comb += result.payload.eq(waiting.o.p.request)
        with m.If(waiting.o.p.seeded):
            m.d.comb += result.p.random.eq(generator.o.p.words)

    def _with_block_scales(self, m: Module, source: stream.Interface) -> stream.Interface:
        """The requests, with those of an MX block waiting for its scale. Any other is a block by itself."""
        transfers, given = SCALE_BLOCK // self._config.lanes, source.payload
        m.submodules.blocks = blocks = BlockScale(self._config)
        held = data.StructLayout({"request": given.shape(), "last": 1})
        m.submodules.block = waiting = Queue(held, transfers + blocks.latency + 2)
        position = Signal(range(transfers))
        last = named(m, "ends_block", (given.mx == BlockScaling.OFF) | (position == transfers - 1))
        with m.If(fires(source)):
            m.d.sync += position.eq(Mux(last, 0, position + 1))
        m.submodules.scales = scales = Queue(SCALE_BITS, 4)
        fork(m, source, blocks.i, waiting.i)
        fork(m, blocks.o, scales.i)
        result = stream.Signature(given.shape()).create(path=("scaled",))
        join(m, waiting.o, scales.o, result, release=waiting.o.p.last)
        m.d.comb += [
            blocks.i.p.x.eq(given.x),
            blocks.i.p.last.eq(last),
            blocks.i.p.settings.eq(Cat(self._source(given), given.format, given.mx == BlockScaling.UP)),
            waiting.i.payload.eq(Cat(given, last)),
            scales.i.payload.eq(blocks.o.p.scale),
            result.payload.eq(waiting.o.p.request),
        ]
        with m.If(waiting.o.p.request.mx != BlockScaling.OFF):
            m.d.comb += result.p.scale.eq(scales.o.payload.replicate(self._config.lanes))
        return result
