"""The C++ compiler for Verilator's output, and what all designs share: its run-time library and its headers.

The compiler is called directly: Verilator's makefiles refuse paths with spaces, and would compile the library
again for every design.
"""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import process
from bwgmma.tb.toolchain.cache import cached, digest
from bwgmma.tb.toolchain.tools import Tool

# For datapaths, where a multiplexer is a branch that no processor can predict. Control is quicker with branches.
GCC_BRANCHLESS = (
    *("-fno-thread-jumps", "-fno-tree-dominator-opts", "-fno-tree-sink"),
    "--param=max-rtl-if-conversion-insns=50",
    "--param=max-rtl-if-conversion-predictable-cost=200",
    "--param=max-rtl-if-conversion-unpredictable-cost=200",
)
# Nothing here catches an exception, so the compiler is spared the code for them.
QUICKER = ("-pipe", "-fno-exceptions", "-fno-asynchronous-unwind-tables")
RUNTIME = ("verilated", "verilated_threads", "verilated_vpi", "verilated_dpi")
HEADERS = ("verilated.h", "verilated_vpi.h", "verilated_dpi.h")


def includes(names: Sequence[str]) -> str:
    return "".join(f'#include "{name}"\n' for name in names)


class Compiler:
    def __init__(self, verilator: Tool, *, waves: bool, coverage: bool) -> None:
        self._env = verilator.environment()
        include = Path(process.run([verilator.path, "--getenv", "VERILATOR_ROOT"], env=self._env).strip()) / "include"
        self._path = self._find(include)
        banner = process.run([self._path, "--version"], env=self._env)
        self._is_gcc = "Free Software Foundation" in banner
        self._runtime = [*RUNTIME, *["verilated_vcd_c"] * waves, *["verilated_cov"] * coverage]
        self._flags = [
            *("-std=gnu++17", "-w", "-pthread", *QUICKER, f"-I{include}", f"-I{include / 'vltstd'}"),
            *("-DVM_VPI=1", f"-DVM_TRACE={int(waves)}", f"-DVM_COVERAGE={int(coverage)}", "-DVM_SC=0"),
        ]
        self.identity = digest(verilator, self._path, banner, self._flags, Path(__file__).read_bytes())

    def compile(self, source: Path, level: int, *options: str) -> None:
        """Leaves the object file beside the source. `level` is that of -O."""
        if self._is_gcc:
            options = (*options, "-include", str(self._headers(optimised=level > 0)), *GCC_BRANCHLESS * (level > 1))
        self._run(f"-O{level}", *options, "-c", source, "-o", source.with_suffix(".o"))

    def link(self, objects: Sequence[Path], executable: Path, libraries: Sequence[str]) -> None:
        runtime = cached(f"verilator/runtime-{self.identity}", self._compile_runtime)
        self._run(*objects, runtime / "runtime.o", "-o", executable, *libraries, "-ldl")

    def _compile_runtime(self, folder: Path) -> None:
        """Unoptimised, since what a design calls in every cycle is inline in the headers."""
        (source := folder / "runtime.cpp").write_text(includes([f"{name}.cpp" for name in self._runtime]))
        self.compile(source, 0)

    def _headers(self, *, optimised: bool) -> Path:
        """Precompiled, which saves over a second for each file. GCC needs one with optimisation and one without."""

        def make(folder: Path) -> None:
            (header := folder / "headers.h").write_text(includes(HEADERS))
            self._run(f"-O{int(optimised)}", "-x", "c++-header", header, "-o", f"{header}.gch")

        return cached(f"verilator/headers-{self.identity}-O{int(optimised)}", make) / "headers.h"

    def _find(self, include: Path) -> str:
        configured = re.search(r"^CXX = (\S+)", (include / "verilated.mk").read_text(), re.MULTILINE)
        for name in (os.environ.get("CXX"), configured and configured[1], "c++"):
            if name and (found := shutil.which(name, path=self._env["PATH"])):
                return found
        raise ToolError("Verilator needs a C++ compiler, and none is on PATH or named by CXX")

    def _run(self, *arguments: str | Path) -> None:
        process.run([self._path, *self._flags, *arguments], env=self._env)
