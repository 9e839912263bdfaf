"""The seeded generator, Threefry-2x32-13."""

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model import threefry_constants as const
from bwgmma.rtl.lib.adder import SplitSum
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named
from bwgmma.rtl.lib.pipeline import Held, Pipeline, StreamPipeline
from bwgmma.rtl.lib.streams import stream_of
from bwgmma.rtl.lib.style import Style

INJECTIONS = const.ROUNDS // const.ROUNDS_PER_KEY + 1


class ThreefryCore(Block):
    """Two words from a 64-bit counter under the key (seed, 0). One addition a stage."""

    only_style = Style.ASIC
    latency = const.ROUNDS + INJECTIONS
    advance: Signal
    seed: Signal
    counter: Signal
    words: Signal

    def __init__(self) -> None:
        super().__init__({"advance": In(1), "seed": In(const.SEED_BITS), "counter": In(64), "words": Out(64)})

    def build(self, m: Module) -> None:
        pipe = Pipeline(m, self.advance)
        seed = pipe.hold("seed", self.seed)
        x, y = self.counter[:32], self.counter[32:]
        for done in range(const.ROUNDS + 1):
            if done:
                total, held = _add(pipe, f"round{done}", x, y), pipe.hold(f"y{done}", y)
                pipe.cut()
                x = total.join()
                turn = const.ROTATIONS[(done - 1) % len(const.ROTATIONS)]
                y = named(m, f"mixed{done}", held.now.rotate_left(turn) ^ x)
            injection, rest = divmod(done, const.ROUNDS_PER_KEY)
            if rest == 0:
                x_total = _add(pipe, f"x_keyed{injection}", x, _key(seed, injection))
                y_key = named(m, f"y_key{injection}", (_key(seed, injection + 1) + injection)[:32])
                y_total = _add(pipe, f"y_keyed{injection}", y, y_key)
                pipe.cut()
                x, y = x_total.join(), y_total.join()
        m.d.comb += self.words.eq(Cat(x, y))
        pipe.finish(self.latency)


def _add(pipe: Pipeline, name: str, x: Value, y: Value) -> SplitSum:
    return SplitSum(pipe, name, x, y, width=32, block=8)


def _key(seed: Held, n: int) -> Value:
    return (seed.now, Const(0, 32), seed.now ^ const.KEY_PARITY)[n % 3]


class RandomWords(Block):
    """One random word a lane, for the elements from `index` on. `index` is a multiple of the lanes."""

    latency = ThreefryCore.latency + 1
    i: stream.Interface
    o: stream.Interface

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        super().__init__(
            {
                "i": In(stream_of({"seed": const.SEED_BITS, "index": const.INDEX_BITS})),
                "o": Out(stream_of({"words": data.ArrayLayout(32, lanes)})),
            }
        )

    def build(self, m: Module) -> None:
        pipe = StreamPipeline(m, self.i, self.o)
        # A counter gives two words, so a core serves two lanes.
        cores = [ThreefryCore() for _ in range(max(1, self._lanes // 2))]
        core_bits = (len(cores) - 1).bit_length()
        for n, core in enumerate(cores):
            m.submodules[f"core{n}"] = core
            m.d.comb += [
                core.advance.eq(pipe.advance),
                core.seed.eq(self.i.p.seed),
                core.counter.eq(Cat(Const(n, core_bits), self.i.p.index[1 + core_bits :])),
            ]
        odd = pipe.hold("odd", self.i.p.index[0])
        pipe.cut(ThreefryCore.latency)

        words = Cat(core.words for core in cores)
        result = pipe.hold("words", Mux(odd.now, words[32:], words[:32]) if self._lanes == 1 else words)
        pipe.cut()

        m.d.comb += self.o.p.words.eq(result.now)
        pipe.finish(self.latency)
