"""Use of peak as a user meets it: in C on a real core's RTL, from the driver's call to its return."""

from collections.abc import Iterator
from typing import Any

from benchmarks.c_jobs import HEAD_SIZE, Call, attention, gemm
from benchmarks.common import table

SYSTEM = {"cpu": "vexriscv", "memory": "ddr3"}
LARGE = 512, 512, 512
GEMMS = (LARGE, (496, 528, 544), (256, 256, 256), (272, 240, 288), (128, 128, 2048), (32, 768, 768))
DECODING = ((1, 1536, 576), (1, 1552, 592))
ATTENTIONS = ((512, False), (500, False), (528, False), (512, True), (528, True))


def cycles_of(call: Call, **options: Any) -> int:
    return call.run(**SYSTEM | options).cycles[0]


def use_of_peak(call: Call, **options: Any) -> float:
    return call.use_of_peak(cycles_of(call, **options))


def bytes_a_cycle(call: Call, **options: Any) -> float:
    """Of B, in a product with one row."""
    return call.macs / cycles_of(call, **options)


def _in_both_layouts(shape: tuple[int, int, int], recipe: str | None = None, **options: Any) -> list[str]:
    calls = (gemm(*shape, transposed=transposed, recipe=recipe) for transposed in (False, True))
    if shape[0] == 1:
        figures = [f"{bytes_a_cycle(call, **options):.1f} bytes a cycle" for call in calls]
    else:
        figures = [f"{use_of_peak(call, **options):.1%}" for call in calls]
    return [f"{f'`{recipe}`' if recipe else 'GEMM'} {' x '.join(map(str, shape))}", *figures]


def _rows(**options: Any) -> Iterator[list[str]]:
    for shape in (*GEMMS, *DECODING):
        yield _in_both_layouts(shape, **options)
    for recipe in ("rowwise", "block128"):
        yield _in_both_layouts(LARGE, recipe, **options)
    for size, causal in ATTENTIONS:
        share = use_of_peak(attention(size, size, causal=causal), **options)
        yield [f"{'Causal attention' if causal else 'Attention'} {size} x {size}, d = {HEAD_SIZE}", f"{share:.1%}", ""]
    yield ["GEMM 1 x 16 x 16", f"{cycles_of(gemm(1, 16, 16), **options):,} cycles", ""]


def run() -> None:
    table(("Job", "Behind `ddr3`", "With B transposed"), _rows())
    print(f"\nOn PicoRV32, the first gets {use_of_peak(gemm(*LARGE), cpu='picorv32'):.1%}.")


def behind_dram() -> None:
    table(("Job", "Behind `dram`", "With B transposed"), _rows(memory="dram"))
    print(f"\nAt a latency of 200, the first gets {use_of_peak(gemm(*LARGE), memory='dram', latency=200):.1%}.")
