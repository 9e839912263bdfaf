"""The softmax unit: three passes over a row, each on a different row at the same time."""

from amaranth.hdl import Cat, Module, Mux, Signal, Value, signed
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from bwgmma.model.config import SoftmaxConfig
from bwgmma.model.formats import E4M3, FP16, PORT_CODE_BITS, SOFTMAX_FORMATS
from bwgmma.model.softmax_constants import BOOST_BITS, CURVE_OUT_BITS, OUT_SCALE_BITS, P_EXPONENT
from bwgmma.rtl.lib.block import Block
from bwgmma.rtl.lib.formats import is_format, per_format
from bwgmma.rtl.lib.logic import named, resized
from bwgmma.rtl.lib.slices import optional_skid
from bwgmma.rtl.lib.streams import Queue, assign, fires, fork, join, route, stream_of
from bwgmma.rtl.lib.style import optional_stages
from bwgmma.rtl.softmax.boost import BINADES, binades_seen, boost_of, dithered
from bwgmma.rtl.softmax.exponential import Exponential
from bwgmma.rtl.softmax.layouts import SCORE, WEIGHT
from bwgmma.rtl.softmax.maximum import RowMaximum
from bwgmma.rtl.softmax.scaling import FACTOR, Scaling
from bwgmma.rtl.softmax.total import Reciprocal, RowSum

# What the output needs to know of a row. `whole` is clear on all but the last piece of a row that was cut.
ROW = {"format": PORT_CODE_BITS, "out_scale": signed(OUT_SCALE_BITS), "nan": 1, "whole": 1}
CARRIED = data.StructLayout({"maximum": SCORE, "nan": 1, "correction": WEIGHT, "boost": BOOST_BITS})
ROW_QUEUE_DEPTH = 4  # Enough to pass one row a cycle.


