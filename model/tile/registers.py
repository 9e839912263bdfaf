"""The map of the AXI4-Lite subordinate: SMEM from offset 0, and these registers from `REGISTER_BASE`."""

from collections.abc import Iterable
from dataclasses import dataclass

from bwgmma.model.formats import Format
from bwgmma.model.profiles import Aligned
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.constants import LANES

OFFSET_BITS = 24  # Higher address bits are the interconnect's business.
REGISTER_BASE = 0x10_0000
READABLE_BY_INSTRUCTION = 0x100
IDENTITY = 0x4257_4701  # "BWG", and version 1 of this map.
CLEAR_FAULT, ZERO_COUNTERS = 1, 2


@dataclass(frozen=True)
class Register:
    name: str
    offset: int
    access: str
    meaning: str


# An offset never changes once it is released. Each group ends in a gap, from which its new registers take theirs.
_BUILD = {
    "identity": (0x000, f"0x{IDENTITY:08X}"),
    "dot_units": (0x004, "dot units in the array"),
    "lanes": (0x008, "lanes of softmax and rescaling"),
    "tmem_bytes": (0x00C, "the size of TMEM"),
    "smem_bytes": (0x010, "the size of SMEM"),
    "operand_formats": (0x014, "a bit for each format code that A and B may have"),
    "exact_formats": (0x018, "those of them under the profile `exact`"),
    "accumulator_formats": (0x01C, "the same for C"),
    "convert_sources": (0x020, "the same for `convert_from`"),
    "convert_targets": (0x024, "the same for `convert_to`"),
    "features": (0x028, "bit 0 block scales, 1 sparsity, 2 the converter's scales, 3 its generator"),
    "reset_format": (0x02C, "the format of A, B and P at reset"),
}
_FAULT = {
    "fault": (0x040, "the cause of the earliest fault, or 0"),
    "fault_instruction": (0x044, "its instruction word, or 0 for an access to SMEM over the bus"),
    "fault_index": (0x048, "how many instructions and SMEM accesses the tile had accepted before it"),
}
# Each engine's two counters: ENGINE_busy and array_after_ENGINE.
_ENGINES = {
    "array": (0x088, 0x0A8),
    "load": (0x08C, 0x0AC),
    "store": (0x090, 0x0B0),
    "softmax": (0x094, 0x0B4),
    "vector": (0x098, 0x0B8),
    "scalar": (0x09C, 0x0BC),
}
_COUNTERS = {
    "cycles": (0x080, "clock cycles"),
    "instructions": (0x084, "instructions and SMEM accesses that were dispatched"),
    **{
        f"{engine}_busy": (
            offset,
            "cycles in which the " + ("dot units took operands" if engine == "array" else f"{engine} engine had work"),
        )
        for engine, (offset, _) in _ENGINES.items()
    },
    "array_no_work": (0x0A0, "array idle: it had no instruction"),
    "array_operands": (0x0A4, "array idle: its pipeline was filling or draining, or a bank was taken"),
    **{
        f"array_after_{engine}": (offset, f"array idle: its next instruction waited for the {engine} engine")
        for engine, (_, offset) in _ENGINES.items()
    },
    "queue_full": (0x0C0, "cycles in which an instruction waited for a place in its engine's queue"),
    "bank_conflict": (0x0C4, "cycles in which an access waited for a bank"),
    "bus_read_wait": (0x0C8, "cycles in which a copy waited for read data"),
    "bus_write_wait": (0x0CC, "cycles in which write data waited for the bus"),
}
BUILD, FAULT, COUNTERS = (
    {name: meaning for name, (_, meaning) in group.items()} for group in (_BUILD, _FAULT, _COUNTERS)
)
ARRAY_IDLE = tuple(name for name, meaning in COUNTERS.items() if meaning.startswith("array idle"))
ENGINES = tuple(_ENGINES)
# The bits of the port `activity`. Its width is released, so a later engine shows in the counters only.
ACTIVITY = ("array", "load", "store", "softmax", "vector", "scalar")

REGISTERS = {
    register.name: register
    for register in (
        *(Register(name, offset, "r", meaning) for name, (offset, meaning) in (_BUILD | _FAULT | _COUNTERS).items()),
        Register("status", 0x100, "r", "bit 0: the tile has work left; bit 1: a fault is recorded"),
        Register("control", 0x104, "w", "bit 0 clears the fault; bit 1 zeroes the counters"),
        Register("mask", 0x110, "rw", "the window's lane mask"),
        Register("rs1", 0x114, "rw", "its rs1"),
        Register("rd", 0x118, "rw", "its rd"),
        Register("instruction", 0x11C, "w", "a write issues this word with the window's operands"),
        *(Register(f"rs2_{n}", 0x120 + 4 * n, "rw", f"lane {n} of the window's rs2") for n in range(LANES)),
        *(
            Register(f"answer_{n}", 0x130 + 4 * n, "r", f"lane {n} of the window's last answer; a read waits for it")
            for n in range(LANES)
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
