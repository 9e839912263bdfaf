"""Schedules compiled and run on the sequencer's model, against the same source run by Python."""

from dataclasses import dataclass

import numpy as np
import pytest

import bwgmma
from bwgmma.model.attention import Attention
from bwgmma.model.matrices import Matrices
from bwgmma.model.tile.isa import INSTRUCTIONS, instruction_of
from bwgmma.model.tile.requests import issue
from bwgmma.model.tile.sequencer import Sequencer
from bwgmma.programs.attention.record import attention_program
from bwgmma.programs.compiler import program_of
from bwgmma.programs.gemm.record import gemm_program
from bwgmma.programs.job import Job, rarely
from bwgmma.programs.layout import Image
from bwgmma.tb.benches.products import products_of
from tests.support.tiles import DEFAULT

LARGE = 0x1234_5678


def operands_of(request):
    instruction = instruction_of(request.word)
    used = zip(
        (request.rs1, request.rs2_0, request.rd), (instruction.rs1, instruction.rs2, instruction.rd), strict=True
    )
    return instruction.name, instruction.flags_of(request.word), [value % 2**32 for value, meaning in used if meaning]


class Recorder(list):
    def __getattr__(self, name):
        assert name in INSTRUCTIONS
        return lambda *values, **flags: self.append(operands_of(issue(name, *values, **flags)))


def assert_both_issue_the_same(job):
    image, compiled = Image(), []
    start = image.place_job(job)
    with image.load() as memory:
        sequencer = Sequencer(memory, list, lambda x: compiled.append(operands_of(x)), start.rs1, start.rs2_0, start.rd)
        assert sequencer.run(10**6) and not sequencer.fault
    job.tile = Recorder()
    job.run()
    assert compiled == job.tile and len(compiled) > 5


def halved_until(value, limit):
    while True:
        if value <= limit:
            return value
        value >>= 1


@dataclass(kw_only=True)
class Awkward(Job):
    x: int
    y: int

    def run(self):
        self.tile.store_word(LARGE, -LARGE)
        self.tile.store_word(self.x * 5000 ^ LARGE, 4096 - self.y)
        z = w = self.x
        z = min(self.y, z)
        w = max(w, self.y - w)
        w = self.y if z < w else w - z
        self.tile.store_word(z, w)
        w = halved_until(w & 0xFFF, 3) + halved_until(self.y & 0xFF, z & 7)
        self.x = self._moves_x(self.x)
        self.tile.store_word(w, self.x)
        for_ever = 3
        while rarely(for_ever and not (self.x > 100 and self.y != 7) or self.y == 7):  # noqa: RUF021
            for_ever -= 1
            if rarely(for_ever < 1):
                break
            elif self.x >= self.y or not self.y:
                self.tile.set_keys(for_ever)
            else:
                self.tile.set_depth(for_ever)
        self.tile.load_tiles(1, 2, for_ever, keep=1)
        self.tile.copy_in(0, 0, 0)

    def _moves_x(self, before):
        self.x += 10
        return self.x + before


@pytest.mark.parametrize("x", [-5, 0, 7, 50, 10**6])
@pytest.mark.parametrize("y", [-9, 0, 7, 300])
def test_every_construct(x, y):
    assert_both_issue_the_same(Awkward(x=x, y=y))


def test_the_schedules(monkeypatch):
    jobs, place, [product] = [], Image.place_job, products_of(DEFAULT.dot)
    monkeypatch.setattr(Image, "place_job", lambda image, job: jobs.append(job) or place(image, job))
    x = bwgmma.convert(np.ones((2, 700, 700))).view(np.uint8)
    gemm_program(DEFAULT, Matrices(x[:, :100], x[..., :300]), None, product)
    attention_program(DEFAULT, Attention(x[:, :90, :64], *[x[..., :64]] * 2, None, 610, 1.0, 128, product, product))
    assert len(jobs) == 2
    for job in jobs.copy():
        assert_both_issue_the_same(job)


class Divides(Job):
    def run(self):
        self.x = self.next_record // 3


class Iterates(Job):
    def run(self):
        for _ in range(3):
            self.tile.set_keys(1)


class Recurs(Job):
    def run(self):
        self.run()


class Waits(Job):
    def run(self):
        self.tile.load_word(0)


class Miscounts(Job):
    def run(self):
        self.tile.copy_in(0, 0)


class Misspells(Job):
    def run(self):
        self.rows = 1
        self.tile.set_keys(self.row)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (Divides, "Divides.run: the sequencer cannot run this: self.next_record // 3"),
        (Iterates, "cannot run this: for _ in range"),
        (Recurs, r"cannot run this: self.run\(\)"),
        (Waits, "a job has no such instruction"),
        (Miscounts, "another number of operands"),
        (Misspells, "Misspells reads self.row, but never sets it"),
    ],
)
def test_what_the_sequencer_cannot_run_is_refused(kind, cause):
    with pytest.raises(ValueError, match=cause):
        program_of(kind)
