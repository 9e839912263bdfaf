"""The dot unit, and its two halves: in the array, one decoder of A serves all the cores."""

from fractions import Fraction
from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.config import DotConfig
from bwgmma.model.formats import FP16, FP32, PORT_CODE_BITS, SCALE_BITS, Format
from bwgmma.model.profiles import Aligned, Exact, Integer, Runs
from bwgmma.rtl.dot.aligned import AlignedDatapath
from bwgmma.rtl.dot.aligned_runs import AlignedRunsDatapath
from bwgmma.rtl.dot.datapath import ADDEND, Datapath, accumulates_in_fp16
from bwgmma.rtl.dot.exact import ExactDatapath
from bwgmma.rtl.dot.exact_runs import ExactRunsDatapath
from bwgmma.rtl.dot.integer import IntegerDatapath
from bwgmma.rtl.lib import formats
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import named, one_hot_select
from bwgmma.rtl.lib.pipeline import Held, Pipeline
from bwgmma.rtl.lib.rounder import Truncated
from bwgmma.rtl.lib.slices import isolated
from bwgmma.rtl.lib.style import Style

KINDS = {Exact: ExactDatapath, Aligned: AlignedDatapath, Runs: AlignedRunsDatapath, Integer: IntegerDatapath}
NARROWING_CUTS = 2
RESULT = data.StructLayout({"d": FP32.bits})


def datapaths(config: DotConfig) -> dict[str, Datapath]:
    served = {kind: tuple(fmt for fmt, rule in config.rules.items() if type(rule) is kind) for kind in KINDS}
    return {kind.__name__.lower(): _datapath(config, kind, each) for kind, each in served.items() if each}


def _datapath(config: DotConfig, kind: type, served: tuple[Format, ...]) -> Datapath:
    return (ExactRunsDatapath if kind is Exact and config.has_runs(served[0]) else KINDS[kind])(config, served)


def settings_of(config: DotConfig) -> dict[str, int]:
    """The ports beside the operands. One that the build has no use for has no bits."""
    scale_bits = SCALE_BITS * max(map(config.scale_count, config.formats)) * config.scales
    return {
        "a_format": PORT_CODE_BITS * (len(config.formats) > 1),
        "b_format": PORT_CODE_BITS * (len(config.formats) > 1),
        "c_format": PORT_CODE_BITS * (len(config.accumulators) > 1),
        "saturate": int(config.has_integers),
        "a_scale": scale_bits,
        "b_scale": scale_bits,
        "scale_format": int(config.has_fp4),
    }


def _decoded(config: DotConfig) -> data.StructLayout:
    return data.StructLayout({name: path.layout for name, path in datapaths(config).items()})


def _ports(config: DotConfig, a: Any) -> dict[str, Any]:
    request = data.StructLayout({"a": a, "b": config.operand_bits, "c": FP32.bits, **settings_of(config)})
    return {
        "i": In(stream.Signature(request, always_ready=True)),
        "o": Out(stream.Signature(RESULT, always_ready=True)),
    }


class Decoder(Block):
    """One operand as each datapath wants it. Combinational."""

    packed: Signal
    format: Signal
    decoded: data.View

    def __init__(self, config: DotConfig) -> None:
        self._config = config
        ports = {"packed": In(config.operand_bits), "format": In(settings_of(config)["a_format"])}
        super().__init__({**ports, "decoded": Out(_decoded(config))})

    def build(self, m: Module) -> None:
        for name, path in datapaths(self._config).items():
            m.d.comb += self.decoded[name].eq(path.decode(m, name, self.packed, self.format))


