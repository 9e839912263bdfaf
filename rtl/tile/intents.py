"""For each family of instructions: the command for its engine, the memory it touches and its own faults."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from amaranth.hdl import Cat, Const, Mux, Value

from bwgmma.model.config import TILE_K, TILE_M, TILE_N
from bwgmma.model.formats import E4M3, SCALE_BIAS, SOFTMAX_FORMATS
from bwgmma.model.modes import Rounding
from bwgmma.model.softmax_constants import P_EXPONENT
from bwgmma.model.tile.isa import INSTRUCTIONS, LANES, MOST_KEYS, MOST_ROWS, STATE_BYTES, Fault
from bwgmma.model.tile.registers import READABLE_BY_INSTRUCTION, REGISTERS
from bwgmma.rtl.convert.unit import is_built
from bwgmma.rtl.formats import is_format, per_format
from bwgmma.rtl.softmax.layouts import SCORE
from bwgmma.rtl.softmax.unit import settings_in_range
from bwgmma.rtl.tile.banks import FRAGMENT_BITS
from bwgmma.rtl.tile.plan import COUNT_BITS, Chore, Origin, Plan, fragments, log2
from bwgmma.rtl.tile.spans import YES, Span, Spans
from bwgmma.rtl.tile.walker import FRAGMENT_SIZE

C_ELEMENTS, A_ELEMENTS = TILE_M * TILE_N, TILE_M * TILE_K
SCORE_TILE, STATE = fragments(4 * C_ELEMENTS), fragments(STATE_BYTES)


@dataclass
class Intent:
    chosen: Value
    engine: str
    command: Mapping[str, Any]
    write: Span | None = None
    reads: Mapping[int, Span] = field(default_factory=dict)
    faults: Mapping[Fault, Value] = field(default_factory=dict)


class Interpreter:
    """`op` has a bit for each instruction's name, and `request` its operands."""

    def __init__(
        self, plan: Plan, op: Mapping[str, Value], request: Any, settings: Mapping[str, Value], copied: Value
    ) -> None:
        self._plan, self._config, self._op, self._settings = plan, plan.config, op, settings
        self._request, self._rs1, self._rs2, self._rd = request, request.rs1, request.rs2[:32], request.rd
        self._span = Spans(plan)
        self._copied = copied  # The fragments of a two-dimensional copy.

    def intents(self) -> list[Intent]:
        return [
            self._multiply(),
            *self._copies(),
            self._softmax(),
            self._online(),
            self._scale_rows(),
            self._convert(),
            *self._scalar(),
        ]

    def _any(self, *names: str) -> Value:
        return Cat(self._op[name] for name in names).any()

    def _second_tile(self, first: Span, used: Value = YES) -> Span:
        return self._span.numbered(first.start + self._settings["stride"], first.size)._replace(used=used)

    def _count_is_bad(self, count: Value) -> Value:
        return (count == 0) | (count > MOST_ROWS)

    def _multiply(self) -> Intent:
        dot, accumulators, s = self._config.dot, self._config.accumulators, self._settings
        combinations = [
            is_format(s["a_format"], served)
            & is_format(s["b_format"], served)
            & is_format(s["c_format"], (fmt for fmt in accumulators if fmt in rule.accumulators))
            & (~s["scaled"] | (dot.scales and rule.takes_scales))
            for rule in dict.fromkeys(dot.rules.values())
            for served in [[fmt for fmt in dot.formats if dot.rules[fmt] == rule]]
        ]
        unbuilt = ~Cat(combinations).any() | (s["sparse"] & (not self._config.sparse))
        a_size, b_size = (
            per_format(s[name], dot.formats, lambda fmt: fragments(A_ELEMENTS * fmt.storage_bits // 8))
            for name in ("a_format", "b_format")
        )
        c = self._span.tmem(
            self._rd, per_format(s["c_format"], accumulators, lambda fmt: fragments(C_ELEMENTS * fmt.bits // 8))
        )
        spans = [
            self._span.tmem(self._rs1, a_size),
            self._span.smem(self._rs2, b_size << s["sparse"]),
            self._span.tmem(s["a_scales"], 1, s["scaled"]),
            self._span.tmem(s["b_scales"], 1, s["scaled"]),
            self._span.tmem(s["positions"], fragments(A_ELEMENTS // 4), s["sparse"]),
        ]
        command = {
            **{
                name: span.start
                for name, span in zip(("a", "b", "a_scales", "b_scales", "positions"), spans, strict=True)
            },
            **{name: s[name] for name in ("a_format", "b_format", "c_format", "scaled", "sparse")},
            "c": c.start,
            "last_group": per_format(
                s["a_format"], dot.formats, lambda fmt: (s["depth"] - 1)[log2(dot.rules[fmt].group) : log2(TILE_K)]
            ),
            "transposed": s["b_transposed"],
            "zero": self._op["bwgmma_zero"],
            "saturate": s["integer_saturate"],
        }
        reads = {n: spans[n] for n in self._plan.read_spans["array"]}
        return Intent(self._any("bwgmma", "bwgmma_zero"), "array", command, c, reads, {Fault.FORMAT: unbuilt})

    def copy_geometry(self) -> dict[str, Value]:
        """In fragments."""
        single, rd = self._any("tcgen05_cp", "tcgen05_cb"), self._rd
        return {
            "far": self._rs2[FRAGMENT_SIZE:],
            "stride": self._copy_stride()[FRAGMENT_SIZE:],
            "last_row": Mux(single, 0, (rd[16:] - 1)[:COUNT_BITS]),
            "last_fragment": Mux(single, 0, (rd[FRAGMENT_SIZE:16] - 1)[:COUNT_BITS]),
        }

    def _copy_stride(self) -> Value:
        return Mux(self._op["copy_in"], self._settings["load_stride"], self._settings["store_stride"])

    def _copies(self) -> list[Intent]:
        single, rd = self._any("tcgen05_cp", "tcgen05_cb"), self._rd
        local = self._span.local(self._rs1, Mux(single, 1, self._copied), tmem_only=single)
        shape_is_misaligned = Cat(rd[:FRAGMENT_SIZE], self._copy_stride()[:FRAGMENT_SIZE]).any()
        faults = {
            Fault.VALUE: ~single & (self._count_is_bad(rd[16:]) | (rd[:16] == 0)),
            Fault.MISALIGNED: self._rs2[:FRAGMENT_SIZE].any() | (~single & shape_is_misaligned),
        }
        command = {"local": local.start, **self.copy_geometry()}
        return [
            Intent(self._any("tcgen05_cp", "copy_in"), "load", command, local, {}, faults),
            Intent(self._any("tcgen05_cb", "copy_out"), "store", command, None, {0: local}, faults),
        ]

    def _softmax(self) -> Intent:
        s = self._settings
        scores = self._span.numbered(self._rs1, SCORE_TILE)
        p = self._span.numbered(
            self._rs2, per_format(s["p_format"], SOFTMAX_FORMATS, lambda fmt: fragments(A_ELEMENTS * fmt.bits // 8))
        )
        command = {
            "scores": scores.start,
            "result": p.start,
            "stride": s["stride"],
            "last_key": TILE_K - 1,
            "diagonal": MOST_KEYS,
            "scale": s["scale"],
            "out_scale": s["out_scale"],
            "format": s["p_format"],
        }
        faults = {
            Fault.FORMAT: ~is_format(s["p_format"], SOFTMAX_FORMATS),
            Fault.VALUE: ~settings_in_range(SCORE(s["scale"]), s["out_scale"], s["p_format"]),
        }
        return Intent(
            self._op["tmem_softmax"], "softmax", command, p, {0: scores, 1: self._second_tile(scores)}, faults
        )

    def _online(self) -> Intent:
        s, first = self._settings, self._op["softmax_first"]
        last_key = (s["keys"] - 1)[: log2(MOST_KEYS)]
        tiles = last_key[log2(TILE_K) :] + 1
        scores = self._span.tmem(self._rs1, tiles * (2 * SCORE_TILE))
        previous = self._span.tmem(self._rd, STATE, ~first)
        result = self._span.tmem(self._rs2, Cat(Const(STATE, log2(fragments(A_ELEMENTS))), tiles))
        mask = self._span.tmem(s["mask"], Mux(last_key >= FRAGMENT_BITS, 2 * STATE, STATE), s["masked"])
        command = {
            "scores": scores.start,
            "result": result.start,
            "mask": mask.start,
            "stride": SCORE_TILE,
            "previous": Mux(first, scores.start, previous.start),  # The first block reads something and ignores it.
            "online": 1,
            "first": first,
            "masked": s["masked"],
            "last_key": last_key,
            "diagonal": s["diagonal"],
            "scale": s["scale"],
            "out_scale": P_EXPONENT,
            "format": E4M3.port_code,
        }
        faults = {Fault.VALUE: ~settings_in_range(SCORE(s["scale"]), Const(P_EXPONENT), Const(E4M3.port_code))}
        return Intent(
            self._any("softmax_first", "softmax_next"),
            "softmax",
            command,
            result,
            {0: scores, 1: previous, 2: mask},
            faults,
        )

    def _scale_rows(self) -> Intent:
        tiles = self._span.tmem(self._rs1, self._rd[: COUNT_BITS + 1] * SCORE_TILE)
        state = self._span.tmem(self._rs2, STATE)
        command = {
            "source": tiles.start,
            "other": state.start,
            "last": self._rd[:COUNT_BITS] - 1,
            "divides": self._op["normalize"],
        }
        return Intent(
            self._any("rescale", "normalize"),
            "vector",
            command,
            tiles,
            {0: state},
            {Fault.VALUE: self._count_is_bad(self._rd)},
        )

    def _convert(self) -> Intent:
        s, built, dense = self._settings, self._config.converter, self._op["convert_rows"]
        rows = Mux(dense, self._rd[: COUNT_BITS + 1], TILE_M)
        source_size, size = (
            per_format(code, formats, lambda fmt: rows.shift_left(log2(fragments(TILE_K * fmt.storage_bits // 8))))
            for code, formats in ((s["convert_from"], built.sources), (s["convert_to"], built.formats))
        )
        if built.scales:
            size += Mux(s["mx"].any(), (rows + TILE_M - 1)[FRAGMENT_SIZE:], 0)
        source, result = self._span.tmem(self._rs1, source_size >> ~dense), self._span.tmem(self._rs2, size)
        unbuilt = ~is_built(built, s["convert_from"], s["convert_to"], s["rounding"], Const(0))
        if not built.generator:
            unbuilt |= s["rounding"] >= Rounding.STOCHASTIC
        if not built.scales:
            unbuilt |= s["mx"].any() | (s["convert_scale"] != SCALE_BIAS)
        command = {
            "source": source.start,
            "other": result.start,
            "last": rows - 1,
            "converts": 1,
            "dense": dense,
            "source_format": s["convert_from"],
            "format": s["convert_to"],
            "scale": s["convert_scale"],
            **{name: s[name] for name in ("stride", "rounding", "saturate", "mx", "seed", "random_row")},
        }
        faults = {Fault.FORMAT: unbuilt, Fault.VALUE: dense & self._count_is_bad(self._rd)}
        reads = {0: source, 1: self._second_tile(source, ~dense)}
        return Intent(self._any("convert_tile", "convert_rows"), "vector", command, result, reads, faults)

    def _scalar(self) -> list[Intent]:
        op, request, rs1, s = self._op, self._request, self._rs1, self._settings
        fragment, word = self._span.numbered(rs1, 1), self._span.local(rs1, 1)._replace(misaligned=rs1[:2].any())
        whole, single = {"address": fragment.start}, {"address": word.start, "lane": rs1[2:4], "one_word": 1}
        lanes = {
            "chore": Chore.WRITE,
            "data": request.rs2,
            "strobes": Cat(active.replicate(4) for active in request.mask),
        }
        byte_strobes = Mux(request.origin == Origin.BUS_WRITE, request.mask, 0xF)
        one_word = {"chore": Chore.WRITE, "data": self._rs2.replicate(LANES), "strobes": byte_strobes << 4 * rs1[2:4]}
        flags = [request.word[bits.start : bits.stop] for bits in INSTRUCTIONS["convert_word"].flag_fields().values()]
        conversion = Cat(rs1, self._rs2, self._rd, *flags, s["word_rounding"], s["saturate"])
        readable = [each.offset // 4 for each in REGISTERS.values() if each.offset < READABLE_BY_INSTRUCTION]
        no_register = (rs1 >= READABLE_BY_INSTRUCTION) | ~Cat(
            rs1[2 : log2(READABLE_BY_INSTRUCTION)] == n for n in readable
        ).any()
        return [
            Intent(op["tmem_ld"], "scalar", whole | {"chore": Chore.READ}, None, {0: fragment}),
            Intent(op["tmem_st"], "scalar", whole | lanes, fragment),
            Intent(op["load_word"], "scalar", single | {"chore": Chore.READ}, None, {0: word}),
            Intent(op["store_word"], "scalar", single | one_word, word),
            Intent(op["convert_word"], "scalar", {"chore": Chore.CONVERT, "data": conversion}),
            Intent(op["tmem_softmax"], "scalar", {"data": request.rs2}),
            Intent(self._any("bwgmma_wait", "tcgen05_cp_wait"), "scalar", {}),
            Intent(
                op["read_register"],
                "scalar",
                {"data": rs1},
                faults={Fault.MISALIGNED: rs1[:2].any(), Fault.RANGE: no_register},
            ),
        ]
