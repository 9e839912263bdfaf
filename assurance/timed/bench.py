"""Runs the stretches. Values must be the model's; cycles, counters and activity must be those in `timing.csv`.

`python -m assurance.timed.bench` records that file again, for after a change that was meant to alter the timing.
"""

import csv
import functools
import io
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from assurance.timed.script import CONFIG, DATA, SMEM, TMEM, Sampled, Script
from assurance.timed.stretches import STRETCHES, Stretch
from bwgmma.model.tile import registers
from bwgmma.model.tile.config import KIB
from bwgmma.model.tile.machine import TileModel
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.requests import Kind, Reply, Request, bus_read, issue, shape
from bwgmma.tb.benches import suite
from bwgmma.tb.benches.bench import Bench, Index, Run
from bwgmma.tb.benches.tile import DUMP, compare_replies, owes_answer
from bwgmma.tb.sim.traffic import Traffic

RECORD = Path(__file__).with_name("timing.csv")
COLUMNS = ("all_cycles", *registers.COUNTERS, "trace")
DUMPED = range(DUMP, DUMP + len(TMEM) + len(SMEM))
Figures = dict[str, int]
_modelling = threading.Lock()


@dataclass(frozen=True)
class Batch:
    requests: list[Request]
    cycles: int
    wanted: Reply


@dataclass(frozen=True)
class Expectation:
    script: Script
    batches: list[Batch]
    memory: dict[range, np.ndarray]


def _batches(stretch: Stretch, script: Script) -> Iterator[tuple[list[Request], int]]:
    """Both memories are filled first and copied out last. The very last reads are of the counters."""
    requests = [issue("set_load_stride", KIB)]
    requests += [issue("copy_in", each.start, DATA.start, shape(len(each) // KIB, KIB)) for each in (TMEM, SMEM)]
    for step in stretch.steps(script):
        if isinstance(step, int):
            yield requests, step
            requests = []
        else:
            requests.append(step)
    requests += [*script.verdict(*registers.FAULT), issue("set_store_stride", KIB)]
    for each, place in ((TMEM, DUMP), (SMEM, DUMP + len(TMEM))):
        requests.append(issue("copy_out", each.start, place, shape(len(each) // KIB, KIB)))
    yield [*requests, issue("bwgmma_wait")], 0
    yield [Sampled(*bus_read(registers.address_of(name))) for name in registers.COUNTERS], 0


def _memory(script: Script) -> GlobalMemory:
    memory = GlobalMemory([*script.ranges, DUMPED])
    for address, values in script.contents.items():
        memory.write(address, values)
    return memory


@functools.cache
def _expectation(stretch: Stretch) -> Expectation:
    """Worked out once, however many faults are tried."""
    script = Script(zlib.crc32(stretch.name.encode()))
    planned = list(_batches(stretch, script))
    with _memory(script) as memory:
        model = TileModel(CONFIG, memory)
        model.words_at_once = 2000  # More than any job takes that ends by itself.
        batches = [Batch(each, cycles, model.exchange(each, cycles=cycles)) for each, cycles in planned]
        return Expectation(script, batches, {each: memory.read(each.start, len(each)) for each in memory.ranges})


def measure(run: Run, stretch: Stretch, deadline: int = 0) -> Figures:
    """Compares its values with the model's on the way. `trace` is a checksum of all else that depends on time."""
    with _modelling:
        expected = _expectation(stretch)
    traffic, samples = Traffic(stall=stretch.stall, seed=expected.script.seed), list[int]()
    with (
        _memory(expected.script) as memory,
        run.tile(CONFIG, memory, cocotb=False, traffic=traffic, timing=stretch.timing, traces=True) as link,
    ):
        for batch in expected.batches:
            got = link.exchange(batch.requests, answers=len(batch.wanted.answers), cycles=batch.cycles, most=deadline)
            samples += [got.cycles, got.interrupt, got.busy, *_take_samples(batch, got)]
            compare_replies(run, batch.requests, got, batch.wanted)
        for where, wanted in expected.memory.items():
            got = memory.read(where.start, len(where))
            run.compare(stretch.name, got.view("<u4"), wanted.view("<u4"), None, _naming(where))
    counters = dict(zip(registers.COUNTERS, samples[-len(registers.COUNTERS) :], strict=True))
    trace = zlib.crc32(np.array([*samples, *np.ravel(link.activity)], "<i8").tobytes())
    return {"all_cycles": link.cycles, **counters, "trace": trace}


def _naming(where: range) -> Callable[[Index], str]:
    return lambda index: f"global memory at {where.start + 4 * index[0]:#x}"


def _take_samples(batch: Batch, got: Reply) -> list[int]:
    """Takes what the model cannot know out of a reply, and leaves the model's own value in its place."""
    asked = [each for each in batch.requests if owes_answer(each)]
    on_bus = [each for each in batch.requests if each.kind != Kind.INSTRUCTION]
    samples = []
    for n, (request, answer) in enumerate(zip(asked, got.answers, strict=False)):
        if isinstance(request, Sampled):
            samples += answer
            got.answers[n] = batch.wanted.answers[n]
    for n, (request, word) in enumerate(zip(on_bus, got.bus, strict=False)):
        if isinstance(request, Sampled) and word is not None:
            samples.append(word)
            got.bus[n] = batch.wanted.bus[n]
    return samples


def recorded() -> dict[str, Figures]:
    with RECORD.open(newline="") as file:
        return {row["stretch"]: {name: int(row[name]) for name in COLUMNS} for row in csv.DictReader(file)}


def check(run: Run, stretches: list[Stretch] = STRETCHES) -> None:
    record = recorded()
    for stretch in stretches:
        wanted = record[stretch.name]
        got = measure(run, stretch, deadline=2 * wanted["all_cycles"])
        for name in COLUMNS:
            run.check_cycles(
                f"{name} of {stretch.name}; `make timing` records a change that was meant", got[name], wanted[name]
            )
        if run.failures:
            return


def main() -> int:
    """Nothing is recorded unless every value is the model's."""
    table = io.StringIO()
    writer = csv.DictWriter(table, ("stretch", *COLUMNS), lineterminator="\n")
    writer.writeheader()

    def record(run: Run) -> None:
        for stretch in STRETCHES:
            writer.writerow({"stretch": stretch.name} | (figures := measure(run, stretch)))
            print(f"{stretch.name:24}{figures['all_cycles']:9,} cycles", flush=True)
            if run.failures:
                return

    run = suite.execute(Bench("timed", record), Run("timed", "verilator"))
    if not run.passed:
        print(*run.failures, sep="\n", file=sys.stderr)
        return 1
    RECORD.write_text(table.getvalue())
    return 0


if __name__ == "__main__":
    sys.exit(main())
