"""Jobs as the host sees them: their order, their interrupt, their faults, and the bus that they use."""

import contextlib

import numpy as np
import pytest
from amaranth.hdl import ClockDomain, Module
from amaranth.sim import Simulator

import bwgmma
from bwgmma.model.tile import registers
from bwgmma.model.tile.isa import SMEM_BASE, Fault
from bwgmma.model.tile.jobs import IMMEDIATE, PROGRAM_WORDS, STOPPED, Op, encode, job_sizes
from bwgmma.model.tile.machine import TileModel
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.registers import ACKNOWLEDGE_JOB, BUSY, JOB_ENDED, STOP_JOB, address_of
from bwgmma.model.tile.requests import bus_read, bus_write, issue
from bwgmma.model.timing.memories import timing_of
from bwgmma.rtl.tile.unit import Tile
from bwgmma.tb.benches.directed import shape
from bwgmma.tb.benches.jobs import issuing
from bwgmma.tb.benches.tile import TINY
from bwgmma.tb.sim.tile.link import TileLink
from examples import own_job
from tests.support.oracles import same_bits
from tests.support.tiles import DEFAULT, SMALL

RECORD, PROGRAM, DATA, MISSING = 0x1000, 0x1F80, 0x4000, 0x9_0000  # The program crosses a multiple of 4 KiB.
WAIT = issue("tcgen05_cp_wait")
END = [encode(Op.CONSTANT, d=100), encode(Op.HOLD, a=100), encode(Op.END)]
both_backends = pytest.mark.parametrize("backend", ["model", "verilator"])


class Host:
    def __init__(self, link, memory):
        self.link, self.memory = link, memory

    def start(self, record, program):
        self.memory.write(RECORD, np.array(record, "<u4"))
        self.memory.write(PROGRAM, np.array(program + [0] * 3, "<u4"))
        sizes = job_sizes(len(record), len(program))
        return self.write(job_record=RECORD, job_program=PROGRAM, job_start=sizes)

    def write(self, **values):
        return self.link.exchange([bus_write(address_of(name), value) for name, value in values.items()])

    def read(self, *names):
        return self.link.exchange([bus_read(address_of(name)) for name in names]).bus

    def finish(self):
        reply = self.link.exchange([], cycles=100_000)
        assert not reply.busy
        return reply

    def word(self, address):
        return self.link.exchange([issue("load_word", address)], answers=1).answers[0][0]


@contextlib.contextmanager
def connected(backend, memory_name="shared"):
    with GlobalMemory([range(0x1000, 0x2_0000)]) as memory:
        if backend == "model":
            yield Host(TileModel(DEFAULT, memory), memory)
        else:
            with TileLink(DEFAULT, backend, memory, timing=timing_of(memory_name)) as link:
                yield Host(link, memory)


@both_backends
def test_the_interrupt_is_off_at_reset_and_stays_until_it_is_acknowledged(backend):
    with connected(backend) as host:
        host.start([0], END)
        assert not host.finish().interrupt and host.read("status", "interrupts", "job_fault") == [JOB_ENDED, 0, 0]
        assert host.write(interrupts=1).interrupt
        assert not host.write(control=ACKNOWLEDGE_JOB).interrupt and host.read("status") == [0]
        host.start([0], END)
        assert host.finish().interrupt


@both_backends
def test_a_job_comes_after_what_was_sent_before_it_and_before_what_is_sent_later(backend):
    with connected(backend, "dram") as host:
        host.memory.write(DATA, np.arange(8192, dtype="<u4"))
        host.link.exchange([issue("set_load_stride", 48), issue("copy_in", 0, DATA, shape(1, 32768))])
        # It stores the last word of that copy, and loads two rows with the reset stride of 0.
        program = [encode(Op.HOLD, a=2), issuing("copy_out", 0, 1), encode(Op.HOLD, a=5), issuing("copy_in", 3, 4)]
        host.start(
            [32752, DATA, shape(1, 16), SMEM_BASE, DATA, shape(2, 16)], [*program, issuing("set_load_stride"), *END]
        )
        host.link.exchange([issue("copy_in", 64, DATA, shape(2, 16))])
        assert [host.word(each) for each in (SMEM_BASE, SMEM_BASE + 16, 64, 80)] == [8188, 8188, 8188, 12]
        assert host.read("setting_load_stride", "setting_diagonal", "instructions") == [48, 256, 8]


@both_backends
def test_settings_read_back_with_their_sign(backend):
    with connected(backend) as host:
        host.link.exchange([issue("set_diagonal", -3), issue("set_extent", 0x8000_0001), WAIT], answers=1)
        assert host.read("setting_diagonal", "setting_extent", "setting_keys") == [2**32 - 3, 0x8000_0001, 32]


COPIES_FOR_EVER = [encode(Op.HOLD, a=2), issuing("copy_in", 0, 1), issuing("copy_out", 0, 1), encode(Op.JUMP, target=1)]


@both_backends
@pytest.mark.parametrize("program", [[encode(Op.JUMP, target=0)], COPIES_FOR_EVER], ids=["spins", "copies"])
def test_an_endless_job_can_be_stopped_while_instructions_wait_behind_it(backend, program, monkeypatch):
    monkeypatch.setattr("bwgmma.model.tile.machine.TileModel.words_at_once", 100)
    with connected(backend) as host:
        host.start([0, DATA, shape(4, 256)], program)
        assert host.link.exchange([issue("store_word", 4096, 77)], cycles=2000).busy
        assert host.read("status") == [BUSY]
        host.write(control=STOP_JOB)
        host.finish()
        cause, record, place = host.read(*registers.JOB_FAULT)
        assert (cause, record) == (STOPPED, RECORD) and place < len(program)
        assert host.word(4096) == 77 and host.read("status") == [JOB_ENDED]


