"""`python -m assurance.exhaustive [NAME...]`: every input through the Verilog, against ml_dtypes or float64."""

import functools
import sys
from collections.abc import Callable

import numpy as np

from bwgmma.model import softmax_constants as const
from bwgmma.model.config import LONGEST_ROW, ConvertConfig, DotConfig, MmaConfig, SoftmaxConfig
from bwgmma.model.convert import Conversion
from bwgmma.model.formats import E4M3, FP32, Format
from bwgmma.model.matrices import pack
from bwgmma.model.modes import Saturate
from bwgmma.model.w4_constants import CODE_BITS, GROUP, TABLE_BYTES
from bwgmma.progress import Progress
from bwgmma.rtl.mma.expander import Expander
from bwgmma.rtl.softmax.exponential import Exponential
from bwgmma.rtl.softmax.layouts import MANTISSA_BITS
from bwgmma.rtl.softmax.total import Reciprocal
from bwgmma.rtl.verilog import export
from bwgmma.tb.sim.job import Job
from bwgmma.tb.sim.operations import run_convert
from bwgmma.tb.sim.simulation import Simulation
from bwgmma.tb.toolchain import process

CONVERTER = ConvertConfig(lanes=16, generator=False)
PIECE = 1 << 24
WORKERS = 2
EXPONENTIAL_LIMIT, RECIPROCAL_LIMIT = 1.5 * 2**-15, 2**-15


def converter(fmt: Format) -> tuple[bool, str]:
    """Nearest even, unsaturated. NaNs are compared by class, and negative inputs to an unsigned format with 0."""
    simulation = Simulation(CONVERTER, "verilator")
    simulation.build()

    def mismatches(start: int) -> int:
        words = np.arange(PIECE, dtype=np.uint32) + np.uint32(start)
        x, got = words.view(np.float32), run_convert(simulation, words, Conversion(fmt, saturate=Saturate.NONE))[0]
        with np.errstate(all="ignore"):
            wanted = (x if fmt.signed else np.where(x <= 0, np.float32(0), x)).astype(fmt.dtype)
            differ = np.flatnonzero(got != wanted.view(np.uint8))
            return int((~(np.isnan(got[differ].view(fmt.dtype)) & np.isnan(wanted[differ]))).sum())

    wrong, starts = 0, range(0, 2**32, PIECE)
    with process.workers(WORKERS) as pool, Progress(fmt.name) as progress:
        for done, each in enumerate(pool.map(mismatches, starts), 1):
            wrong += each
            progress.report(done / len(starts))
    return wrong == 0, f"{len(starts) * PIECE:,} inputs, {wrong:,} mismatches"


def _relative_error(weights: np.ndarray, exact: np.ndarray, limit: float) -> tuple[bool, str]:
    right_shift, mantissa = np.divmod(weights.view("<u4")[:, 0].astype(np.int32), 1 << MANTISSA_BITS)
    error = np.abs(np.ldexp(mantissa, -const.CURVE_OUT_BITS - right_shift) / exact - 1).max()
    return error < limit, f"{len(exact):,} inputs, relative error up to 2^{np.log2(error):.2f}"


def exponential() -> tuple[bool, str]:
    """Every difference that the stage can hold, at a scale of 1."""
    gaps = np.arange(2 ** (const.GAP_INT_BITS + const.GAP_BITS)) / 2**const.GAP_BITS
    simulation = Simulation(SoftmaxConfig(), "verilator", design=export(Exponential(1, 0), "exponential"))
    inputs = {
        "i_scores": (-gaps).astype(FP32.dtype),
        "i_maximum": np.zeros(1, FP32.dtype),
        "i_scale": np.ones(1, FP32.dtype),
    }
    weights = simulation.run(Job({"i": len(gaps), "o": len(gaps)}, inputs))["o_weights"]
    return _relative_error(weights, np.exp(-gaps), EXPONENTIAL_LIMIT)


def reciprocal() -> tuple[bool, str]:
    """Every value of the bits that it reads, in every binade of a sum."""
    significands = np.arange(2**const.CURVE_IN_BITS, dtype=np.uint64) + np.uint64(2**const.CURVE_IN_BITS)
    shifts = np.arange(LONGEST_ROW.bit_length(), dtype=np.uint64) + np.uint64(const.SUM_BITS - const.CURVE_IN_BITS)
    totals, width = (significands << shifts[:, None]).reshape(-1), const.SUM_BITS + LONGEST_ROW.bit_length()
    simulation = Simulation(SoftmaxConfig(), "verilator", design=export(Reciprocal(width, 0), "reciprocal"))
    inputs = {"i_total": totals[:, None].view(np.uint8)[:, : -(-width // 8)]}
    weights = simulation.run(Job({"i": len(totals), "o": len(totals)}, inputs))["o_inverse"]
    return _relative_error(weights, 2.0**const.SUM_BITS / totals, RECIPROCAL_LIMIT)


def expander() -> tuple[bool, str]:
    """In each build, each multiplier meets every number in every place of the table, and each lane picks them all."""
    multipliers, first = (each.reshape(-1, 1) for each in np.indices((256, 256), np.uint8))
    lanes = np.arange(GROUP, dtype=np.uint8)
    tables = first + 17 * np.arange(TABLE_BYTES, dtype=np.uint8)
    codes = (lanes + lanes // TABLE_BYTES + first) % TABLE_BYTES
    entries, factors = (x.view(E4M3.dtype).astype(float) for x in (np.take_along_axis(tables, codes, 1), multipliers))
    wanted = np.clip(entries * factors, -E4M3.largest, E4M3.largest).astype(E4M3.dtype)
    wanted = np.where(np.isnan(wanted), 0xFF, wanted.view(np.uint8))
    inputs = {"i_codes": pack(codes, CODE_BITS), "i_multiplier": multipliers, "i_table": tables}
    wrong = 0
    for config in (MmaConfig(), *(MmaConfig(dot_units, DotConfig(fpga=True)) for dot_units in (16, 1))):
        simulation = Simulation(config, "verilator", design=export(Expander(config), "expander"))
        wrong += int((simulation.run(Job({"i": len(codes), "o": len(codes)}, inputs))["o_data"] != wanted).sum())
    return wrong == 0, f"{len(codes):,} columns in each of three builds, {wrong:,} mismatches"


CHECKS: dict[str, Callable[[], tuple[bool, str]]] = {
    each.__name__: each for each in (exponential, reciprocal, expander)
}
CHECKS |= {fmt.name: functools.partial(converter, fmt) for fmt in CONVERTER.formats}


def main(names: list[str]) -> int | str:
    if unknown := set(names) - CHECKS.keys():
        return f"there is no check {min(unknown)!r}, only {', '.join(CHECKS)}"
    failures = 0
    for name in names or CHECKS:
        passed, summary = CHECKS[name]()
        print(f"{name:12} {summary}  {'ok' if passed else 'FAILED'}", flush=True)
        failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
