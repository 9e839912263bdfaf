"""The instruction set. The decoder, the model, the assembler, the C header and docs/instructions.md read it."""

import enum
from dataclasses import dataclass
from typing import Any

from bwgmma.model.config import TILE_K, TILE_M
from bwgmma.model.formats import FP32, INT32, PORT_CODE_BITS, SCALE_BIAS
from bwgmma.model.modes import BlockScaling, Rounding, Saturate
from bwgmma.model.softmax_constants import OUT_SCALE_BITS
from bwgmma.model.tile.config import TileConfig

WORD = 2**32 - 1
LANES = 4
FRAGMENT = 4 * LANES  # Bytes.
SMEM_BASE = 0xFF00_0000  # Global memory lies below.
STATE_BYTES = TILE_M * FRAGMENT  # Online softmax keeps a fragment for each row.
MOST_KEYS = 256
MOST_ROWS = 4096
FAULT_ANSWER = (WORD,) * LANES


class Fault(enum.IntEnum):
    """An instruction with several faults reports the first of these."""

    NONE = 0
    ENCODING = 1
    FORMAT = 2
    VALUE = 3
    MISALIGNED = 4
    RANGE = 5
    OVERLAP = 6
    BUS = 7


FAULTS = {
    Fault.ENCODING: "the tile has no such instruction",
    Fault.FORMAT: "a format, a combination of formats or a feature is not built in",
    Fault.VALUE: "a setting, a count or a size is outside its range",
    Fault.MISALIGNED: "an address, a stride or a size is misaligned",
    Fault.RANGE: "an access lies outside its memory",
    Fault.OVERLAP: "the destination overlaps the instruction's own source",
    Fault.BUS: "global memory answered a copy with an error",
}


@dataclass(frozen=True)
class Setting:
    name: str
    low: int
    high: int
    reset: int | None  # None: it depends on the build.
    meaning: str


_FORMAT = (0, 2**PORT_CODE_BITS - 1)
SETTINGS = {
    setting.name: setting
    for setting in (  # The order gives the encodings: only append.
        Setting("a_format", *_FORMAT, None, "the format of A"),
        Setting("b_format", *_FORMAT, None, "the format of B"),
        Setting("p_format", *_FORMAT, None, "the format that `tmem_softmax` writes"),
        Setting("c_format", *_FORMAT, None, "the format of C"),
        Setting("b_transposed", 0, 1, 0, "1 reads B as `B[n][k]`"),
        Setting("depth", 1, TILE_K, TILE_K, "groups of products that start at or past this k are left out"),
        Setting("integer_saturate", 0, 1, 0, "1 saturates an INT32 result, 0 wraps it"),
        Setting("scaled", 0, 1, 0, "1 applies block scales"),
        Setting("a_scales", 0, WORD, 0, "TMEM address of 16 E8M0 scales, one for each row of A"),
        Setting("b_scales", 0, WORD, 0, "TMEM address of 16 E8M0 scales, one for each column of B"),
        Setting("sparse", 0, 1, 0, "1 makes A 2:4 sparse, and B 64 rows long"),
        Setting("positions", 0, WORD, 0, "TMEM address of two bits for each stored element of A"),
        Setting("stride", 0, 0xFFFF, 0, "fragments from the first of two source tiles to the second"),
        Setting("scale", 0, WORD, 0x3F80_0000, "FP32 factor of the scores, positive and normal"),
        Setting(
            "out_scale",
            -(2 ** (OUT_SCALE_BITS - 1)),
            2 ** (OUT_SCALE_BITS - 1) - 1,
            0,
            "power of two on `tmem_softmax`'s P",
        ),
        Setting("keys", 1, MOST_KEYS, TILE_K, "keys in a block of online softmax; the rest of its last 32 are masked"),
        Setting("diagonal", -MOST_KEYS, MOST_KEYS, MOST_KEYS, "row m sees the keys up to m + `diagonal`"),
        Setting("masked", 0, 1, 0, "1 applies the mask"),
        Setting("mask", 0, WORD, 0, "TMEM address of the mask: a fragment a row, or two past 128 keys; a 1 is visible"),
        Setting("load_stride", 0, WORD, 0, "bytes from one global row of `copy_in` to the next"),
        Setting("store_stride", 0, WORD, 0, "the same for `copy_out`"),
        Setting("convert_from", *_FORMAT, FP32.port_code, "the source format of `convert_tile` and `convert_rows`"),
        Setting("convert_to", *_FORMAT, None, "their result's format"),
        Setting("rounding", 0, max(Rounding), Rounding.NEAREST_EVEN, "their rounding"),
        Setting("convert_scale", 0, 0xFF, SCALE_BIAS, "their E8M0 scale"),
        Setting("mx", 0, max(BlockScaling), 0, "1 or 2 makes them find a scale for each row of 32, rounded down or up"),
        Setting("seed", 0, WORD, 0, "the seed of their random bits"),
        Setting("random_row", 0, 2**31 - 1, 0, "their first element has the random bits of index 32 times this"),
        Setting("saturate", 0, max(Saturate), Saturate.FINITE, "the saturation of all conversions"),
        Setting("word_rounding", 0, max(Rounding), Rounding.STOCHASTIC, "the rounding of `convert_word`"),
    )
}


