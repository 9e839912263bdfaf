"""The converter: source modifiers, a choice of random bits, rounding lanes and the byte merge."""

from amaranth.hdl import Cat, Const, Module, Mux, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.config import ConvertConfig
from bwgmma.model.formats import UE5M3
from bwgmma.model.modes import Rounding, Saturate
from bwgmma.model.threefry_constants import INDEX_BITS, SEED_BITS
from bwgmma.rtl.block import Block
from bwgmma.rtl.convert_lane import MODE, SOURCE, ConvertLane
from bwgmma.rtl.logic import named
from bwgmma.rtl.pipeline import StreamPipeline
from bwgmma.rtl.rounder import is_format
from bwgmma.rtl.streams import Queue, fork, join, stream_of
from bwgmma.rtl.threefry import RandomWords


class Convert(Block):
    """Each lane converts `x` and puts the code into byte `byte_sel` of `dest`. One transfer a cycle.

    The mode is part of each transfer. One that the build lacks sets `error` and leaves `dest` unchanged.
    """

    i: stream.Interface
    o: stream.Interface

    def __init__(self, config: ConvertConfig) -> None:
        self._config = config
        self.latency = ConvertLane.latency + (RandomWords.latency if config.generator else 0)
        words = data.ArrayLayout(32, config.lanes)
        self._request = {
            "x": data.ArrayLayout(SOURCE, config.lanes),
            "random": words,
            "dest": words,
            **MODE,
            "neg": 1,
            "abs": 1,
            "byte_sel": 2,
        }
        seeding = {"seeded": 1, "seed": SEED_BITS, "index": INDEX_BITS} if config.generator else {}
        super().__init__(
            {"i": In(stream_of(self._request | seeding)), "o": Out(stream_of({"y": words, "error": 1}))}
        )

    def build(self, m: Module) -> None:
        config = self._config
        source, misaligned = self._with_random_bits(m) if config.generator else (self.i, Const(0, 1))
        request = source.payload
        pipe = StreamPipeline(m, source, self.o)
        error = pipe.hold("error", misaligned | ~self._is_built(request))
        dest, byte_sel = pipe.hold("dest", request.dest), pipe.hold("byte_sel", request.byte_sel)
        lanes = [ConvertLane(config.formats, config.roundings) for _ in range(config.lanes)]
        for n, lane in enumerate(lanes):
            m.submodules[f"lane{n}"] = lane
            x = request.x[n]
            m.d.comb += [
                lane.advance.eq(pipe.advance),
                lane.x.eq(Cat(x.frac, x.exp, (x.sign & ~request.abs) ^ request.neg)),
                lane.random.eq(request.random[n]),
                lane.mode.eq(Cat(request[field] for field in MODE)),
            ]
        pipe.cut(ConvertLane.latency)

        replaced = [named(m, f"replace{byte}", (byte_sel.now == byte) & ~error.now) for byte in range(4)]
        merged = Cat(
            Mux(replaced[byte], lane.code, word.word_select(byte, 8))
            for lane, word in zip(lanes, dest.now, strict=True)
            for byte in range(4)
        )
        m.d.comb += [self.o.p.y.eq(merged), self.o.p.error.eq(error.now)]
        pipe.finish(ConvertLane.latency)

    def _is_built(self, request: data.View) -> Value:
        return (
            is_format(request.format, self._config.formats)
            & Cat(request.rounding == mode for mode in self._config.roundings).any()
            & ((request.rounding != Rounding.HOTSWAP) | is_format(request.format, [UE5M3]))
            & (request.saturate <= max(Saturate))
        )

    def _with_random_bits(self, m: Module) -> tuple[stream.Interface, Value]:
        """The requests, with the generator's words in place of the caller's where they ask for them."""
        lanes, given = self._config.lanes, self.i.payload
        m.submodules.generator = generator = RandomWords(lanes)
        held = data.StructLayout({"request": data.StructLayout(self._request), "seeded": 1, "misaligned": 1})
        m.submodules.waiting = waiting = Queue(held, RandomWords.latency + 1)
        fork(m, self.i, generator.i, waiting.i)
        m.d.comb += [
            generator.i.p.seed.eq(given.seed),
            generator.i.p.index.eq(given.index),
            waiting.i.p.request.eq(Cat(given[field] for field in self._request)),
            waiting.i.p.seeded.eq(given.seeded),
            waiting.i.p.misaligned.eq(given.seeded & given.index[: (lanes - 1).bit_length()].any()),
        ]
        source = stream_of(self._request).create(path=("request",))
        join(m, waiting.o, generator.o, source)
        m.d.comb += source.payload.eq(waiting.o.p.request)
        with m.If(waiting.o.p.seeded):
            m.d.comb += source.p.random.eq(generator.o.p.words)
        return source, waiting.o.p.misaligned
