"""LiteX's own simulator, which is Verilator under its event loop, with its tools from conda-forge."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from litex.build.sim.config import SimConfig
from litex.soc.integration import export

from bwgmma.rtl.export.design import Design
from bwgmma.tb.toolchain import process, tools
from bwgmma.tb.toolchain.cache import cached, digest
from bwgmma.tb.toolchain.verilator import PASSES_LEFT_OUT, sharing_settings

PACKAGES = (*tools.VERILATOR.packages, "make", "libevent", "json-c", "zlib")
# Variables of LiteX's and Verilator's makefiles. All but the first only shorten the build.
MAKE_VARIABLES = {
    "CC": "gcc -std=gnu17",  # LiteX's C is not valid as C23, which GCC now expects.
    "MODULES": "clocker serial2console",
    "INC_DIR": " ".join(PASSES_LEFT_OUT),  # It goes to Verilator as it is.
    "USER_CPPFLAGS": "-g0",
    "VM_PARALLEL_BUILDS": "0",  # One file, in the place of hundreds that each read the same large headers.
}


def headers(soc: Any) -> dict[str, str]:
    """What LiteX's `Builder` would write. That itself insists on the BIOS's C library, which we do without."""
    soc.finalize()
    return {
        "generated/mem.h": export.get_mem_header(soc.mem_regions),
        "generated/soc.h": export.get_soc_header(soc.constants),
        "generated/csr.h": export.get_csr_header(soc.csr_regions, soc.constants, soc.mem_regions["csr"].origin),
    }


def generate(soc: Any, tile: Design, folder: Path) -> None:
    """Writes the SoC's Verilog, its memories' contents, and LiteX's script that builds them."""
    config = SimConfig()
    config.add_clocker("sys_clk", freq_hz=soc.sys_clk_freq)
    config.add_module("serial2console", "serial")
    settings = ["`verilator_config", 'tracing_off -file "*"', *sharing_settings(tile), ""]
    (folder / "settings.vlt").write_text("\n".join(settings))
    soc.platform.sources.insert(0, ("settings.vlt", "verilog", "work"))
    soc.build(build_dir=str(folder), run=False, sim_config=config, opt_level="O1")


def simulate(soc: Any, folder: Path) -> str:
    """What the generated SoC prints. It reads its memories' contents as it starts, so one build serves all programs."""
    prefix = tools.conda_environment("litex", PACKAGES, "LiteX's simulator needs Verilator, libevent and json-c")

    def build(built: Path) -> None:
        process.notice("building the SoC with LiteX's makefiles, which takes minutes; later runs will use the cache")
        process.run(["bash", "build_sim.sh"], cwd=folder, env=_environment(prefix))
        shutil.move(folder / "obj_dir" / "Vsim", built)
        shutil.move(folder / "modules", built)

    undated = [re.sub(r"//.*", "", (folder / path).read_text()) for path, *_ in soc.platform.sources]
    built = cached(f"verilator/litex-{digest(prefix, MAKE_VARIABLES, undated)}", build)
    (folder / "modules").symlink_to(built / "modules")
    return process.run([built / "Vsim"], cwd=folder)


def _environment(prefix: Path) -> dict[str, str]:
    variables = [f"{name}={value}".replace(" ", r"\ ") for name, value in MAKE_VARIABLES.items()]
    return {name: value for name, value in os.environ.items() if name != "VERILATOR_ROOT"} | {
        "PATH": os.pathsep.join([str(prefix / "bin"), *os.get_exec_path()]),
        "MAKEFLAGS": " ".join(["-s", *variables]),
        "CPATH": str(prefix / "include"),
        "LIBRARY_PATH": str(prefix / "lib"),
        "LD_RUN_PATH": str(prefix / "lib"),
    }
