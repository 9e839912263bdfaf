"""Command lines and the environment that start a simulator under cocotb."""

import os
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

import find_libpython
from cocotb_tools import config

from bwgmma.rtl.export.design import Design
from bwgmma.tb.toolchain import icarus, tools
from bwgmma.tb.toolchain.verilator import VerilatorBuild

PLAYER_PATH = Path(__file__).parents[1]  # Where `sim.player` is found.


def icarus_command(design: Design, language: str, waves: bool) -> list[str | Path]:
    program = icarus.build(design, language=language, waves=waves)
    return [icarus.runner(), "-n", "-m", config.lib_entry("vpi", "icarus"), program, "-fst" if waves else "-none"]


def verilator_command(build: VerilatorBuild, waves: bool) -> list[str | Path]:
    main = config.share_dir / "lib" / "verilator" / "verilator.cpp"
    libraries = [
        f"-DCOCOTB_VERSION={version('cocotb')}",  # Only names the executable in the cache.
        f"-L{config.libs_dir}",
        *("-Xlinker", "-rpath", "-Xlinker", str(config.libs_dir)),
        "-lcocotbvpi_verilator",
        "-rdynamic",
    ]
    return [build.link(main, libraries, optimised=False), *["--trace"] * waves]


def environment(top: str, test_module: str, simulator: str) -> dict[str, str]:
    # Settings meant for the user's own cocotb tests must not steer ours.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("COCOTB_", "GPI_", "PYTEST_"))}
    return env | {
        "GPI_USERS": f"{_libpython()};{config.pygpi_entry_point()}",
        "PYGPI_PYTHON_BIN": sys.executable,
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in (PLAYER_PATH, *sys.path) if path),
        "TOPLEVEL_LANG": "verilog",
        "COCOTB_TOPLEVEL": top,
        "COCOTB_TEST_MODULES": test_module,
        "COCOTB_TRUST_INERTIAL_WRITES": str(int(simulator == "verilator")),
        "COCOTB_REWRITE_ASSERTION_FILES": "",
        "OPENBLAS_NUM_THREADS": "1",
    }


@cache
def _libpython() -> str:
    """cocotb embeds Python, and some systems ship the interpreter without its shared library."""
    if found := os.environ.get("LIBPYTHON_LOC") or find_libpython.find_libpython():
        return found
    release = "{}.{}".format(*sys.version_info)
    prefix = tools.conda_environment("python", (f"python={release}",), f"libpython{release} is missing")
    return str(prefix / "lib" / f"libpython{release}.so.1.0")
