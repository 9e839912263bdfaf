"""What `bwgmma sim` prints, and how it leads from a failure to its cause."""

import dataclasses
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from bwgmma.cli.benches import BENCHES
from bwgmma.model.config import TILE_N, DotConfig, MmaConfig, SoftmaxConfig
from bwgmma.model.dot import DEFAULT
from bwgmma.model.formats import FP16
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.registers import address_of
from bwgmma.model.tile.requests import bus_read
from bwgmma.tb.benches import documented, products, suite
from bwgmma.tb.benches.bench import Bench, Run
from bwgmma.tb.designs import design_of
from bwgmma.tb.sim import operations
from bwgmma.tb.sim.launch import Probes
from bwgmma.tb.sim.simulation import Simulation
from bwgmma.tb.sim.tile.link import TileLink
from bwgmma.tb.sim.traffic import Traffic


def faulty(pattern, replacement):
    def design(config):
        good = design_of(config)
        text, count = re.subn(pattern, replacement, good.text)
        assert count
        return dataclasses.replace(good, text=text)

    return design


def a_few_dots(run):
    products.check_dot(run, run.simulation(DotConfig()), *products.random_dots(run.rng, 20, DEFAULT), DEFAULT)


def dots_at_full_rate(run):
    products.check_dot(run, run.at_full_rate(DotConfig()), *products.random_dots(run.rng, 200, DEFAULT), DEFAULT)


def before_the_edge(waves, nanoseconds, *names):
    """The values of top-level signals in a VCD file, as the rising edge at that time finds them."""
    head, body = Path(waves).read_text().split("$enddefinitions")
    before, after = body.split(f"\n#{nanoseconds * 1000}\n")
    codes = {name: re.escape(re.search(rf"\$var wire +\d+ (\S+) {name} ", head)[1]) for name in ("clk", *names)}
    assert re.search(rf"^1{codes['clk']}$", after.split("\n#")[0], re.MULTILINE)
    return [int(re.findall(rf"^b?([01]+) ?{codes[name]}$", before, re.MULTILINE)[-1], 2) for name in names]


def test_the_documented_vectors_come_first_and_the_last_line_points_to_the_rest(command, monkeypatch):
    monkeypatch.setattr("bwgmma.tb.benches.OF_THE_THREE_UNITS", ["documented"])
    shown = command("sim", "--sim", "verilator")
    rows = [re.split(r"\s{2,}", line.strip()) for line in shown.splitlines()]
    assert ["A = 1.0 (0x38), B = 2.0 (0x40), C = 1.0", "65.0 (0x42820000)", "65.0 (0x42820000)", "ok"] in rows
    assert ["softmax of 32 such scores, to E4M3", "1/32 (0x10)", "1/32 (0x10)", "ok"] in rows
    assert ["P = 1/32 (0x10) times V = 1.0 (0x38)", "1.0 (0x3F800000)", "1.0 (0x3F800000)", "ok"] in rows
    assert ["1.0625 to E4M3, random 0x80000000", "1.125 (0x39)", "1.125 (0x39)", "ok"] in rows
    assert re.search(r"(?s)0x80.*documented +verilator +[\d,]+ +0 +[\d,]+ +ok.*sim --all\n$", shown)


def test_the_column_got_is_what_came_out_of_the_rtl(command, monkeypatch):
    returned = operations.run_gemm
    monkeypatch.setattr(operations, "run_gemm", lambda *arguments: returned(*arguments) + 1)
    monkeypatch.setitem(BENCHES, "documented", Bench("documented", documented._attention))
    assert command.status("sim", "--sim", "verilator", "--bench", "documented") == 1
    assert re.search(r"65.0 \(0x42820000\) +66.0 \(0x42840000\) +FAILED", command.out)


def test_a_wrong_result_is_shown_with_its_operands_and_its_cycle():
    wrong = faulty(r"result_s7 <= (.*);", r"result_s7 <= \1 | 32'h1;")
    run = suite.execute(Bench("dot", a_few_dots), Run("dot", "icarus", design_of=wrong))
    assert 0 < run.mismatches < run.compared
    layout = r"dot, element \(\d+, 0, 0\), at cycle \d+:\n.*\na .*\nb .*\nc .*\nRTL +(\w+)=.*\nexpected (\w+)=.*"
    got, wanted = (int(code, 16) for code in re.fullmatch(layout, run.failures[0]).groups())
    assert got == wanted + 1


