"""The tile's fixed sizes and addresses, and the causes of its faults."""

import enum

from bwgmma.model.config import TILE_M

WORD = 2**32 - 1
LANES = 4
FRAGMENT = 4 * LANES  # Bytes.
FRAGMENT_SIZE = 4  # A size, as in AXI, is the logarithm of the bytes.
SMEM_BASE = 0xFF00_0000  # Global memory lies below.
STATE_BYTES = TILE_M * FRAGMENT  # Online softmax keeps a fragment for each row.
MOST_KEYS = 256
MOST_ROWS = 4096
MOST_TILES = 16  # Along K or along N, in one `multiply_tiles`.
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


def log2(value: int) -> int:
    return value.bit_length() - 1


def fragments(size: int) -> int:
    return -(-size // FRAGMENT)
