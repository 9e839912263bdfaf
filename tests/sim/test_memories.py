"""The timed memories behind `m_axi`, in C++ and under cocotb."""

import contextlib
import dataclasses
import re

import numpy as np
import pytest

from bwgmma.model.tile.assembler import assemble
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.registers import address_of
from bwgmma.model.tile.requests import bus_read, bus_write, issue
from bwgmma.model.timing.memories import MEMORIES, timing_of
from bwgmma.runner.compiler import KERNELS
from bwgmma.tb.benches.directed import shape
from bwgmma.tb.designs import design_of
from bwgmma.tb.errors import SimulationError
from bwgmma.tb.sim.tile.link import TileLink
from bwgmma.tb.sim.traffic import Traffic
from tests.support.tiles import DEFAULT

DATA, DUMP = 0x1_0000, 0x3_0000
WAIT = issue("tcgen05_cp_wait")
DRAM, DDR3 = MEMORIES["dram"], MEMORIES["ddr3"]
both_ways = pytest.mark.parametrize("name", ["copy_in", "copy_out"])
both_hosts = pytest.mark.parametrize("cocotb", [False, True], ids=["c++", "cocotb"])


@contextlib.contextmanager
def connected(timing, **options):
    with (
        GlobalMemory([range(0x1000, 0x5_0000)]) as memory,
        TileLink(DEFAULT, "verilator", memory, timing=timing, **options) as link,
    ):
        yield link, memory


def cycles_of(timing, *copies, cocotb=False, stride=256):
    """Rows are at least 256 bytes apart, so each is a burst."""
    with connected(timing, cocotb=cocotb) as (link, _):
        link.exchange([issue("set_load_stride", stride), issue("set_store_stride", stride), WAIT], answers=1)
        return link.exchange([*copies, WAIT], answers=1).cycles


def cycles_for_160_more_bursts(timing, name, beats):
    few, many = (cycles_of(timing, issue(name, 0, DATA, shape(rows, 16 * beats))) for rows in (32, 192))
    return many - few


@both_ways
def test_the_latency_is_paid_once(name):
    copy = issue(name, 0, DATA, shape(1, 64))
    base = cycles_of(timing_of(), copy)
    slower = [cycles_of(timing, copy) - base for timing in (timing_of("ideal", 1), DRAM, timing_of("dram", 200))]
    assert slower == [1 - 32, 100 - 32, 200 - 32]


@both_ways
@pytest.mark.parametrize(("beats", "cycles"), [(1, 4), (3, 4), (5, 5)])
def test_a_burst_holds_dram_for_its_beats_and_at_least_four_cycles(name, beats, cycles):
    assert cycles_for_160_more_bursts(timing_of("dram", 20), name, beats) == 160 * cycles
    assert cycles_for_160_more_bursts(timing_of("ideal", 20), name, beats) == 160 * beats


@both_ways
def test_dram_has_sixteen_bursts_in_flight(name):
    assert 10 * 100 < cycles_for_160_more_bursts(DRAM, name, 1) < 10 * 104
    assert cycles_for_160_more_bursts(DRAM, name, 8) == 160 * 8


@pytest.mark.parametrize("timing", [*MEMORIES.values(), timing_of("dram", 1)], ids=[*MEMORIES, "quick"])
def test_cocotb_and_the_loop_take_the_same_cycles(timing):
    copies = [
        issue(name, local, address, shape(rows, size))
        for rows, size in [(40, 16), (20, 48), (9, 256), (1, 1024)]
        for name, local, address in [("copy_in", 0, DATA), ("copy_out", 16384, DUMP)]
    ]
    assert cycles_of(timing, *copies, cocotb=True) == cycles_of(timing, *copies)


def test_cocotb_and_the_loop_agree_on_the_rows_turns_and_refreshes_of_ddr3():
    def copies(rows, size):
        return [issue("copy_in", 0, DATA, shape(rows, size)), issue("copy_out", 16384, DUMP, shape(rows, size))]

    for stride, work, beats in [(16384, copies(8, 128) * 2, 256), (1024, copies(40, 256) * 3, 3840)]:
        cycles = cycles_of(DDR3, *work, stride=stride)
        assert cycles == cycles_of(DDR3, *work, stride=stride, cocotb=True) > beats + 147


def copy_through_the_window():
    operands = {"rs1": 0, "rs2_0": DATA, "rd": shape(1, 1024), "instruction": assemble("copy_in x0, x0, x0")}
    writes = [*operands.items(), ("instruction", assemble("tcgen05_cp_wait"))]
    return [bus_write(address_of(name), value) for name, value in writes]


