"""The estimate against the RTL. benchmarks/estimate.py does the same on more cases and tiles."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest

import bwgmma
from benchmarks.estimate import TILES_WITH_PASSES, USUAL_MEMORIES, compared, product_in_passes
from bwgmma.model.formats import E4M3
from bwgmma.model.tile.constants import SMEM_BASE
from bwgmma.model.tile.requests import issue, shape
from bwgmma.model.timing.jobs import AROUND_A_CHAIN, JobWords, estimate_job
from bwgmma.model.timing.memories import MEMORIES
from bwgmma.programs.compiler import program_of
from bwgmma.programs.job import Job
from bwgmma.programs.layout import Image
from bwgmma.tb.sim.tile.link import TileLink
from tests.support.tiles import DEFAULT, SMALL

MEAN, WORST = 0.015, 0.04


@pytest.mark.parametrize(
    ("tile", "count", "memories"),
    [(DEFAULT, 10, USUAL_MEMORIES), (SMALL, 4, USUAL_MEMORIES), (DEFAULT, 3, ["board"])],
    ids=["default", "small", "the board's memory"],
)
def test_random_work_is_within_the_promised_errors(tile, count, memories):
    cases = list(itertools.islice(compared(tile, 7, cycles=12_000, memories=memories), count))
    errors = np.abs([error for _, _, error in cases])
    assert {memory for _, memory, _ in cases} == set(memories)
    assert errors.mean() <= MEAN and errors.max() <= WORST, cases


@pytest.mark.slow
def test_products_in_several_passes_on_a_full_array():
    tile = TILES_WITH_PASSES["A100's BF16 and TF32, 1 lane"]
    cases = list(itertools.islice(compared(tile, 7, cycles=12_000, only=product_in_passes), 6))
    errors = np.abs([error for _, _, error in cases])
    assert errors.mean() <= MEAN and errors.max() <= WORST, cases


@dataclass(kw_only=True)
class Unusual(Job):
    """The instructions that none of our schedules needs."""

    data: int

    def run(self) -> None:
        self.tile.set_load_stride(208)
        self.tile.set_store_stride(1024)
        self.tile.set_stride(64)
        for turn in range(64):  # For more than 10,000 cycles.
            place = (turn & 1) << 13
            self.tile.copy_in(place, self.data + 48, shape(16, 128))
            self.tile.store_word(place + 20, turn)
            self.tile.convert_tile(place, place + 2048)
            self.tile.bwgmma_zero(place + 2048, SMEM_BASE, place + 4096)
            self.tile.multiply_tiles(place + 2048, SMEM_BASE, place + 4096)
            self.tile.convert_rows(place + 4096, place + 6144, 8)
            self.tile.copy_out(place + 6144, self.data + 4096 + turn * 16, shape(4, 64))


def assert_estimated(tile, memory, layout, job):
    """Returns the RTL's cycles."""
    start, program = layout.place_job(job), program_of(type(job))
    with layout.load() as contents, TileLink(tile, "verilator", contents, timing=MEMORIES[memory]) as link:
        [(cycles, *_)] = link.exchange([start, issue("read_register", 0x80)], answers=1).answers
    estimate = estimate_job(tile, MEMORIES[memory], JobWords(tuple(program.record(job)), program.words))
    assert estimate.cycles + AROUND_A_CHAIN == pytest.approx(cycles, rel=WORST)
    return cycles


@pytest.mark.parametrize("memory", ["dram", "ddr3"])
def test_a_job_of_ones_own(memory):
    layout = Image()
    assert_estimated(DEFAULT, memory, layout, Unusual(data=layout.reserve((1, 1, 16384)).address))


@dataclass(kw_only=True)
class ShortInstructions(Job):
    """Bursts of settings between tiny copies, so that the front end sets the pace."""

    data: int

    def run(self) -> None:
        for turn in range(200):
            self.tile.set_steps(1)
            self.tile.set_columns(1)
            self.tile.set_pitch(1)
            if turn & 1:
                self.tile.set_stride(64)
                self.tile.set_load_stride(16)
                self.tile.copy_in((turn & 7) << 4, self.data, shape(1, 16))


@pytest.mark.parametrize(
    "tile", [DEFAULT, pytest.param(bwgmma.PRESETS["fpga"], marks=pytest.mark.slow)], ids=["default", "fpga"]
)
def test_a_job_that_waits_for_the_decoder(tile):
    layout = Image()
    assert_estimated(tile, "ideal", layout, ShortInstructions(data=layout.reserve((1, 1, 16)).address))


@dataclass(kw_only=True)
class FewRows(Job):
    """256 products, in chains of 4 on two submatrices of C in turn."""

    rows: int
    w4: int

    def run(self) -> None:
        self.tile.set_a_format(E4M3.port_code)
        self.tile.set_b_format(E4M3.port_code)
        self.tile.set_product_rows(self.rows)
        self.tile.set_w4(self.w4)
        self.tile.set_w4_table(SMEM_BASE)
        self.tile.set_steps(4)
        self.tile.set_b_transposed(1)
        for turn in range(64):
            self.tile.multiply_tiles(0, SMEM_BASE, 2048 + (turn & 1) * 1024)


@pytest.mark.parametrize(
    ("tile", "w4", "cycles_with_one_row"),
    [(DEFAULT, 1, 16), (SMALL, 0, 16), pytest.param(bwgmma.PRESETS["board"], 1, 32, marks=pytest.mark.slow)],
    ids=["default", "small", "board"],
)
def test_products_of_few_rows(tile, w4, cycles_with_one_row):
    cycles = [assert_estimated(tile, "ideal", Image(), FewRows(rows=rows, w4=w4)) for rows in (1, 2, 3)]
    assert cycles[0] // 256 == cycles_with_one_row


def test_the_lone_units_are_exact(rng):
    x = rng.normal(size=(21, 96)).astype(np.float32)
    a = bwgmma.convert(x)
    calls = [
        lambda **on: bwgmma.convert(x, **on),
        lambda **on: bwgmma.convert(x[0, :7], rounding="stochastic", seed=1, offset=3, **on),
        lambda **on: bwgmma.softmax(x[:, :50], **on),
        lambda **on: bwgmma.softmax(x[:, :3], **on),
        lambda **on: bwgmma.dot(a, a, x[:, 0], **on),
        lambda **on: bwgmma.dot(a[:2], a[:2], x[:2, 0], **on),
    ]
    backends, cycles = (bwgmma.Estimator(), bwgmma.Simulator(progress=False)), ([], [])
    for call, (backend, found) in itertools.product(calls, zip(backends, cycles, strict=True)):
        before = backend.cycles
        call(backend=backend)
        found.append(backend.cycles - before)
    assert cycles[0] == cycles[1]