class Softmax(Block):
    """FP32 scores to E4M3 or FP16 probabilities, `lanes` a cycle.

    A row's `scale`, `out_scale` and `format` are those of its last transfer. A row that holds NaN or +Inf,
    has settings out of range, or is longer than the build allows comes out as NaN.

    In an `online` build a row may be marked so. It is then not divided by its sum, and its first transfer
    holds the maximum of earlier blocks: that one leaves by `carried`, as the new maximum and its own weight.
    Its `out_scale` is P_EXPONENT, and if it is marked `boosts` too, `boost.py` says how small weights are kept.
    If it is marked `hides`, a score of -Inf gives -0.
    """

    i: stream.Interface
    o: stream.Interface
    carried: stream.Interface

    def __init__(self, config: SoftmaxConfig, *, online: bool = False) -> None:
        self._config, self._online = config, online
        lanes = config.lanes
        stages = [
            RowMaximum(lanes, 0),
            Queue,
            Exponential(lanes, 0),
            RowSum,
            Reciprocal(0, 0),
            Queue,
            Scaling(lanes, 0),
        ]
        # For a row of one transfer, with the skid buffers before and after the sum.
        self.latency = sum(stage.latency for stage in stages) + optional_stages(2)
        marks = dict.fromkeys(("online", "boosts") if online else ("online",), int(online))
        self._row = data.StructLayout({**ROW, **marks, "maximum": SCORE.size * online})
        scores = {
            "scores": data.ArrayLayout(SCORE, config.lanes),
            "last": 1,
            "scale": SCORE,
            "out_scale": signed(OUT_SCALE_BITS),
            "format": PORT_CODE_BITS,
            **marks,
            **({"hides": 1} if online else {}),
        }
        probabilities = {"p": FP16.bits * config.lanes, "last": 1, "online": int(online)}
        ports = {"i": In(stream_of(scores)), "o": Out(stream_of(probabilities))}
        super().__init__(ports | ({"carried": Out(stream.Signature(CARRIED))} if online else {}))

    def build(self, m: Module) -> None:
        scores, maxima = self._find_maxima(m)
        weights, factors = self._find_factors(m, scores, maxima)
        self._scale(m, weights, factors)

    def _row_buffer(
        self, m: Module, name: str, element: data.Layout, wait: int
    ) -> tuple[stream.Interface, stream.Interface]:
        """Holds a row, and what follows it during the `wait` cycles until its summary is known."""
        shape = data.StructLayout({"lanes": data.ArrayLayout(element, self._config.lanes), "last": 1})
        m.submodules[name] = queue = Queue(shape, self._config.max_transfers + wait + 1)
        return queue.i, optional_skid(m, f"{name}_skid", queue.o)  # A block RAM is slow to answer.

    def _find_maxima(self, m: Module) -> tuple[stream.Interface, stream.Interface]:
        given = self.i.payload
        # A row that would overflow the buffers is cut into pieces that fit, so the unit never hangs.
        position = Signal(range(self._config.max_transfers))
        was_cut = Signal()
        ends = named(m, "ends", given.last | (position == self._config.max_transfers - 1))
        with m.If(fires(self.i)):
            m.d.sync += position.eq(Mux(ends, 0, position + 1))
            with m.If(ends):
                m.d.sync += was_cut.eq(~given.last)

        settings = data.StructLayout({"scale": SCORE, "hides": int(self._online), "row": self._row})
        m.submodules.maximum = maximum = RowMaximum(self._config.lanes, settings)
        m.submodules.maxima = maxima = Queue(maximum.o.payload.shape(), ROW_QUEUE_DEPTH)
        stored, scores = self._row_buffer(m, "scores", SCORE, maximum.latency)
        fork(m, self.i, maximum.i, stored)
        wiring.connect(m, maximum.o, maxima.i)
        row = maximum.i.p.tag.row
        m.d.comb += [
            stored.p.lanes.eq(given.scores),
            stored.p.last.eq(ends),
            maximum.i.p.scores.eq(given.scores),
            maximum.i.p.last.eq(ends),
            maximum.i.p.tag.scale.eq(given.scale),
            row.format.eq(given.format),
            row.out_scale.eq(given.out_scale),
            row.nan.eq(was_cut | ~given.last | ~settings_in_range(given.scale, given.out_scale, given.format)),
            row.whole.eq(given.last),
            row.online.eq(given.online),
        ]
        if self._online:
            m.d.comb += [row.boosts.eq(given.boosts), maximum.i.p.tag.hides.eq(given.hides)]
        return scores, maxima.o

    def _find_factors(
        self, m: Module, scores: stream.Interface, maxima: stream.Interface
    ) -> tuple[stream.Interface, stream.Interface]:
        lanes = self._config.lanes
        tag = data.StructLayout({"row": self._row, "last": 1, "hidden": lanes * self._online})
        m.submodules.exponential = exponential = Exponential(lanes, tag)
        summed = data.StructLayout({"row": self._row, "binades": BINADES * self._online})
        m.submodules.total = total = RowSum(lanes, lanes * self._config.max_transfers, summed)
        m.submodules.reciprocal = reciprocal = Reciprocal(total.width, self._row)
        m.submodules.factors = factors = Queue(data.StructLayout({"factor": FACTOR, "row": self._row}), ROW_QUEUE_DEPTH)
        stored, weights = self._row_buffer(m, "weights", WEIGHT, total.latency + optional_stages() + reciprocal.latency)

        join(m, scores, maxima, exponential.i, release=scores.p.last)
        m.d.comb += [
            exponential.i.p.scores.eq(scores.p.lanes),
            exponential.i.p.maximum.eq(maxima.p.maximum),
            exponential.i.p.scale.eq(maxima.p.tag.scale),
            exponential.i.p.tag.row.eq(maxima.p.tag.row),
            exponential.i.p.tag.row.nan.eq(maxima.p.tag.row.nan | maxima.p.invalid),
            exponential.i.p.tag.row.maximum.eq(maxima.p.maximum),
            exponential.i.p.tag.last.eq(scores.p.last),
        ]
        found = optional_skid(m, "exponential_skid", exponential.o)
        fork(m, found, total.i, stored)
        assign(m, stored.p, lanes=found.p.weights, last=found.p.tag.last)
        assign(m, total.i.p, weights=found.p.weights, last=found.p.tag.last)
        m.d.comb += total.i.p.tag.row.eq(found.p.tag.row)
        sums = optional_skid(m, "total_skid", total.o)
        fork(m, sums, reciprocal.i)
        assign(m, reciprocal.i.p, total=sums.p.total, tag=sums.p.tag.row)
        if self._online:
            starts_row = _starts_row(m, found, found.p.tag.last)
            given = list(found.p.weights), starts_row, fires(found)
            # A row with any other score of a full exponent comes out as NaN.
            hidden = Cat(maxima.p.tag.hides & score.exp.all() for score in scores.p.lanes)
            m.d.comb += exponential.i.p.tag.hidden.eq(hidden)
            rounded = named(m, "rounded", stored.p.lanes.shape()(dithered(m, *given, found.p.tag.row.boosts)))
            m.d.comb += stored.p.lanes.eq(Cat(map(_with_mark, rounded, found.p.tag.hidden)))
            m.d.comb += total.i.p.tag.binades.eq(binades_seen(m, *given))
            boost = boost_of(m, sums.p.tag.binades, sums.p.tag.row.boosts & ~sums.p.tag.row.nan)
            m.d.comb += reciprocal.i.p.tag.out_scale.eq(sums.p.tag.row.out_scale + boost)
        fork(m, reciprocal.o, factors.i)
        inverse, row = reciprocal.o.p.inverse, reciprocal.o.p.tag
        m.d.comb += [
            factors.i.p.factor.mantissa.eq(Mux(row.online, 1 << CURVE_OUT_BITS, inverse.mantissa)),
            factors.i.p.factor.exponent.eq(row.out_scale - Mux(row.online, 0, inverse.right_shift)),
            factors.i.p.row.eq(row),
        ]
        return weights, factors.o

    def _scale(self, m: Module, weights: stream.Interface, factors: stream.Interface) -> None:
        lanes, online = self._config.lanes, int(self._online)
        tag = data.StructLayout({"bytes": 1, "nan": 1, "last": 1, "online": online, "hidden": lanes * online})
        m.submodules.scaling = scaling = Scaling(lanes, tag)
        row = factors.p.row
        joined = self._split_off_carried(m, weights, row, scaling.i) if self._online else scaling.i
        join(m, weights, factors, joined, release=weights.p.last)
        m.d.comb += [
            scaling.i.p.weights.eq(weights.p.lanes),
            scaling.i.p.factor.eq(factors.p.factor),
            scaling.i.p.format.eq(row.format),
            scaling.i.p.tag.bytes.eq(is_format(row.format, [E4M3])),
            scaling.i.p.tag.online.eq(row.online),
            scaling.i.p.tag.hidden.eq(Cat(map(_is_marked, weights.p.lanes))),
            scaling.i.p.tag.nan.eq(row.nan),
            scaling.i.p.tag.last.eq(weights.p.last & row.whole),
        ]
        result = scaling.o.payload
        signs = resized(result.tag.hidden, lanes)
        narrow, wide = (
            Cat(
                Mux(result.tag.nan, fmt.magnitude_mask, Cat(code[: fmt.magnitude_bits], sign))
                for code, sign in zip(result.codes, signs, strict=True)
            )
            for fmt in (E4M3, FP16)
        )
        fork(m, scaling.o, self.o)
        assign(m, self.o.p, p=Mux(result.tag.bytes, narrow, wide), last=result.tag.last, online=result.tag.online)

    def _split_off_carried(
        self, m: Module, weights: stream.Interface, row: data.View, rest: stream.Interface
    ) -> stream.Interface:
        joined = stream_of({}).create(path=("joined",))
        is_carried = named(m, "is_carried", _starts_row(m, weights, weights.p.last) & row.online)
        route(m, joined, (self.carried, is_carried), (rest, ~is_carried))
        boost = row.out_scale - P_EXPONENT
        assign(m, self.carried.p, maximum=row.maximum, nan=row.nan, correction=weights.p.lanes[0], boost=boost)
        return joined


def _with_mark(weight: data.View, is_hidden: Value) -> Value:
    """A weight of zero has no use for its shift, so the mark of a hidden key lies there, and the buffer is no wider."""
    mark = Mux(weight.mantissa[-2:].any(), weight.right_shift[0], is_hidden)
    return Cat(weight.mantissa, mark, weight.right_shift[1:])


def _is_marked(weight: data.View) -> Value:
    return ~weight.mantissa[-2:].any() & weight.right_shift[0]


def _starts_row(m: Module, transfers: stream.Interface, last: Value) -> Signal:
    starts_row = Signal(init=1)
    with m.If(fires(transfers)):
        m.d.sync += starts_row.eq(last)
    return starts_row


def settings_in_range(scale: data.View, out_scale: Value, code: Value) -> Value:
    scale_is_normal = ~scale.sign & scale.exp.any() & ~scale.exp.all()
    format_holds_out_scale = per_format(
        code, SOFTMAX_FORMATS, lambda fmt: (out_scale >= fmt.tiny_exponent) & (out_scale <= fmt.max_exponent)
    )
    return scale_is_normal & format_holds_out_scale