class DotCore(Block):
    """The dot unit with A already decoded."""

    i: stream.Interface
    o: stream.Interface

    def __init__(self, config: DotConfig) -> None:
        self._config, self._paths = config, datapaths(config)
        self._narrows = FP16 in config.accumulators
        self._cuts = max(path.cuts for path in self._paths.values())
        self.latency = config.stages or self._cuts + NARROWING_CUTS * self._narrows
        super().__init__(_ports(config, _decoded(config)))

    def build(self, m: Module) -> None:
        request = self.i.payload
        density = Fraction(self.latency, self._cuts + NARROWING_CUTS * self._narrows)
        pipe = Pipeline(m, density=density, style=Style.ASIC)  # The narrowing has two stages on any target.
        valid = Held(pipe, "valid", self.i.valid, reset=True)
        is_only = len(self._paths) == 1
        chosen = {
            name: pipe.hold(f"is_{name}", Const(1) if is_only else formats.is_format(request.a_format, path.formats))
            for name, path in self._paths.items()
        }
        half = pipe.hold("to_fp16", accumulates_in_fp16(self._config, request))
        pipe.cut(self._cuts)

        results = []
        for name, path in self._paths.items():
            own = Pipeline(m, density=density, style=path.style)
            b = path.decode(m, f"b_{name}", request.b, request.b_format)
            result = own.hold(f"{name}_result", path.compute(own, request.a[name], b, request))
            assert own.cuts == path.cuts
            # Shorter datapaths wait for the longest, so that results leave in order whatever their formats.
            own.cut(self._cuts - path.cuts)
            results.append((Const(1) if is_only else chosen[name].now, result.now))
        d = named(m, "word", one_hot_select(results))
        if self._narrows:
            is_integer, is_aligned = (
                chosen[name].now if name in chosen else Const(0) for name in ("integer", "aligned")
            )
            d = _narrowed(pipe, d, half.now & ~is_integer, is_aligned)
        m.d.comb += [self.o.p.d.eq(d), self.o.valid.eq(valid.now)]
        pipe.finish(self.latency)


def _narrowed(pipe: Pipeline, word: Value, wanted: Value, zero_is_plus: Value) -> Value:
    """An FP32 result that was rounded to odd, as FP16."""
    wide, narrows = pipe.hold("wide", ADDEND(word)), pipe.hold("narrows", wanted)
    plus = pipe.hold("zero_is_plus", zero_is_plus)
    cut = Truncated(pipe, formats.significand(wide.now), wide.now.exp - FP32.bias, [FP16], Const(0))
    pipe.cut()

    overflows = cut.too_large.now | (cut.magnitude.now > FP16.largest_code)
    rounded = (cut.magnitude.now + cut.nearest_even_is_up())[:-1]
    magnitude = named(pipe.m, "half_magnitude", Mux(overflows, FP16.overflow_code, rounded))
    half = Mux(
        formats.is_nan(wide.now), FP16.magnitude_mask, Cat(magnitude, wide.now.sign & (magnitude.any() | ~plus.now))
    )
    d = pipe.hold("d", Mux(narrows.now, half, wide.now))
    pipe.cut()
    return d.now


class Dot(Block):
    """`d = c + sum(a[k] * b[k])` over one group. Free-running: one result a cycle, never stalled.

    Elements lie side by side from bit 0. An FP16 C or D takes the low half of its word. Formats that the
    build lacks, or that fall under different rules, give an arbitrary result.
    """

    i: stream.Interface
    o: stream.Interface

    def __init__(self, config: DotConfig = DotConfig()) -> None:  # noqa: B008
        self._config, self._core = config, DotCore(config)
        self.latency = self._core.latency
        super().__init__(_ports(config, config.operand_bits))

    def build(self, m: Module) -> None:
        m.submodules.decoder = decoder = Decoder(self._config)
        m.submodules.core = core = self._core
        request = isolated(m, "request", self.i)
        m.d.comb += [
            decoder.packed.eq(request.a),
            decoder.format.eq(request.a_format),
            core.i.valid.eq(self.i.valid),
            core.i.p.a.eq(decoder.decoded),
            *(core.i.p[name].eq(request[name]) for name in ("b", "c", *settings_of(self._config))),
            self.o.valid.eq(core.o.valid),
            self.o.p.d.eq(core.o.p.d),
        ]