@pytest.mark.parametrize("at_full_rate", [True, False])
def test_the_replay_writes_waves_that_hold_the_mismatch_at_its_cycle(command, monkeypatch, at_full_rate):
    def bench(run):
        unit = run.at_full_rate(DotConfig()) if at_full_rate else run.simulation(DotConfig())
        products.check_dot(run, unit, *products.random_dots(run.rng, 5, DEFAULT), DEFAULT)
        operands, c = products.random_dots(run.rng, 90, DEFAULT, groups=2)
        wanted = products.model.gemm(operands, c, DEFAULT)
        wanted.view(np.uint32)[77] ^= 1
        products.check_dot(run, unit, operands, c, DEFAULT, wanted)

    monkeypatch.setitem(BENCHES, "dot", Bench("dot", bench))
    assert command.status("sim", "--bench", "dot", "--sim", "verilator", "--seed", 7) == 1
    cycle, got = re.search(r"(?s)element \(77, 0, 0\), at cycle (\d+):.*RTL +(\w+)", command.out).groups()
    Path("waves").mkdir()
    Path("waves/dot-verilator-dot0-1.gtkw").touch()  # A viewer's settings from an earlier replay, which must stay.
    replay = shlex.split(re.search("replay: (.*)", command.out)[1])
    assert command.status(*replay[replay.index("sim") :]) == 1 and f"at cycle {cycle}:" in command.out
    waves, time = re.search(r"waves +(.*), at (\d+) ns", command.out).groups()
    assert int(time) == 10 * int(cycle) + 5
    assert before_the_edge(waves, int(time), "o_valid", "o_d") == [1, int(got, 16)]
    assert len(list(Path("waves").iterdir())) == (2 if at_full_rate else 3)


def test_icarus_writes_waves_too_and_counts_the_same_cycles(tmp_path):
    cases = products.random_dots(np.random.default_rng(1), 3, DEFAULT)
    units = Simulation(DotConfig(), "verilator"), Simulation(DotConfig(), "icarus", probes=Probes(tmp_path / "dot"))
    for unit in units:
        operations.run_dot(unit, *cases, DEFAULT)
        assert unit.output_cycles.tolist() == [unit.design.latency + n for n in (1, 2, 3)]
    assert units[1].waves == tmp_path / "dot-1.fst" and units[1].waves.stat().st_size > 1000


def test_each_element_is_traced_to_the_transfer_that_carried_it(rng):
    def carried(unit, port, index, dtype):
        return unit._outputs[port][unit.output_cycles.tolist().index(unit.cycle_of(index))].view(dtype)

    array = Simulation(MmaConfig(), "verilator", traffic=Traffic(0.2, 0.3))
    d = operations.run_gemm(array, *products.random_tiles(rng, 2, 5, 64, n=20), DEFAULT, rows=3).view(np.uint32)
    assert all(carried(array, "o_d", index, "<u4")[index[2] % TILE_N] == d[index] for index in np.ndindex(d.shape))

    softmax, shapes = Simulation(config := SoftmaxConfig(), "verilator"), ((2, 9), (3, 21))
    groups = [operations.SoftmaxRows(rng.normal(size=shape).astype(np.float32), FP16) for shape in shapes]
    for n, p in enumerate(operations.run_softmax(softmax, groups)):
        for index in np.ndindex(p.shape):
            assert carried(softmax, "o_p", (n, *index), "<u2")[index[1] % config.lanes] == p[index]


@pytest.mark.slow
def test_the_tiles_waves_hold_each_answer_at_its_cycle(tmp_path):
    reads = [bus_read(address_of("cycles"))] * 3
    options = {"traffic": Traffic(stall=0.3), "probes": Probes(tmp_path / "tile")}
    with GlobalMemory([]) as memory, TileLink(TileConfig(), "verilator", memory, **options) as link:
        link.exchange(reads)
        reply = link.exchange(reads, reset=True)
    for cycle, word in zip(link.bus_cycles, reply.bus, strict=True):
        ports = "s_axil_rvalid", "s_axil_rready", "s_axil_rdata"
        assert before_the_edge(link.waves, 10 * cycle + 5, *ports) == [1, 1, word]


NO_RESET = r"if \(rst\)", "if (1'b0)"
UNSET_BIT = (
    r"  assign o_d = (.*);",
    r"  reg unset; always @(posedge clk) unset <= ~unset;\n  assign o_d = (\1) ^ unset;",
)


@pytest.mark.parametrize(
    ("simulator", "bench", "fault", "complaint"),
    [
        ("icarus", a_few_dots, NO_RESET, r"at cycle 1, o_valid has X"),
        ("icarus", a_few_dots, UNSET_BIT, r"at cycle \d+, o_d has X"),
        ("verilator", dots_at_full_rate, UNSET_BIT, r"at cycle \d+, o_d has X"),
        ("verilator", dots_at_full_rate, ("o_valid <= valid_s6", "o_valid <= 1"), "broken handshake: o_valid"),
        ("icarus", a_few_dots, ("o_valid <= valid_s6", "o_valid <= 0"), "hangs with o_valid low"),
    ],
)
def test_an_x_or_a_broken_handshake_is_never_shown_as_a_mismatch(simulator, bench, fault, complaint):
    run = suite.execute(Bench("dot", bench), Run("dot", simulator, design_of=faulty(*fault), is_brief=True))
    assert not run.mismatches and re.search(complaint, run.failures[0])


def test_a_valid_that_waits_for_ready_is_caught():
    waits = faulty(r"assign output_free = .*;", "assign output_free = o_ready;")
    run = suite.execute(BENCHES["mma"], Run("mma", "icarus", design_of=waits))
    assert not run.passed and re.search(r"at cycle \d+, the unit hangs with .*o_valid low", run.failures[0])
