"""The LiteX SoC with its DDR3: how closely the memory `ddr3` follows it, and the use of peak that C gets there."""

from collections.abc import Callable
from functools import partial

from benchmarks.c_jobs import Call, attention, gemm, grouped_attention, quantize
from benchmarks.common import table

TOLERANCE = 0.03
COMPARED: dict[str, Callable[[], Call]] = {
    "GEMM 256 x 256 x 256": partial(gemm, 256, 256, 256),
    "GEMM 200 x 336 x 144, B transposed": partial(gemm, 200, 336, 144, transposed=True),
    "GEMM 384 x 256 x 32": partial(gemm, 384, 256, 32),
    "GEMM 64 x 128 x 2048, B transposed": partial(gemm, 64, 128, 2048, transposed=True),
    "GEMM 16 x 4096 x 64": partial(gemm, 16, 4096, 64),
    "`rowwise` 128 x 192 x 576, B transposed": partial(gemm, 128, 192, 576, transposed=True, recipe="rowwise"),
    "`block128` 64 x 512 x 256": partial(gemm, 64, 512, 256, recipe="block128"),
    "Decoding: GEMM 1 x 768 x 768": partial(gemm, 1, 768, 768),
    "Decoding: `rowwise` 1 x 1536 x 576, B transposed": partial(gemm, 1, 1536, 576, transposed=True, recipe="rowwise"),
    "Quantise 128 x 1536": partial(quantize, 128, 1536),
    "Attention 256 x 256 x 64": partial(attention, 256, 256),
    "Decoding: attention of 9 heads over 1,024 keys": partial(grouped_attention, 1, 1024),
}
CALLS: dict[str, Callable[[], Call]] = {
    "GEMM 512 x 512 x 512": partial(gemm, 512, 512, 512),
    "GEMM 496 x 528 x 544": partial(gemm, 496, 528, 544),
    "GEMM 256 x 256 x 256": partial(gemm, 256, 256, 256),
    "GEMM 272 x 240 x 288": partial(gemm, 272, 240, 288),
    "`rowwise` 512 x 512 x 512, B transposed": partial(gemm, 512, 512, 512, transposed=True, recipe="rowwise"),
    "`rowwise` 496 x 528 x 544, B transposed": partial(gemm, 496, 528, 544, transposed=True, recipe="rowwise"),
    "Attention 512 x 512 x 64": partial(attention, 512, 512),
    "Attention 500 x 500 x 64": partial(attention, 500, 500),
    "Attention 528 x 528 x 64": partial(attention, 528, 528),
    "GEMM 1 x 16 x 16": partial(gemm, 1, 16, 16),
}


def cycles_of_the_tile(call: Call) -> tuple[int, int]:
    """In the SoC, and behind `ddr3`. Beside the emulator the clock runs only while the tile has work."""
    return sum(call.run(cpu="litex").busy), call.run(backend="verilator", memory="ddr3").cycles[0]


def compare() -> None:
    errors = []

    def row(name: str, call: Call) -> tuple[str, ...]:
        real, modelled = cycles_of_the_tile(call)
        errors.append(modelled / real - 1)
        return name, f"{real:,}", f"{modelled:,}", f"{errors[-1]:+.1%}"

    table(("Job", "Cycles in the SoC", "Behind `ddr3`", "Difference"), (row(n, make()) for n, make in COMPARED.items()))
    if max(map(abs, errors)) > TOLERANCE:
        raise AssertionError(f"`ddr3` is more than {TOLERANCE:.0%} from the SoC")


def use_of_peak() -> None:
    def row(name: str, call: Call) -> tuple[str, ...]:
        outcome = call.run(cpu="litex")
        [cycles] = outcome.cycles
        return name, f"{cycles:,}", f"{cycles - sum(outcome.busy):,}", f"{call.use_of_peak(cycles):.1%}"

    table(("Call", "Cycles", "Of those, the CPU's", "Use of peak"), (row(name, make()) for name, make in CALLS.items()))