NOTHING = encode(Op.ADD + IMMEDIATE)
BAD_JOBS = {
    "no such word": ([NOTHING, NOTHING, 0], Fault.ENCODING, 2),
    "an instruction that answers": ([NOTHING, issuing("load_word")], Fault.ENCODING, 1),
    "a job in a job": ([issuing("run_job")], Fault.ENCODING, 0),
    "off the end": ([NOTHING] * 8, Fault.RANGE, 8),
    "off the end of the longest": ([NOTHING] * PROGRAM_WORDS, Fault.RANGE, PROGRAM_WORDS),
    "a jump past the end": ([encode(Op.JUMP, target=900)], Fault.RANGE, 900),
    "a refused setting": ([*[NOTHING] * 700, issuing("set_keys", 1), issuing("store_word", 0, 1)], Fault.VALUE, 700),
    "a late bus error": ([encode(Op.HOLD, a=2), issuing("copy_out", 0, 1), issuing("set_keys", 1), 0], Fault.BUS, 1),
}


@both_backends
@pytest.mark.parametrize("name", BAD_JOBS)
def test_a_bad_job_faults_with_its_place_and_later_jobs_wait_to_be_wanted(backend, name):
    program, cause, place = BAD_JOBS[name]
    with connected(backend) as host:
        host.link.exchange([issue("store_word", 0, 5)])
        host.start([0, MISSING, shape(1, 16)], program)
        host.finish()
        assert host.read(*registers.JOB_FAULT, "status", "fault") == [cause, RECORD, place, JOB_ENDED, 0]
        for wanted in (5, 6):
            host.start([0, 6], [issuing("store_word", 0, 1), *END])
            assert host.word(0) == wanted
            host.write(control=ACKNOWLEDGE_JOB)
        assert host.read(*registers.JOB_FAULT) == [0, 0, 0]


def test_rows_that_touch_share_bursts_and_no_row_is_cut_at_256_bytes():
    def cycles(name, rows, row_bytes, stride):
        with connected("verilator", "dram") as host:
            settings = {"load_stride": stride, "store_stride": stride, "extent": shape(rows, row_bytes)}
            copy = issue(name, 0, DATA + 16, shape(rows, row_bytes))
            requests = [*(issue(f"set_{key}", value) for key, value in settings.items()), copy, WAIT]
            return host.link.exchange(requests, answers=1).cycles

    for tiled, plain in (("load_tiles", "copy_in"), ("store_tiles", "copy_out")):
        assert cycles(tiled, 1024, 16, 16) < 1024 + 160 < 4 * 1024 < cycles(plain, 1024, 16, 16)
        assert cycles(tiled, 256, 128, 144) < 2048 + 200 < cycles(plain, 256, 128, 144)


@pytest.mark.parametrize("memory", ["ideal", "dram"])
def test_both_simulators_take_the_same_cycles_for_a_job(rng, memory):
    a, b = bwgmma.convert(rng.normal(size=(2, 5, 35)))
    tiles = [bwgmma.Simulator(name, tile=SMALL, memory=memory) for name in ("verilator", "icarus")]
    for tile in tiles:
        same_bits(bwgmma.gemm(a, b.T, backend=tile), bwgmma.gemm(a, b.T))
    assert tiles[0].cycles == tiles[1].cycles


@both_backends
def test_the_example_of_a_job_of_ones_own(rng, backend):
    rows = rng.integers(0, 256, (30, 16), np.uint8)
    same_bits(own_job.reversed_rows(rows, backend), rows[::-1])


def test_axi_attributes_reach_every_burst():
    tile, seen = Tile(TINY), []
    lite, bus = tile.s_axil, tile.m_axi

    async def write(context, name, value):
        for port, word in ((lite.awaddr, address_of(name)), (lite.wdata, value), (lite.wstrb, 15), (lite.bready, 1)):
            context.set(port, word)
        for level in (1, 0):
            context.set(lite.awvalid, level)
            context.set(lite.wvalid, level)
            await context.tick().repeat(1 if level else 4)

    async def next_burst(context, channel):
        valid, ready, cache, prot = (getattr(bus, channel + name) for name in ("valid", "ready", "cache", "prot"))
        await context.tick().until(valid)
        before = context.get(cache), context.get(prot)
        await write(context, "axi_attributes", 0b101_110_0111_1010)  # An offer that stands must not change.
        seen.append((channel, before, (context.get(cache), context.get(prot))))
        context.set(ready, 1)
        await context.tick()
        context.set(ready, 0)

    async def bench(context):
        await write(context, "instruction", issue("tcgen05_cb").word)
        await next_burst(context, "aw")
        await write(context, "instruction", issue("tcgen05_cb").word)
        await next_burst(context, "aw")
        for starts, word in (("instruction", issue("tcgen05_cp").word), ("job_start", job_sizes(1, 1))):
            context.set(domain.rst, 1)
            await context.tick()
            context.set(domain.rst, 0)
            if starts == "job_start":
                await write(context, "axi_attributes", 0b010_011_0000_1111)
            await write(context, starts, word)
            await next_burst(context, "ar")

    top = Module()
    top.domains.sync, top.submodules.tile = (domain := ClockDomain("sync")), tile
    simulator = Simulator(top)
    simulator.add_clock(1e-8)
    simulator.add_testbench(bench)
    simulator.run_until(1e-5)
    wanted = [("aw", (0b0010, 0)), ("aw", (0b0111, 0b101)), ("ar", (0b0011, 0)), ("ar", (0b1111, 0b011))]
    assert seen == [(channel, bits, bits) for channel, bits in wanted]
