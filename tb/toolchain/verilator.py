"""Verilator builds. A design is compiled once, and then linked to each main program that drives it."""

import re
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bwgmma.rtl.export.design import Design
from bwgmma.tb.toolchain import process, tools
from bwgmma.tb.toolchain.cache import cached, digest
from bwgmma.tb.toolchain.cxx import Compiler, includes

COMMON_FLAGS = ("--cc", "-O3", "-Wno-fatal", "-Wno-lint", "--timescale", "1ns/1ps")
VERILATOR_FLAGS = (*COMMON_FLAGS, "--vpi", "--prefix", "Vtop")
# The first would specialise each instance's code, and shared code builds and runs several times faster.
# The second would turn multiplexers into branches.
PASSES_LEFT_OUT = ("-fno-dfg", "-fno-merge-cond")
TOP_LEVEL_ONLY = ("--trace-depth", "1")  # Our units' whole hierarchy would take gigabytes of VCD.
FOREIGN = ("--x-assign", "unique", "--x-initial", "unique", "--no-timing")  # An X follows the power-up arguments.
COVERAGE = ("--coverage-line", "--coverage-toggle", "--coverage-max-width", "512")
COMPILERS = 2
UNIFORM_POWER_UPS = ("+verilator+rand+reset+0", "+verilator+rand+reset+1")  # All zeros, and all ones.


def power_up_arguments(seed: int) -> list[str]:
    """Starts every register and memory at a random value."""
    return ["+verilator+rand+reset+2", f"+verilator+seed+{seed % (2**31 - 1) + 1}"]


def _shared_modules(design: Design) -> dict[str, list[str]]:
    """The modules whose instances will share one copy of the code, each with its inputs but the clock."""
    instances = Counter(re.findall(rf"^  ({design.top}_\w+) ", design.text, re.MULTILINE))
    return {
        module: re.findall(r"^  input (?:\[.*\] )?(?!clk;)(\w+);", body, re.MULTILINE)
        for module, body in re.findall(r"^module (\w+)(.*?)^endmodule", design.text, re.MULTILINE | re.DOTALL)
        if instances[module] > 1
    }


def sharing_settings(design: Design) -> list[str]:
    """Lines for a .vlt file, which with `PASSES_LEFT_OUT` make a module's instances share its code."""
    settings = []
    for module, inputs in _shared_modules(design).items():
        # A public input stops the gate pass, which would otherwise fold each instance's drivers into its code.
        settings += [f'no_inline -module "{module}"']
        settings += [f'public_flat_rd -module "{module}" -var "{name}"' for name in inputs]
    return settings


def _with_headers(source: Path) -> list[bytes]:
    """A C++ file, and the headers that it includes by a path from its own folder."""
    text = source.read_bytes()
    headers = [source.parent / name.decode() for name in re.findall(rb'^#include "(.+)"', text, re.MULTILINE)]
    return [text, *(each for header in headers if header.is_file() for each in _with_headers(header))]


@dataclass(frozen=True)
class Companion:
    """A small second design for a main program, which knows it as the class V`top`. `files` may include headers."""

    name: str
    top: str
    files: dict[str, str]


class VerilatorBuild:
    """A build that is not `optimised` takes about half the time, which repays itself in a short run."""

    def __init__(self, design: Design, *, waves: bool = False, coverage: bool = False, optimised: bool = True) -> None:
        self._design, self._optimised = design, optimised
        trace = ("--trace", *TOP_LEVEL_ONLY * (not design.foreign))
        self._flags = trace * waves + COVERAGE * coverage + FOREIGN * design.foreign
        self._tool = tools.find(tools.VERILATOR)
        self._compiler = Compiler(self._tool, waves=waves, coverage=coverage)
        method = self._compiler.identity, Path(__file__).read_bytes(), self._flags, optimised
        self._key = f"{design.top}-{digest(method, design.text)}"
        self._objects = cached(f"verilator/{self._key}", self._compile_design)

    def link(
        self, main: Path, libraries: Sequence[str] = (), *, optimised: bool = True, beside: Companion | None = None
    ) -> Path:
        """An executable of the design and a C++ file that holds `main`."""
        designs = [self._objects, *([self._companion(beside)] if beside else [])]

        def make(folder: Path) -> None:
            source = Path(shutil.copyfile(main, folder / "main.cpp"))
            self._compiler.compile(source, int(optimised), *(f"-I{each}" for each in (*designs, main.parent)))
            objects = [source.with_suffix(".o"), *(path for each in designs for path in sorted(each.glob("*.o")))]
            self._compiler.link(objects, folder / "run", libraries)

        name = f"{self._key}-{main.stem}-{digest(_with_headers(main), libraries, optimised, beside)}"
        return cached(f"verilator/{name}", make) / "run"

    def _companion(self, design: Companion) -> Path:
        def make(folder: Path) -> None:
            process.notice(f"building {design.name} with Verilator; later runs will use the cache")
            for name, text in design.files.items():
                (folder / name).write_text(text)
            verilog = [name for name in design.files if name.endswith(".v")]
            command = [self._tool.path, *COMMON_FLAGS, "--top-module", design.top, "-Mdir", ".", *verilog]
            process.run(command, cwd=folder, env=self._tool.environment())
            sources = sorted(path.name for path in folder.glob("*.cpp"))
            (whole := folder / "whole.cpp").write_text(includes(sources))
            self._compiler.compile(whole, 1)

        return cached(f"verilator/{design.name}-{digest(self._compiler.identity, COMMON_FLAGS, design)}", make)

    def _compile_design(self, folder: Path) -> None:
        process.notice(f"building {self._design.top} with Verilator; later runs will use the cache")
        shared = _shared_modules(self._design)
        self._verilate(folder)
        sources = sorted(folder.glob("Vtop*.cpp"), key=lambda path: (path.stat().st_size, path.name))
        cold = [path for path in sources if re.search("Slow|Syms|Trace|Dpi|Vtop.cpp", path.name)]
        # Code that instances share runs many times a cycle, and so repays the slower compilation.
        repeated = [path for path in sources if path not in cold and shared and "root" not in path.name]
        once = [path for path in sources if path not in (*cold, *repeated)]
        groups = [(2, repeated), *((1, once[n::COMPILERS]) for n in range(COMPILERS)), (0, cold)]
        groups = groups if self._optimised else [(0, sources)]
        with process.workers(COMPILERS) as pool:
            jobs = []
            for n, (level, group) in enumerate(each for each in groups if each[1]):
                (part := folder / f"part{n}.cpp").write_text(includes([path.name for path in group]))
                jobs.append(pool.submit(self._compiler.compile, part, level))
            for job in jobs:
                job.result()
        for path in folder.glob("*.cpp"):
            path.unlink()

    def _verilate(self, folder: Path) -> None:
        design = self._design
        ports = {"clk": 1, "rst": 1, **design.inputs, **design.outputs}
        (folder / "design.v").write_text(design.text)
        (folder / "ports.h").write_text("".join(f"PORT({name}, {-(-bits // 8)})\n" for name, bits in ports.items()))
        # cocotb sees the ports alone, which leaves Verilator free to optimise the rest.
        settings = [f'public_flat_rw -module "{design.top}" -var "{name}"' for name in ports]
        settings += sharing_settings(design)
        (folder / "ports.vlt").write_text("\n".join(["`verilator_config", *settings, ""]))
        files = ["--top-module", design.top, "-Mdir", ".", "ports.vlt", "design.v"]
        command = [self._tool.path, *VERILATOR_FLAGS, *PASSES_LEFT_OUT, *self._flags, *files]
        process.run(command, cwd=folder, env=self._tool.environment())
