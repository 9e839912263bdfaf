"""Verilator builds. A design is compiled once, and then linked to each main program that drives it.

The compiler is called directly: Verilator's makefiles refuse paths with spaces, and would compile its
run-time library again for every design.
"""

import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from bwgmma.rtl.export.design import Design
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import process, tools
from bwgmma.tb.toolchain.cache import cached, digest

VERILATOR_FLAGS = ("--cc", "--vpi", "--prefix", "Vtop", "-O3", "-Wno-fatal", "-Wno-lint")
# These passes would specialise each instance's code. Shared code builds and runs several times faster.
SHARE_INSTANCES = ("-fno-gate", "-fno-dfg", "-fno-merge-cond")
# A multiplexer on data is a branch that no processor can predict.
GCC_BRANCHLESS = (
    *("-fno-thread-jumps", "-fno-tree-dominator-opts", "-fno-tree-sink"),
    "--param=max-rtl-if-conversion-insns=50",
    "--param=max-rtl-if-conversion-predictable-cost=200",
    "--param=max-rtl-if-conversion-unpredictable-cost=200",
)
TRACE = ("--trace", "--trace-depth", "1")  # The whole hierarchy would take gigabytes of VCD.
COVERAGE = ("--coverage-line", "--coverage-toggle", "--coverage-max-width", "512")
RUNTIME = ("verilated", "verilated_threads", "verilated_vpi", "verilated_dpi", "verilated_vcd_c", "verilated_cov")
COMPILERS = 2


def power_up_arguments(seed: int) -> list[str]:
    """Starts every register and memory at a random value."""
    return ["+verilator+rand+reset+2", f"+verilator+seed+{seed % (2**31 - 1) + 1}"]


class VerilatorBuild:
    def __init__(self, design: Design, *, waves: bool = False, coverage: bool = False) -> None:
        self._design, self._waves, self._coverage = design, waves, coverage
        self._tool = tools.find(tools.VERILATOR)
        self._env = self._tool.environment()
        root = Path(process.run([self._tool.path, "--getenv", "VERILATOR_ROOT"], env=self._env).strip())
        self._include = root / "include"
        self._compiler = self._find_compiler()
        self._toolchain = digest(self._tool, self._compiler, Path(__file__).read_bytes())
        self._key = f"{design.top}-{digest(self._toolchain, design.text, waves, coverage)}"
        self._objects = cached(f"verilator/{self._key}", self._compile_design)

    def link(self, main: Path, libraries: Sequence[str] = ()) -> Path:
        """An executable of the design and a C++ file that holds `main`."""

        def make(folder: Path) -> None:
            runtime = cached(f"verilator/runtime-{self._toolchain}", self._compile_runtime)
            objects = [*sorted(self._objects.glob("*.o")), *sorted(runtime.glob("*.o"))]
            self._cxx("-O2", f"-I{self._objects}", main, *objects, "-o", folder / "run", *libraries, "-ldl")

        return cached(f"verilator/{self._key}-{main.stem}-{digest(main.read_bytes(), libraries)}", make) / "run"

    def _find_compiler(self) -> str:
        configured = re.search(r"^CXX = (\S+)", (self._include / "verilated.mk").read_text(), re.MULTILINE)
        for name in (os.environ.get("CXX"), configured and configured[1], "c++"):
            if name and (found := shutil.which(name, path=self._env["PATH"])):
                return found
        raise ToolError("Verilator needs a C++ compiler, and none is on PATH or named by CXX")

    def _compile_design(self, folder: Path) -> None:
        design = self._design
        process.notice(f"building {design.top} with Verilator; later runs will use the cache")
        ports = {"clk": 1, "rst": 1, **design.inputs, **design.outputs}
        (folder / "design.v").write_text(design.text)
        (folder / "ports.h").write_text("".join(f"PORT({name}, {-(-bits // 8)})\n" for name, bits in ports.items()))
        # cocotb sees the ports alone, which leaves Verilator free to optimise the rest.
        public = "".join(f'public_flat_rw -module "{design.top}" -var "{name}"\n' for name in ports)
        instances = Counter(re.findall(rf"^  ({design.top}_\w+) ", design.text, re.MULTILINE))
        shared = "".join(f'no_inline -module "{name}"\n' for name, count in instances.items() if count > 1)
        (folder / "ports.vlt").write_text("`verilator_config\n" + public + shared)
        options = [*VERILATOR_FLAGS, *SHARE_INSTANCES, "--timescale", "1ns/1ps"]
        options += TRACE * self._waves + COVERAGE * self._coverage
        files = ["--top-module", design.top, "-Mdir", ".", "ports.vlt", "design.v"]
        process.run([self._tool.path, *options, *files], cwd=folder, env=self._env)

        # Few large files, because each one spends a second on Verilator's headers.
        sources = sorted(folder.glob("Vtop*.cpp"), key=lambda path: (path.stat().st_size, path.name))
        cold = [path for path in sources if re.search("Slow|Syms|Trace", path.name)]
        hot = [path for path in sources if path not in cold]
        is_gcc = "Free Software Foundation" in process.run([self._compiler, "--version"], env=self._env)
        fast = ("-O2", *GCC_BRANCHLESS * is_gcc)
        # Code that instances share runs many times a cycle, and so repays the slower compilation.
        once = [path for path in hot if "root" in path.name or not shared]
        groups = [(("-O1",), once[n::COMPILERS]) for n in range(COMPILERS)]
        groups += [(fast, [path for path in hot if path not in once]), (("-O0",), cold)]
        for n, (_, group) in enumerate(groups):
            (folder / f"part{n}.cpp").write_text("".join(f'#include "{path.name}"\n' for path in group))
        self._compile_all([(flags, folder / f"part{n}.cpp") for n, (flags, _) in enumerate(groups)], folder)
        for path in folder.glob("*.cpp"):
            path.unlink()

    def _compile_runtime(self, folder: Path) -> None:
        self._compile_all([(["-O1"], self._include / f"{name}.cpp") for name in RUNTIME], folder)

    def _compile_all(self, sources: Sequence[tuple[Sequence[str], Path]], folder: Path) -> None:
        with process.workers(COMPILERS) as pool:
            jobs = [
                pool.submit(self._cxx, *flags, "-c", path, "-o", folder / f"{path.stem}.o") for flags, path in sources
            ]
            for job in jobs:
                job.result()

    def _cxx(self, *arguments: str | Path) -> None:
        flags = ["-std=gnu++17", "-w", "-pthread", f"-I{self._include}", f"-I{self._include / 'vltstd'}"]
        defines = ["-DVM_VPI=1", f"-DVM_TRACE={int(self._waves)}", f"-DVM_COVERAGE={int(self._coverage)}", "-DVM_SC=0"]
        process.run([self._compiler, *flags, *defines, *arguments], env=self._env)
