"""The map of the AXI4-Lite subordinate: SMEM from offset 0, and these registers from `REGISTER_BASE`."""

from collections.abc import Iterable
from dataclasses import dataclass

from bwgmma.model.formats import Format
from bwgmma.model.profiles import Aligned
from bwgmma.model.tile.config import TileConfig

OFFSET_BITS = 24  # Higher address bits are the interconnect's business.
REGISTER_BASE = 0x10_0000
READABLE_BY_INSTRUCTION = 0x100
IDENTITY = 0x4257_4701  # "BWG", and version 1 of this map.
ENGINES = ("array", "load", "store", "softmax", "vector", "scalar")
CLEAR_FAULT, ZERO_COUNTERS = 1, 2

BUILD = {
    "identity": f"0x{IDENTITY:08X}",
    "dot_units": "dot units in the array",
    "lanes": "lanes of softmax and rescaling",
    "tmem_bytes": "the size of TMEM",
    "smem_bytes": "the size of SMEM",
    "operand_formats": "a bit for each format code that A and B may have",
    "exact_formats": "those of them under the profile `exact`",
    "accumulator_formats": "the same for C",
    "convert_sources": "the same for `convert_from`",
    "convert_targets": "the same for `convert_to`",
    "features": "bit 0 block scales, 1 sparsity, 2 the converter's scales, 3 its generator",
    "reset_format": "the format of A, B and P at reset",
}
FAULT = {
    "fault": "the cause of the earliest fault, or 0",
    "fault_instruction": "its instruction word, or 0 for an access to SMEM over the bus",
    "fault_index": "how many instructions and SMEM accesses the tile had accepted before it",
}
COUNTERS = {
    "cycles": "clock cycles",
    "instructions": "instructions and SMEM accesses that were dispatched",
    "array_busy": "cycles in which the dot units took operands",
    **{f"{engine}_busy": f"cycles in which the {engine} engine had work under way" for engine in ENGINES[1:]},
    "array_no_work": "array idle: it had no instruction",
    "array_operands": "array idle: its pipeline was filling or draining, or a bank was taken",
    **{
        f"array_after_{engine}": f"array idle: its next instruction waited for the {engine} engine"
        for engine in ENGINES
    },
    "queue_full": "cycles in which an instruction waited for a place in its engine's queue",
    "bank_conflict": "cycles in which an access waited for a bank",
    "bus_read_wait": "cycles in which a copy waited for read data",
    "bus_write_wait": "cycles in which write data waited for the bus",
}
ARRAY_IDLE = tuple(name for name, meaning in COUNTERS.items() if meaning.startswith("array idle"))


@dataclass(frozen=True)
class Register:
    name: str
    offset: int
    access: str
    meaning: str


def _run(first: int, access: str, meanings: dict[str, str]) -> list[Register]:
    return [Register(name, first + 4 * n, access, meaning) for n, (name, meaning) in enumerate(meanings.items())]


REGISTERS = {
    register.name: register
    for register in (
        *_run(0x000, "r", BUILD),
        *_run(0x040, "r", FAULT),
        *_run(0x080, "r", COUNTERS),
        Register("status", 0x100, "r", "bit 0: the tile has work left; bit 1: a fault is recorded"),
        Register("control", 0x104, "w", "bit 0 clears the fault; bit 1 zeroes the counters"),
        *_run(0x110, "rw", {"mask": "the window's lane mask", "rs1": "its rs1", "rd": "its rd"}),
        Register("instruction", 0x11C, "w", "a write issues this word with the window's operands"),
        *_run(0x120, "rw", {f"rs2_{lane}": f"lane {lane} of the window's rs2" for lane in range(4)}),
        *_run(
            0x130,
            "r",
            {f"answer_{lane}": f"lane {lane} of the window's last answer; a read waits for it" for lane in range(4)},
        ),
    )
}
WINDOW_RESET = {name: int(name == "mask") for name, each in REGISTERS.items() if each.access == "rw"}


def address_of(name: str) -> int:
    return REGISTER_BASE + REGISTERS[name].offset


def build_registers(config: TileConfig) -> dict[str, int]:
    def bits(formats: Iterable[Format]) -> int:
        return sum(1 << fmt.port_code for fmt in formats)

    features = (config.dot.scales, config.sparse, config.converter.scales, config.generator)
    assert config.reset_format is not None
    return {
        "identity": IDENTITY,
        "dot_units": config.dot_units,
        "lanes": config.lanes,
        "tmem_bytes": config.tmem_bytes,
        "smem_bytes": config.smem_bytes,
        "operand_formats": bits(config.dot.formats),
        "exact_formats": bits(fmt for fmt, rule in config.dot.rules.items() if not isinstance(rule, Aligned)),
        "accumulator_formats": bits(config.accumulators),
        "convert_sources": bits(config.converter.sources),
        "convert_targets": bits(config.converter.formats),
        "features": sum(built << n for n, built in enumerate(features)),
        "reset_format": config.reset_format.port_code,
    }
