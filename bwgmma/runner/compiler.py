"""C to an RV32IM executable, with Zig's clang, which brings its own linker and compiler runtime."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from bwgmma.files.atomic import whole_file
from bwgmma.reference.c_header import c_header
from bwgmma.tb import process, tools
from bwgmma.tb.cache import cache_root

KERNELS = Path(__file__).parents[1] / "kernels"
FLAGS = (
    *("-target", "riscv32-freestanding-none", "-mcpu=generic_rv32+m", "-O2", "-g", "-Wall"),
    *("-ffreestanding", "-fno-sanitize=all", "-mno-relax"),  # No register but sp means anything to the runner.
)
START = """#include "bwgmma.h"
int main(void) __attribute__((weak));
__attribute__((weak)) void _start(void) { bwgmma_exit(main()); }
"""


def compile_kernel(sources: Sequence[Path], output: Path, defines: Sequence[str] = ()) -> None:
    """The sources can include `bwgmma.h`. Warp 0 starts in `main`, whose result is the exit status."""
    for source in sources:
        if not source.is_file():
            raise ValueError(f"the source file {source} does not exist")
    zig = tools.find(tools.ZIG)
    caches = {name: str(cache_root() / "zig") for name in ("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR")}
    with tempfile.TemporaryDirectory(prefix="bwgmma-") as name:
        folder = Path(name)
        (folder / "bwgmma.h").write_text(c_header())
        (folder / "start.c").write_text(START)
        files = [*(source.absolute() for source in sources), folder / "start.c", "-o", folder / "kernel.elf"]
        options = [*FLAGS, f"-I{folder}", *(f"-D{each}" for each in defines)]
        if warnings := process.run([zig.path, "cc", *options, *files], env=zig.environment() | caches).strip():
            process.notice(warnings)
        with whole_file(output) as file:
            file.write((folder / "kernel.elf").read_bytes())
