"""Calls of the C driver on arrays from Python, timed by the program itself."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bwgmma.model.tile.isa import FRAGMENT
from bwgmma.runner.compiler import compile_kernel
from bwgmma.runner.run import run_kernel

GUARD = 0xFF  # A NaN in every format that has one.
DUMPED = ("statuses", "cycles", "arena")
# The arena starts in the first bank of `ddr3`, under every CPU.
PROGRAM = """#include "bwgmma_driver.h"
#define ARENA_BYTES {size}
extern uint8_t arena[];
__asm__(".data; .balign 16384; .globl arena; arena: .incbin \\"{image}\\"; .size arena, . - arena; .text");
int32_t statuses[{count}];
uint32_t cycles[{count}];
{definitions}
int main(void) {{
    uint32_t start;
    int32_t status;
{calls}
    return 0;
}}
"""
CALL = "    start = bwgmma_cycles(), status = {call}, cycles[{n}] = bwgmma_cycles() - start, statuses[{n}] = status;"


class Placed(NamedTuple):
    """An array in the arena. Its `strides` count elements."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    def __str__(self) -> str:
        return f"(void *)(arena + {self.offset})"

    def within(self, arena: np.ndarray) -> np.ndarray:
        size = self.dtype.itemsize
        return np.ndarray(self.shape, self.dtype, arena.data, self.offset, [size * each for each in self.strides])


class Outcome(NamedTuple):
    statuses: list[int]
    cycles: list[int]
    arena: np.ndarray
    busy: list[int]  # In the LiteX SoC, the cycles of each stretch of the tile's work.


class Calls:
    """One C program, with its arrays side by side between guard bytes."""

    def __init__(self, definitions: str = "") -> None:
        self.arena = np.full(FRAGMENT, GUARD, np.uint8)
        self._definitions, self._calls = [definitions], list[str]()

    def place(self, values: np.ndarray, gaps: Sequence[int] = ()) -> Placed:
        """Rows start on fragments. `gaps` are more fragments after each row, each matrix, and so on."""
        size = values.dtype.itemsize
        strides, extent = [1], -(-values.shape[-1] * size // FRAGMENT) * FRAGMENT
        for count, gap in zip(values.shape[-2::-1], [*gaps, *[0] * values.ndim], strict=False):
            strides.insert(0, (extent + FRAGMENT * gap) // size)
            extent = strides[0] * size * count
        placed = Placed(len(self.arena), values.shape, tuple(strides), values.dtype)
        self.arena = np.concatenate([self.arena, np.full(extent + FRAGMENT, GUARD, np.uint8)])
        placed.within(self.arena)[...] = values
        return placed

    def job(self, kind: str, fields: Mapping[str, object]) -> str:
        """Defines a job, and gives a pointer to it."""
        name = f"job{len(self._definitions)}"
        values = ", ".join(
            f".{key} = {int(value) if isinstance(value, bool) else value}" for key, value in fields.items()
        )
        self._definitions.append(f"const bwgmma_{kind}_job {name} = {{{values}}};")
        return f"&{name}"

    def call(self, expression: str) -> None:
        self._calls.append(CALL.format(n=len(self._calls), call=expression))

    def add(self, kind: str, **fields: object) -> None:
        self.call(f"bwgmma_{kind}({self.job(kind, fields)})")

    def run(self, **options: Any) -> Outcome:
        """With the options of `run_kernel`; or with `cpu="litex"` in the LiteX SoC, with those of `run_program`."""
        with tempfile.TemporaryDirectory(prefix="bwgmma-") as name:
            image, source, elf = (Path(name) / each for each in ("arena.bin", "calls.c", "calls.elf"))
            self.arena.tofile(image)
            parts = {"definitions": "\n".join(self._definitions), "calls": "\n".join(self._calls)}
            source.write_text(PROGRAM.format(image=image, size=len(self.arena), count=len(self._calls), **parts))
            if options.get("cpu") == "litex":
                dumps, busy = _in_litex(source, **options)
            else:
                compile_kernel([source], elf)
                dumps, busy = run_kernel(elf, dump=DUMPED, **options).dumps, []
        statuses, cycles = (np.frombuffer(dumps[name], "<i4").tolist() for name in ("statuses", "cycles"))
        return Outcome(statuses, cycles, np.frombuffer(dumps["arena"], np.uint8).copy(), busy)


def _in_litex(source: Path, cpu: str, **options: Any) -> tuple[dict[str, bytes], list[int]]:
    from bwgmma.soc.simulation import run_program  # It needs the extra `litex`.

    outcome = run_program([source], dump=DUMPED, **options)
    return outcome.dumps, outcome.busy