@both_hosts
def test_a_read_that_waits_for_a_copy_hangs_a_shared_interconnect_alone(cocotb):
    requests = [*copy_through_the_window(), bus_read(address_of("answer_0"))]
    with connected(DRAM, cocotb=cocotb, patience=500) as (link, _):
        assert link.exchange(requests).cycles > DRAM.latency + 64
    shared = connected(MEMORIES["shared"], cocotb=cocotb, patience=500)
    with shared as (link, _), pytest.raises(SimulationError, match="the tile hangs"):
        link.exchange(requests)


@both_hosts
def test_polling_finishes_on_a_shared_interconnect(cocotb):
    with connected(MEMORIES["shared"], cocotb=cocotb, patience=500) as (link, _):
        polls = link.exchange([*copy_through_the_window(), *[bus_read(address_of("status"))] * 200]).bus[-200:]
    assert polls[0] & 1 and not polls[-1] & 1


# Writes 32 beats at 0x10080 with a walking pattern of strobes. The rest of its outputs stay low.
STRIPES = """
  reg [5:0] beat;
  reg addressed, answered;
  assign {m_axi_awvalid, m_axi_awaddr, m_axi_awlen} = {!addressed, 32'h10080, 8'd31};
  assign {m_axi_awsize, m_axi_awburst, m_axi_bready, busy} = {3'd4, 2'd1, 1'b1, !answered};
  assign {m_axi_wvalid, m_axi_wlast, m_axi_wdata} = {beat < 6'd32, beat == 6'd31, {16{8'hFF}}};
  assign m_axi_wstrb = 16'h0F35 * beat;
  always @(posedge clk)
    if (rst) {beat, addressed, answered} <= 0;
    else begin
      addressed <= addressed | m_axi_awready;
      answered <= answered | m_axi_bvalid;
      beat <= beat + (m_axi_wvalid & m_axi_wready);
    end
"""


@pytest.mark.parametrize(
    ("simulator", "traffic"), [("verilator", Traffic()), ("icarus", Traffic()), ("icarus", Traffic(stall=0.3))]
)
def test_only_strobed_bytes_are_written(simulator, traffic):
    tile = design_of(DEFAULT)
    ports = [f"input [{bits - 1}:0] {name}" for name, bits in ({"clk": 1, "rst": 1} | tile.inputs).items()]
    ports += [f"output [{bits - 1}:0] {name}" for name, bits in tile.outputs.items()]
    low = "".join(f"  assign {name} = 0;\n" for name in tile.outputs if not re.search(rf"\b{name}\b", STRIPES))
    design = dataclasses.replace(
        tile, top="stripes", text=f"module stripes({', '.join(ports)});{STRIPES}{low}endmodule"
    )
    with (
        GlobalMemory([range(DATA, DUMP)]) as memory,
        TileLink(DEFAULT, simulator, memory, design=design, traffic=traffic) as link,
    ):
        assert not link.exchange([], cycles=5000).busy
        strobes = 0x0F35 * np.arange(32)[:, None] >> np.arange(16) & 1
        assert memory.read(DATA, 768).tolist() == [0] * 128 + (255 * strobes).ravel().tolist() + [0] * 128


def test_a_kernel_runs_behind_the_chosen_memory(command):
    command("compile", KERNELS / "gemm_fp8.c", "-o", "k.elf")
    choices = [[], ["--memory", "dram"], ["--memory", "dram", "--latency", 300]]
    ideal, dram, slow = (command.json("run", "k.elf", "--backend", "verilator", *each)["cycles"] for each in choices)
    assert ideal + 68 <= dram <= slow - 200
    command.refuses("run", "k.elf", "--memory", "dram", because="needs an RTL backend")
    command.refuses("run", "k.elf", "--latency", 32, because="needs an RTL backend")
    command.refuses("run", "k.elf", "--backend", "verilator", "--latency", -1, because="latency must be from 1")


def test_the_gemm_command_takes_a_memory_and_a_latency(command):
    np.save("a.npy", np.ones((16, 32), np.float32))
    np.save("b.npy", np.ones((32, 16), np.float32))
    words = ("gemm", "a.npy", "b.npy", "-o", "d.npy")
    choices = [[], ["--memory", "dram"], ["--memory", "dram", "--latency", 300]]
    ideal, dram, slow = (command.json(*words, "--backend", "verilator", *each)["cycles"] for each in choices)
    assert ideal < dram < slow and (np.load("d.npy") == 32).all()
    command.refuses(*words, "--memory", "dram", because="need an RTL backend")
