"""Area and depth stay within their limits."""

import dataclasses
import os
from pathlib import Path

import pytest

from bwgmma.model.config import ConvertConfig, DotConfig, SoftmaxConfig
from bwgmma.model.dot import DEFAULT
from bwgmma.model.formats import E4M3
from bwgmma.model.modes import Rounding
from bwgmma.rtl.convert.lane import ConvertLane
from bwgmma.rtl.lib.streams import Queue
from bwgmma.rtl.verilog import export
from bwgmma.tb.benches import convert, products, softmax
from bwgmma.tb.benches.bench import Run
from bwgmma.tb.designs import design_of
from bwgmma.tb.toolchain.synthesis import Synthesis
from tests.support.paths import STORED

LIBERTY = STORED / "tiny.lib"
FLOP_TRANSISTORS = 16
RECORDED_DOT = {"transistors": 150_924, "depth": 36}


def test_the_dot_unit_stays_within_a_tenth_of_its_recorded_figures(command):
    report = command.json("synth", "dot")
    for name, recorded in RECORDED_DOT.items():
        assert recorded / 2 < report[name] <= 1.1 * recorded
    assert report["flops"] > 0 and report["ram_bits"] == 0


def test_the_hopper_dot_unit_costs_a_third_of_its_peer(command):
    report = command.json("synth", "dot", "--profile", "hopper_fp8")
    assert report["transistors"] * report["depth"] <= 6.1e6


def as_gates(config):
    design = design_of(config)
    return dataclasses.replace(design, text=Synthesis(design).netlist())


@pytest.mark.parametrize("config", [DotConfig(), SoftmaxConfig(), ConvertConfig(1)], ids=lambda config: config.unit)
def test_the_counted_gates_give_the_models_bits(config):
    run = Run(config.unit, "icarus", design_of=as_gates)
    unit = run.simulation(config)
    assert "~(" in unit.design.text and " + " not in unit.design.text
    if config.unit == "dot":
        products.check_dot(run, unit, *products.random_dots(run.rng, 100, DEFAULT), DEFAULT)
    elif config.unit == "softmax":
        softmax.check_softmax(run, "rows", unit, softmax.random_rows(run.rng, 15, 32))
    else:
        convert.check_requests(run, unit, *convert.random_requests(run.rng, config, 100))
    assert run.passed, run.failures


def test_softmax_costs_half_of_its_peer_without_its_rams(command):
    report = command.json("synth", "softmax")
    assert report["transistors"] / 4 <= 107_000
    assert report["ram_bits"] > 1024 * 32 > report["flops"]


def test_the_cache_tells_a_black_box_from_its_gates():
    queue = export(Queue(8, 33), "queue")
    opened = dataclasses.replace(queue, ram_modules=[])
    assert Synthesis(opened).gates().flops >= Synthesis(queue).gates().flops + queue.ram_bits > 32


def test_a_memory_of_32_words_counts_as_flops():
    shallow, deep = (Synthesis(export(Queue(8, depth), "queue")) for depth in (32, 33))
    assert shallow.gates().flops > 8 * 32 > 10 * deep.gates().flops
    assert (shallow.deep_rams, [ram.bits for ram in deep.deep_rams]) == ([], [8 * 33])


def test_synthesis_by_module_counts_every_instance_and_follows_paths_across_them():
    design = design_of(ConvertConfig(2, generator=False))
    flat, parts = Synthesis(design), Synthesis(design, by_module=True)
    assert list(parts.to_gates().blocks()) == ["lane0", "lane1", "rest"]
    assert dataclasses.astuple(parts.gates()) == pytest.approx(dataclasses.astuple(flat.gates()), rel=0.25)


def test_a_liberty_file_gives_area_and_delay(command):
    report = command.json("synth", "convert", "--lanes", 1, "--no-generator", "--liberty", LIBERTY)
    # The library has the same three gates, with areas equal to their transistors.
    assert 0.7 < report["area"] / report["transistors"] < 1.5
    assert 0.005 < report["delay_ns"] / report["depth"] < 0.1


def test_a_timer_that_fails_leaves_the_area(command, monkeypatch):
    Path("sta").write_text("#!/bin/sh\necho Error: no such thing; exit 1\n")
    Path("sta").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    Path("untimed.lib").write_text(LIBERTY.read_text() + "/* Not in the cache. */")
    report = command.json("synth", "convert", "--lanes", 1, "--no-generator", "--liberty", "untimed.lib")
    assert report["area"] > 0 and "period_ns" not in report and "no such thing" in command.err


def test_a_converter_lane_has_less_logic_than_its_peer():
    lane = export(ConvertLane((E4M3,), (Rounding.NEAREST_EVEN, Rounding.STOCHASTIC)), "lane")
    stallable, free = Synthesis(lane).gates(), Synthesis(lane, {"advance": 1}).gates()
    assert free.flops == stallable.flops
    assert stallable.transistors / 3 < free.transistors - FLOP_TRANSISTORS * free.flops <= 3692
