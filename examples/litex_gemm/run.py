"""Runs the driver's GEMM on the simulated LiteX SoC, checks every bit, and prints the use of peak.

python examples/litex_gemm/run.py [--shape M N K] [--b-transposed] [--bus-bits 64] [--ddr3-bits 32]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import bwgmma
from bwgmma.model.tile.constants import Fault
from bwgmma.soc.design import Widths
from bwgmma.soc.simulation import Outcome, describe, run_program

LARGEST = 4096
TILE = bwgmma.TileConfig()


def multiply(a: np.ndarray, b: np.ndarray, b_transposed: bool, widths: Widths) -> Outcome:
    (m, k), n = a.shape, b.shape[1]
    values = {"M": m, "N": n, "K": k, "B_TRANSPOSED": int(b_transposed)}
    values["SDRAM_BYTES"] = describe(TILE, widths).sdram_bytes
    with tempfile.TemporaryDirectory(prefix="bwgmma-") as folder:
        operands = Path(folder) / "operands.bin"
        operands.write_bytes(a.tobytes() + (b.T if b_transposed else b).tobytes())
        quoted = json.dumps(json.dumps(str(operands), ensure_ascii=False), ensure_ascii=False)  # For C and assembly.
        defines = [f"OPERANDS={quoted}", *(f"{name}={value}u" for name, value in values.items())]
        source, limit = Path(__file__).with_name("gemm.c"), 10**6 + m * n * k
        return run_program([source], dump=["d", "report"], defines=defines, config=TILE, widths=widths, limit=limit)


def cycles_of(outcome: Outcome, wanted: np.ndarray) -> int:
    """What the program measured, once all that it reports has proved right."""
    cycles, last_word, outside = np.frombuffer(outcome.dumps["report"], "<u4").tolist()
    words = wanted.view("<u4").ravel()
    if outcome.status:
        raise bwgmma.ToolError(f"the driver returned the fault {outcome.status}")
    if outside != Fault.BUS:
        raise bwgmma.ToolError(f"a job with its result past the SDRAM's end returned {outside}, not the fault BUS")
    if wrong := np.count_nonzero(np.frombuffer(outcome.dumps["d"], "<u4") != words):
        raise bwgmma.ToolError(f"{wrong:,} of the {words.size:,} results in the SDRAM differ from the golden model's")
    if last_word != words[-1]:
        raise bwgmma.ToolError("the result is right in the SDRAM, but the CPU read a stale word from its cache")
    return cycles


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--shape", type=int, nargs=3, default=[256] * 3, metavar=("M", "N", "K"))
    parser.add_argument("--b-transposed", action="store_true", help="store B as [n][k]")
    parser.add_argument("--bus-bits", type=int, choices=(32, 64), default=Widths().bus, help="of the system bus")
    parser.add_argument("--ddr3-bits", type=int, choices=(8, 16, 32, 64), default=Widths().ddr3, help="of the SDRAM")
    options = parser.parse_args()
    m, n, k = options.shape
    if not all(1 <= size <= LARGEST for size in options.shape) or n % 16 or k % 16:
        parser.error(f"sizes go from 1 to {LARGEST}, and the rows here are dense, so N and K must be multiples of 16")

    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(ml_dtypes.float8_e4m3fn) for shape in ((m, k), (k, n)))
    try:
        outcome = multiply(a, b, options.b_transposed, Widths(options.bus_bits, options.ddr3_bits))
        cycles = cycles_of(outcome, bwgmma.gemm(a, b))
    except bwgmma.ToolError as error:
        sys.exit(f"error: {error}")
    share = m * n * k / (cycles * TILE.array.macs_per_cycle)
    print(f"GEMM {m} x {n} x {k}: all {m * n:,} results have the golden model's bits")
    print(f"{cycles:,} cycles from the driver's call to its return: {share:.1%} of peak")


if __name__ == "__main__":
    main()
