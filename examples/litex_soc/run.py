"""Runs the driver's GEMM on a LiteX SoC in LiteX's simulator, checks every bit, and prints the use of peak.

python examples/litex_soc/run.py [--shape M N K] [--b-transposed] [--bus-bits 64] [--ddr3-bits 32]
"""

import argparse
import logging
import math
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import litex.soc
import ml_dtypes
import numpy as np
import simulation
from soc import ROM_BYTES, Widths, make_soc

import bwgmma
from bwgmma.firmware.driver import driver_files
from bwgmma.model.config import TILE_K
from bwgmma.model.tile.constants import Fault
from bwgmma.runner.compiler import FLAGS
from bwgmma.runner.elf import Kernel, read_kernel
from bwgmma.tb.designs import design_of
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import process, tools

HERE = Path(__file__).parent
LITEX = Path(litex.soc.__path__[0])
DATA_BYTES = 64 << 10  # Of the firmware. Its stack grows down from the end of these, and the matrices follow.
LARGEST = 4096
WIDEST_WORD = 64  # Of any controller here, in bytes. The dump of the result reads whole words.


def compile_firmware(headers: dict[str, str], job: dict[str, int], folder: Path) -> Kernel:
    (folder / "generated").mkdir()
    for name, text in (headers | driver_files()).items():
        (folder / name).write_text(text)
    includes = [folder, LITEX / "cores" / "cpu" / "vexriscv", LITEX / "software" / "include"]
    options = [*(f"-I{each}" for each in includes), *(f"-DJOB_{name}={value}u" for name, value in job.items())]
    options += ["-include", "generated/mem.h"]  # It tells the driver where the tile is.
    files = ["-T", HERE / "firmware.ld", HERE / "firmware.c", "bwgmma_driver.c", "-o", "firmware.elf"]
    zig = tools.find(tools.ZIG)
    process.run([zig.path, "cc", *FLAGS, *options, *files], cwd=folder, env=zig.environment())
    return read_kernel(folder / "firmware.elf")


def image_of(firmware: Kernel, start: int, size: int) -> bytes:
    image = bytearray(size)
    for where, data in firmware.segments:
        if start <= where.start < start + size:
            image[where.start - start : where.start - start + len(data)] = data
    return bytes(image)


def prepare(
    a: np.ndarray, b: np.ndarray, b_transposed: bool, config: bwgmma.TileConfig, widths: Widths, folder: Path
) -> Any:
    """The SoC, generated in `folder`, with the firmware and the operands in its memories."""
    empty = make_soc(config, widths)  # For its memory map, which the firmware needs first.
    (m, k), n, sdram = a.shape, b.shape[1], empty.mem_map["main_ram"]
    start = sdram + DATA_BYTES
    result = start + math.ceil((a.size + b.size) / WIDEST_WORD) * WIDEST_WORD
    places = {"STACK": start, "A": start, "B": start + a.size, "D": result}
    job = {"M": m, "N": n, "K": k, "B_TRANSPOSED": int(b_transposed)} | places
    firmware = compile_firmware(simulation.headers(empty), job, folder)
    data = image_of(firmware, sdram, DATA_BYTES) + a.tobytes() + (b.T if b_transposed else b).tobytes()
    soc = make_soc(config, widths, image_of(firmware, empty.mem_map["rom"], ROM_BYTES), data)
    simulation.generate(soc, design_of(config), folder)
    return soc


def cycles_of(printed: str, wanted: np.ndarray) -> int:
    """What the firmware measured, once all that it printed has proved right."""
    told = {
        name: int(value, 16) for name, value in re.findall(r"\b(status|cycles|last|outside) (\w{8})$", printed, re.M)
    }
    dump = b"".join(bytes.fromhex(word)[::-1] for word in re.findall(r"^dump ((?:\w{16})+)$", printed, re.M))
    if len(told) < 4 or len(dump) < wanted.nbytes:
        raise ToolError("the simulation ended before the firmware did")
    if told["status"]:
        raise ToolError(f"the driver returned the fault {told['status']}")
    if told["outside"] != Fault.BUS:
        raise ToolError(f"a job with its result past the SDRAM's end returned {told['outside']}, not the fault BUS")
    words = wanted.view("<u4").ravel()
    if wrong := np.count_nonzero(np.frombuffer(dump, "<u4", words.size) != words):
        raise ToolError(f"{wrong:,} of the {words.size:,} results in the SDRAM differ from the golden model's")
    if told["last"] != words[-1]:
        raise ToolError("the result is right in the SDRAM, but the CPU read a stale word from its cache")
    return told["cycles"]


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--shape", type=int, nargs=3, default=[256] * 3, metavar=("M", "N", "K"))
    parser.add_argument("--b-transposed", action="store_true", help="store B as [n][k]")
    parser.add_argument("--bus-bits", type=int, choices=(32, 64), default=Widths.bus, help="of the system bus")
    parser.add_argument("--ddr3-bits", type=int, choices=(8, 16, 32, 64), default=Widths.ddr3, help="of the SDRAM")
    options = parser.parse_args()
    m, n, k = options.shape
    if not all(1 <= size <= LARGEST for size in options.shape) or n % 16 or k % 16:
        parser.error(f"sizes go from 1 to {LARGEST}, and the rows here are dense, so N and K must be multiples of 16")
    logging.disable(logging.WARNING)  # LiteX describes every step.

    config, rng = bwgmma.TileConfig(), np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(ml_dtypes.float8_e4m3fn) for shape in ((m, k), (k, n)))
    try:
        with tempfile.TemporaryDirectory(prefix="bwgmma-") as name:
            soc = prepare(a, b, options.b_transposed, config, Widths(options.bus_bits, options.ddr3_bits), Path(name))
            cycles = cycles_of(simulation.simulate(soc, Path(name)), bwgmma.gemm(a, b))
    except ToolError as error:
        sys.exit(f"error: {error}")
    peak = config.dot_units * TILE_K
    print(f"GEMM {m} x {n} x {k}: all {m * n:,} results have the golden model's bits")
    print(f"{cycles:,} cycles from the driver's call to its return: {m * n * k / (cycles * peak):.1%} of peak")


if __name__ == "__main__":
    main()
