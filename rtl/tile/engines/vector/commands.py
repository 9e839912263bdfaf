"""The vector engine's command, which says the same things of every instruction, and the loops that follow from it."""

from collections.abc import Sequence
from typing import Any

from amaranth.hdl import Cat, Const, Mux, Value
from amaranth.lib import data

from bwgmma.model.config import TILE_K, TILE_M, TILE_N
from bwgmma.model.formats import PORT_CODE_BITS, SCALE_BIAS, SCALE_BITS
from bwgmma.model.tile import vector_formulas
from bwgmma.model.tile.constants import log2
from bwgmma.model.tile.isa import SETTINGS
from bwgmma.model.tile.vector_modes import MODE, Operand
from bwgmma.model.vector_constants import MOST_COLUMNS, Reduction
from bwgmma.rtl.tile.engines.engine import Commands
from bwgmma.rtl.tile.frontend.operands import Wires
from bwgmma.rtl.tile.memory.addresses import Loop
from bwgmma.rtl.tile.plan import COUNT_BITS, Plan, in_bytes

REDUCING = ("vector_sum", "vector_max")
COMPUTING = ("vector_map", "vector_convert", *REDUCING)
SETTINGS_OF_BOTH = ("rounding", "saturate", "seed", "random_row")


def conversion_fields(plan: Plan) -> dict[str, int]:
    """A `raw` conversion does not pass the vector unit."""
    has_scales, has_generator = plan.config.converter.scales, plan.config.generator
    return {
        "raw": 1,
        **dict.fromkeys(("last_row", "last_tile"), COUNT_BITS),
        **dict.fromkeys(("source_format", "format"), PORT_CODE_BITS),
        **dict.fromkeys(("rounding", "saturate"), 2),
        "scale": SCALE_BITS * has_scales,
        "mx": 2 * has_scales,
        **dict.fromkeys(("seed", "random_row"), 32 * has_generator),
        "random_pitch": SETTINGS["random_pitch"].high.bit_length() * has_generator,
    }


def command_layout(plan: Plan) -> data.StructLayout:
    """With `by_state`, the factor's address is that of online softmax's states."""
    is_built = plan.config.vector
    return data.StructLayout(
        {
            **dict.fromkeys(("x", "y", "stride"), plan.tmem_bits),
            **dict.fromkeys(("converts", "dense", "by_state", "divides"), 1),
            **conversion_fields(plan),
            "factor": 32 if is_built else len(in_bytes(Const(0, plan.tmem_bits))),
            "addend": 32 * is_built,
            "mode": data.StructLayout({name: len(bits) * is_built for name, bits in MODE.items()}),
            "by_tiles": is_built,
            "hides": is_built,
            "reduction": max(Reduction).bit_length() * is_built,
            "last_column": log2(MOST_COLUMNS) * is_built,
        }
    )


def commands(x: Wires) -> Commands:
    last, dense = x["rd"][:COUNT_BITS] - 1, x.op["convert_rows"]
    scaling = {
        **dict.fromkeys("xy", x.start("rescale", "tiles")),
        "factor": x["rs2"],
        "last_row": TILE_M - 1,
        "last_tile": last,
        "by_state": 1,
        "divides": x.op["normalize"],
    }
    conversion = {"format": x["convert_to"], **{name: x[name] for name in SETTINGS_OF_BOTH}}
    raw = {
        "x": x.start("convert_rows", "source"),
        "y": x.start("convert_rows", "result"),
        "last_row": Mux(dense, last, TILE_M - 1),
        **dict.fromkeys(("last_tile", "converts", "raw", "random_pitch"), 1),
        "dense": dense,
        "source_format": x["convert_from"],
        "scale": x["convert_scale"],
        **{name: x[name] for name in ("stride", "mx")},
    }
    converts, largest = (
        x.op["vector_convert"],
        Mux(x.flag("vector_max", "magnitude"), Reduction.MAGNITUDE, Reduction.MAXIMUM),
    )
    computing = {
        **{name: x.start("vector_map", name) for name in "xy"},
        **{name: x[name] for name in ("factor", "addend", "random_pitch")},
        "last_row": x["vector_rows"] - 1,
        "last_column": x["vector_columns"] - 1,
        "last_tile": vector_formulas.last_tile(x, TILE_N) | converts,
        "mode": x["rd"],
        "hides": x["hiding"],
        "converts": converts,
        "scale": SCALE_BIAS,
        "by_tiles": x.op["vector_map"],
        "reduction": Mux(x.is_any(*REDUCING), Mux(x.op["vector_sum"], Reduction.SUM, largest), Reduction.NONE),
    }
    return [
        (x.is_any("rescale", "normalize"), scaling),
        (x.is_any("convert_tile", "convert_rows"), raw | conversion),
        *[(x.is_any(*COMPUTING), computing | conversion)] * x.config.vector,
    ]


def is_spread(kind: Value) -> Value:
    """Whether an operand has a number for each lane."""
    return (kind == Operand.COLUMN) | (kind == Operand.EACH)


def element_size(is_narrow: Value) -> Value:
    return Mux(is_narrow.any(), 1, 2)


def walk(given: data.View, piece: Loop, tile: Loop, row: Loop) -> list[Loop]:
    """Row by row, or `by_tiles`: in the order of the addresses, so that a narrower result can replace its source."""
    return chosen_loops(given.by_tiles.any(), [piece, row, tile], [piece, tile, row])


def tile_loops(given: data.View, lanes: int, size: Value) -> list[Loop]:
    """Over tiles of 16 x 16 elements, each of 2^size bytes."""
    strides = [Const(elements) << size for elements in (lanes, TILE_M * TILE_N, TILE_N)]
    return walk(given, *map(Loop, (TILE_N // lanes - 1, given.last_tile, given.last_row), strides))


def chosen_loops(condition: Value, first: Sequence[Loop], second: Sequence[Loop]) -> list[Loop]:
    return [
        Loop(*(Mux(condition, x, y) for x, y in zip(*pair, strict=True))) for pair in zip(first, second, strict=True)
    ]


def last_block(given: Any) -> Value:
    """Of a conversion's 32 columns."""
    return given.last_tile[log2(TILE_K // TILE_N) : log2(MOST_COLUMNS // TILE_N)]


def picked(given: data.View, *names: str) -> data.View:
    """Some of the fields, so that a queue holds no more than its reader needs."""
    return data.StructLayout({name: given[name].shape() for name in names})(Cat(given[name] for name in names))
