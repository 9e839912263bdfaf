"""The C driver. Its sources here are joined into one file, into which the tables and the compiled schedules go."""

import dataclasses
from pathlib import Path

import numpy as np

from bwgmma.api.attention import MOST_KEYS_IN_ALL, WIDEST_HEAD
from bwgmma.firmware.c_header import defines, format_defines
from bwgmma.model.config import TILE_K
from bwgmma.model.formats import FORMATS
from bwgmma.model.linear import BLOCK, PAIR, Pairing
from bwgmma.model.modes import Rounding
from bwgmma.model.tile import jobs, registers
from bwgmma.model.tile.constants import MOST_KEYS, SMEM_BASE, Fault, log2
from bwgmma.model.tile.settings import SETTINGS
from bwgmma.model.vector_constants import ACTIVATIONS
from bwgmma.programs.attention.schedule import Attention
from bwgmma.programs.attention.variants import BiasedAttention
from bwgmma.programs.compiler import program_of
from bwgmma.programs.gemm.schedule import Gemm
from bwgmma.programs.job import Job
from bwgmma.programs.layout import fp32_bits
from bwgmma.programs.linear.schedule import Linear
from bwgmma.programs.quantize.schedule import Quantize

SCHEDULES: dict[str, type[Job]] = {
    "gemm": Gemm,
    "linear": Linear,
    "quantize": Quantize,
    "attention": Attention,
    "biased_attention": BiasedAttention,
}
SOURCES = ("common.c", "arrays.c", "tasks.c", "quantize.c", "linear.c", "gemm.c", "attention.c")
MARK = "/* generated */\n"
WORDS_A_LINE = 8


def driver_files() -> dict[str, str]:
    header, *sources = (Path(__file__).with_name(name).read_text() for name in ("bwgmma_driver.h", *SOURCES))
    return {
        "bwgmma_driver.h": header.replace(MARK, _public()),
        "bwgmma_driver.c": "\n".join(sources).replace(MARK, _private()),
    }


def _whole_fragments(words: int) -> int:
    return -(-words // jobs.WORDS_A_FRAGMENT) * jobs.WORDS_A_FRAGMENT


def _public() -> str:
    faults = {f"FAULT_{fault.name}": fault for fault in Fault} | {"FAULT_STOPPED": jobs.STOPPED}
    record = {"RECORD_WORDS": _whole_fragments(max(len(kind.field_names()) for kind in SCHEDULES.values()))}
    pairings, roundings = {each.name: each for each in Pairing if each}, {f"ROUND_{x.name}": x for x in Rounding}
    return "\n".join([format_defines(for_jobs=True), *map(defines, (ACTIVATIONS, pairings, roundings, faults, record))])


def _array(declaration: str, words: list[int]) -> str:
    lines = (words[first : first + WORDS_A_LINE] for first in range(0, len(words), WORDS_A_LINE))
    rows = "".join("    " + " ".join(f"0x{word:X}u," for word in line) + "\n" for line in lines)
    return f"static const {declaration} = {{\n{rows}}};\n"


def _defaults(name: str) -> str:
    """A function that gives a record's optional fields their usual values."""
    own_fields = dataclasses.fields(SCHEDULES[name])[len(Job.field_names()) :]  # The links are written at the start.
    optional = (field for field in own_fields if isinstance(field.default, int))
    lines = "".join(f"    record[{name.upper()}_{field.name.upper()}] = {field.default:#x}u;\n" for field in optional)
    return f"INLINE void {name}_defaults(uint32_t *record) {{\n{lines}}}\n"


def _private() -> str:
    limits = {"MOST_BLOCK": MOST_KEYS, "MOST_KEYS_IN_ALL": MOST_KEYS_IN_ALL, "WIDEST_HEAD": WIDEST_HEAD}
    limits |= {"BLOCK": BLOCK, "PAIR": PAIR, "LAST_ACTIVATION": max(ACTIVATIONS.values())}
    limits["LONGEST_RANDOM_ROW"] = TILE_K * SETTINGS["random_pitch"].high
    limits |= {"MEMORY_LIMIT": SMEM_BASE, "JOB_LIMIT": jobs.JOB_LIMIT, "QUANTIZE_FIELDS": len(Quantize.field_names())}
    bits = {name: getattr(registers, name) for name in ("BUSY", "JOB_ENDED", "ACKNOWLEDGE_JOB", "STOP_JOB")}
    offsets = {f"AT_{name}": registers.address_of(name) for name in registers.REGISTERS if "setting_" not in name}
    by_code = sorted(FORMATS.values(), key=lambda fmt: fmt.port_code)
    scales = np.array([size**-0.5 for size in range(1, WIDEST_HEAD + 1)], np.float32).view(np.uint32)
    parts = [
        *map(defines, (limits, bits, offsets)),
        _array("uint8_t bits_log[]", [log2(fmt.storage_bits) for fmt in by_code]),
        "/* 1 over each FP8 format's largest number, in FP32. */\n"
        + _array("uint32_t inverse_largest[]", [fp32_bits(1 / fmt.largest) if fmt.bits == 8 else 0 for fmt in by_code]),
        "/* 1 / sqrt(size) in FP32, from size 1. */\n" + _array("uint32_t usual_scales[]", scales.tolist()),
    ]
    for name, kind in SCHEDULES.items():
        fields, program = kind.field_names(), list(program_of(kind).words)
        places = ",\n".join(f"    {name.upper()}_{field.upper()}" for field in fields)
        parts += [
            f"enum {{\n{places}\n}};\n",
            defines({f"{name}_SIZES": jobs.job_sizes(len(fields), len(program))}),
            _array(f"uint32_t {name}_program[{_whole_fragments(len(program))}] BWGMMA_ALIGNED", program),
            _defaults(name),
        ]
    return "\n".join(parts)