def reset_settings(config: TileConfig) -> dict[str, int]:
    operand = config.reset_format
    assert operand is not None
    by_build = {
        "c_format": INT32 if operand.is_integer else FP32 if FP32 in config.accumulators else config.accumulators[0]
    }
    return {
        name: by_build.get(name, operand).port_code if each.reset is None else int(each.reset)
        for name, each in SETTINGS.items()
    }


@dataclass(frozen=True)
class Instruction:
    """R-type. `rd`, `rs1` and `rs2` say what each operand's value means, if it is read."""

    name: str
    opcode: int
    funct3: int
    funct7: int
    summary: str
    rs1: str = ""
    rs2: str = ""
    rd: str = ""
    writes: str = ""  # What the answer puts in rd.
    waits: bool = False
    flags: tuple[tuple[str, int], ...] = ()  # Fields at the low end of funct7, with their widths.

    @property
    def answers(self) -> bool:
        return bool(self.writes) or self.waits

    @property
    def bits(self) -> int:
        """The word with x0 for every register and all flags clear."""
        return self.funct7 << 25 | self.funct3 << 12 | self.opcode

    @property
    def fixed(self) -> int:
        """The mask of the bits that select it."""
        return (0x7F >> (free := sum(width for _, width in self.flags)) << free) << 25 | 0x707F

    def flag_fields(self) -> dict[str, range]:
        """The bits of the word that hold each flag."""
        fields, low = {}, 25
        for name, width in self.flags:
            fields[name], low = range(low, low + width), low + width
        return fields

    def with_flags(self, flags: dict[str, int]) -> int:
        fields = self.flag_fields()
        for name, value in flags.items():
            if name not in fields:
                raise ValueError(f"{self.name} has no flag {name!r}")
            if not 0 <= value < 2 ** len(fields[name]):
                raise ValueError(f"{name} must be from 0 to {2 ** len(fields[name]) - 1}, not {value}")
        return self.bits | sum(value << fields[name].start for name, value in flags.items())

    def flags_of(self, word: int) -> dict[str, int]:
        return {name: (word >> bits.start) % 2 ** len(bits) for name, bits in self.flag_fields().items()}


TENSOR, SCALAR, OURS = 0x7B, 0x2B, 7
_WAIT = "Answers once all earlier instructions have taken effect."
_PRODUCT: dict[str, Any] = {"rd": "c: TMEM address", "rs1": "a: TMEM address", "rs2": "b: SMEM address"}
_COPY: dict[str, Any] = {
    "rs1": "local: TMEM or SMEM address",
    "rs2": "global: address",
    "rd": "shape: rows << 16, plus the bytes in a row",
}
_ONLINE: dict[str, Any] = {
    "rs1": "scores: TMEM address of a tile for each 16 keys",
    "rs2": "result: TMEM address of the state, then P",
}
_ROWS: dict[str, Any] = {"rs1": "tiles: TMEM address", "rs2": "state: TMEM address", "rd": "count: of FP32 tiles"}
_CONVERT: dict[str, Any] = {"rs1": "source: TMEM address", "rs2": "result: TMEM address"}
_ONE_FRAGMENT: dict[str, Any] = {"rs1": "local: TMEM address", "rs2": "global: address"}

