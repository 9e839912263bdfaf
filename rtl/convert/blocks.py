"""The shared scale of an MX block."""

from amaranth.hdl import Module, Mux, Value
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from bwgmma.model.config import ConvertConfig
from bwgmma.model.formats import FP32, PORT_CODE_BITS, SCALE_BIAS, SCALE_BITS, SCALE_NAN, Format, Specials
from bwgmma.rtl.convert.lane import SOURCE
from bwgmma.rtl.convert.scaling import ScaleLane
from bwgmma.rtl.lib import formats
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.logic import clamp, named
from bwgmma.rtl.lib.pipeline import StreamPipeline
from bwgmma.rtl.lib.streams import fork, stream_of
from bwgmma.rtl.softmax.maximum import RowMaximum

SETTINGS = data.StructLayout({"source": PORT_CODE_BITS, "format": PORT_CODE_BITS, "up": 1})


class BlockScale(Block):
    """One scale for the transfers up to `last`, by the settings of that one."""

    i: stream.Interface
    o: stream.Interface

    def __init__(self, config: ConvertConfig) -> None:
        self._config = config
        self._maximum = RowMaximum(config.lanes, SETTINGS)
        self.latency = self._maximum.latency + ScaleLane.latency + 1
        elements = {"x": data.ArrayLayout(FP32.bits, config.lanes), "last": 1, "settings": SETTINGS}
        super().__init__({"i": In(stream_of(elements)), "o": Out(stream_of({"scale": SCALE_BITS}))})

    def build(self, m: Module) -> None:
        config, given = self._config, self.i.payload
        # Magnitudes sort like their codes, so only the largest one needs widening.
        m.submodules.maximum = maximum = self._maximum
        fork(m, self.i, maximum.i)
        m.d.comb += [maximum.i.p.last.eq(given.last), maximum.i.p.tag.eq(given.settings)]
        for x, key in zip(given.x, maximum.i.p.scores, strict=True):

            def magnitude(fmt: Format, x: Value = x) -> Value:
                nan = formats.is_nan(formats.element(x, fmt), fmt) if fmt.nan_code == fmt.sign_mask else 0
                return Mux(nan, fmt.sign_mask, x[: fmt.magnitude_bits])

            m.d.comb += key.eq(formats.per_format(given.settings.source, config.sources, magnitude))

        pipe = StreamPipeline(m, maximum.o, self.o)
        settings = pipe.hold("settings", maximum.o.p.tag)
        m.submodules.widen = widen = ScaleLane(config.sources)
        m.d.comb += [
            widen.advance.eq(pipe.advance),
            widen.x.eq(maximum.o.p.maximum),
            widen.source.eq(settings.now.source),
            widen.scale.eq(SCALE_BIAS),
        ]
        pipe.cut(ScaleLane.latency)

        largest, code = SOURCE(widen.y), settings.now.format
        top = formats.per_format(code, config.formats, lambda fmt: fmt.max_exponent)
        limit = formats.per_format(
            code, config.formats, lambda fmt: fmt.largest_code % 2**fmt.frac_bits << FP32.frac_bits - fmt.frac_bits
        )
        field = named(m, "field", largest.exp - top)
        scale = clamp(named(m, "raised", Mux(settings.now.up & (largest.frac > limit), field + 1, field)), SCALE_BITS)
        # FP6 and FP4 would saturate an Inf, so there the scale has to carry it, as a NaN.
        all_finite = formats.is_format(code, [fmt for fmt in config.formats if fmt.specials is Specials.NONE])
        invalid = named(m, "invalid", formats.is_nan(largest) | (all_finite & largest.exp.all()))
        result = pipe.hold("scale", Mux(invalid, SCALE_NAN, scale))
        pipe.cut()

        m.d.comb += self.o.p.scale.eq(result.now)
        pipe.finish(ScaleLane.latency + 1)
