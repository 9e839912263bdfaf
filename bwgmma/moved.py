"""Modules that have moved since a release. Importing one by its old name gives the module itself."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# (old package, new package): the modules that went from one to the other. What lies inside one has moved with it.
_MOVES = {
    ("rtl", "rtl.lib"): "adder block formats logic pipeline ram rounder slices streams",
    ("rtl", "rtl.export"): "axi_stream design rtlil",
    ("rtl", "rtl.mma"): "column_store stationary",
    ("rtl.tile", "rtl.tile.frontend"): "control decoder dispatch scoreboard settings status",
    ("rtl.tile", "rtl.tile.engines"): "array copies scalar softmax vector",
    ("rtl.tile", "rtl.tile.memory"): "access banks",
    ("rtl.tile", "rtl.tile.dma"): "axi bursts",
    ("rtl.tile", "rtl.softmax"): "running_sum",
    ("tb", "tb.toolchain"): "cache fpga icarus process synthesis tools verilator",
    ("tb", "tb.sim"): "cocotb_launch drivers job launch operations player simulation tile traffic",
}
_RENAMES = {
    "model.build_options": "cli.builds",
    "tb.benches.scenes": "tb.benches.directed",
    "rtl.tile.row_scaling": "rtl.vector.multiplier",
}
MOVED = {
    f"bwgmma.{old}": f"bwgmma.{new}"
    for old, new in (
        *((f"{was}.{name}", f"{now}.{name}") for (was, now), names in _MOVES.items() for name in names.split()),
        *_RENAMES.items(),
    )
}


class _Alias(Loader):
    def __init__(self, target: str) -> None:
        self._target = target

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._target)  # The import gives what stands there.


class _Finder(MetaPathFinder):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        old = next((each for each in MOVED if f"{fullname}.".startswith(f"{each}.")), None)
        return None if old is None else ModuleSpec(fullname, _Alias(MOVED[old] + fullname.removeprefix(old)))


sys.meta_path.insert(0, _Finder())
