"""Which settings each instruction reads, and which can be set before a loop rather than in it."""

from collections import defaultdict
from collections.abc import Sequence

from bwgmma.model.tile.constants import WORD
from bwgmma.model.tile.settings import SETTINGS
from bwgmma.model.tile.vector_modes import MODE
from bwgmma.programs.compiler.blocks import HELD, Block, Line, Liveness, loops

_PRODUCT = "a_format b_format c_format b_transposed depth integer_saturate sparse positions"
_SCALES = "scaled scale_format a_scales b_scales"
_SUBMATRICES = "tile_width tile_height extent"
_SOFTMAX = "scale keys diagonal window_start masked mask boost"
_CONVERSION = "convert_to rounding saturate seed random_row"
_VECTOR = "vector_rows vector_columns factor addend"
CAPTURED = {
    name: tuple(settings.split())
    for name, settings in {
        "store_word": "",
        "copy_in": "load_stride",
        "copy_out": "store_stride",
        "load_tiles": f"load_stride {_SUBMATRICES}",
        "store_tiles": f"store_stride {_SUBMATRICES}",
        "bwgmma_zero": f"{_PRODUCT} {_SCALES}",
        "multiply_tiles": f"{_PRODUCT} {_SCALES} steps columns pitch",
        "softmax_first": _SOFTMAX,
        "softmax_next": _SOFTMAX,
        "rescale": "",
        "normalize": "",
        "convert_tile": f"{_CONVERSION} convert_from convert_scale mx stride",
        "convert_rows": f"{_CONVERSION} convert_from convert_scale mx",
        "vector_map": _VECTOR,
        "vector_convert": f"{_VECTOR} {_CONVERSION} random_pitch",
        "vector_sum": _VECTOR,
        "vector_max": _VECTOR,
    }.items()
}
# The formats are missing, since theirs depend on the build.
AT_START = {name: int(each.reset) & WORD for name, each in SETTINGS.items() if each.reset is not None} | {HELD: 0}


def captured_in_mode(captured: tuple[str, ...], mode: int) -> tuple[str, ...]:
    """A vector instruction reads `factor` and `addend` only if its mode asks for them."""
    unused = [name for name in ("factor", "addend") if not (mode >> MODE[name].start) % 2 ** len(MODE[name])]
    return tuple(name for name in captured if name not in unused)


def may_fault(line: Line) -> bool:
    """Whether a line that writes a setting could be refused for its value."""
    setting, value = SETTINGS.get(line.written or ""), line.operands[0]
    if setting is None:
        return False
    return not setting.changed_by(value) if isinstance(value, int) else setting.high < WORD


def hoist_settings(blocks: Sequence[Block], live: Liveness) -> None:
    """Also sets before a loop what only ever gets one value in it. Folding then drops the lines in the loop."""
    for header, places in loops(blocks).items():
        lines = [line for block in blocks[places] for line in block.lines]
        written = {line.written for line in lines}
        ways = defaultdict[str | None, set[Line]](set)
        for line in lines:
            if line.is_setting and line.written not in live[header]:
                ways[line.written].add(line)
        for line, *others in ways.values():
            if not others and line.operands[0] not in written and (line in header.lines or not may_fault(line)):
                blocks[places.start - 1].lines.append(line)
