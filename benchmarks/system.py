"""Use of peak as a user meets it: in C on a real core's RTL, from the driver's call to its return."""

from collections.abc import Iterator
from itertools import chain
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


def _figure(call: Call, **options: Any) -> str:
    if call.result.shape[0] == 1:
        return f"{bytes_a_cycle(call, **options):.1f} bytes a cycle"
    return f"{use_of_peak(call, **options):.1%}"


def gemm_rows(*shapes: tuple[int, int, int], recipe: str | None = None) -> Iterator[tuple[str, ...]]:
    for shape in shapes:
        figures = (_figure(gemm(*shape, transposed=transposed, recipe=recipe)) for transposed in (False, True))
        yield f"{f'`{recipe}`' if recipe else 'GEMM'} {' x '.join(map(str, shape))}", *figures


def attention_rows() -> Iterator[tuple[str, ...]]:
    for size, causal in ATTENTIONS:
        name = f"{'Causal attention' if causal else 'Attention'} {size} x {size}, d = {HEAD_SIZE}"
        yield name, _figure(attention(size, size, causal=causal)), ""


def other_systems() -> Iterator[tuple[str, ...]]:
    yield "GEMM 512 x 512 x 512, on PicoRV32", _figure(gemm(*LARGE), cpu="picorv32")
    for name, call in (
        ("GEMM 512 x 512 x 512", gemm(*LARGE)),
        ("GEMM 256 x 256 x 256", gemm(256, 256, 256)),
        ("GEMM 1 x 1536 x 576, B transposed", gemm(*DECODING[0], transposed=True)),
        (f"Attention 512 x 512, d = {HEAD_SIZE}", attention(512, 512)),
    ):
        yield f"{name}, behind `dram`", _figure(call, memory="dram")
    yield "GEMM 512 x 512 x 512, at a latency of 200", _figure(gemm(*LARGE), memory="dram", latency=200)


def run() -> None:
    recipes = (gemm_rows(LARGE, recipe=recipe) for recipe in ("rowwise", "block128"))
    table(
        ("Job", "Behind `ddr3`", "With B transposed"), chain(gemm_rows(*GEMMS, *DECODING), *recipes, attention_rows())
    )
    print(f"\nGEMM 1 x 16 x 16 takes {cycles_of(gemm(1, 16, 16)):,} cycles.\n")
    table(("Job and system", "Figure"), other_systems())