INSTRUCTIONS = {
    each.name: each
    for each in (
        Instruction("bwgmma", TENSOR, 0, 0, "C += A @ B.", **_PRODUCT),
        Instruction("bwgmma_wait", TENSOR, 1, 0, _WAIT, waits=True),
        Instruction("tcgen05_cp", TENSOR, 2, 0, "Copies one fragment from global memory to TMEM.", **_ONE_FRAGMENT),
        Instruction("tcgen05_cp_wait", TENSOR, 3, 0, _WAIT, waits=True),
        Instruction("tcgen05_cb", TENSOR, 6, 0, "Copies one fragment from TMEM to global memory.", **_ONE_FRAGMENT),
        Instruction("tmem_ld", SCALAR, 1, 0x30, "Reads a fragment.", "fragment: number", writes="word i in lane i"),
        Instruction(
            "tmem_st",
            SCALAR,
            2,
            0x30,
            "Writes a word for each active lane.",
            "fragment: number",
            "value: word i in lane i",
        ),
        Instruction(
            "tmem_softmax",
            SCALAR,
            3,
            0x30,
            "Softmax over the 32 scores of each row of two tiles, `stride` apart.",
            "scores: fragment number",
            "p: fragment number",
            writes="rs2, once all of P is in TMEM",
        ),
        Instruction(
            "read_register",
            TENSOR,
            OURS,
            0x00,
            "Reads a register below 0x100, once all earlier instructions have taken effect.",
            "offset: of the register",
            writes="its value",
        ),
        Instruction("clear_fault", TENSOR, OURS, 0x01, "Forgets the faults of all earlier instructions."),
        Instruction("load_word", TENSOR, OURS, 0x02, "Reads one word.", "address: TMEM or SMEM", writes="the word"),
        Instruction("store_word", TENSOR, OURS, 0x03, "Writes one word.", "address: TMEM or SMEM", "value: the word"),
        Instruction(
            "copy_in", TENSOR, OURS, 0x04, "Gathers global rows, `load_stride` apart, into one dense block.", **_COPY
        ),
        Instruction(
            "copy_out", TENSOR, OURS, 0x05, "Scatters a dense block to global rows, `store_stride` apart.", **_COPY
        ),
        Instruction("bwgmma_zero", TENSOR, OURS, 0x06, "C = A @ B, starting from +0 without reading C.", **_PRODUCT),
        Instruction(
            "convert_tile",
            TENSOR,
            OURS,
            0x08,
            "Converts two 16x16 tiles, `stride` apart, into one A operand.",
            **_CONVERT,
        ),
        Instruction(
            "convert_rows",
            TENSOR,
            OURS,
            0x09,
            "Converts a dense array.",
            **_CONVERT,
            rd="count: of rows of 32 elements",
        ),
        Instruction("softmax_first", TENSOR, OURS, 0x0C, "Online softmax over the first block of keys.", **_ONLINE),
        Instruction(
            "softmax_next",
            TENSOR,
            OURS,
            0x0D,
            "Online softmax over a later block.",
            **_ONLINE,
            rd="previous: TMEM address of the last state, which may be rs2",
        ),
        Instruction("rescale", TENSOR, OURS, 0x0E, "Multiplies each row by the correction in its state.", **_ROWS),
        Instruction("normalize", TENSOR, OURS, 0x0F, "Divides each row by the sum in its state.", **_ROWS),
        Instruction(
            "convert_word",
            TENSOR,
            OURS,
            0x20,
            "Converts to E4M3, or with `clamp` to UE5M3, into one byte of rd.",
            "source: FP32",
            "random: 32 bits",
            "word: to merge into",
            writes="that word with byte `byte_sel` replaced",
            flags=(("byte_sel", 2), ("neg", 1), ("abs", 1), ("clamp", 1)),
        ),
        *(
            Instruction(f"set_{name}", TENSOR, OURS, 0x40 + n, f"Sets `{name}`.", "value: the new setting")
            for n, name in enumerate(SETTINGS)
        ),
    )
}
_BY_BITS = {(each.fixed, each.bits): each for each in INSTRUCTIONS.values()}
_MASKS = {fixed for fixed, _ in _BY_BITS}


def instruction_of(word: int) -> Instruction | None:
    return next((each for mask in _MASKS if (each := _BY_BITS.get((mask, word & mask)))), None)
