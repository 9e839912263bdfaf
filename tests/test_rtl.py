"""The benches, other builds than theirs, and rates in cycles."""

import dataclasses
import re

import numpy as np
import pytest

from bwgmma.cli.benches import BENCHES
from bwgmma.model.config import ConvertConfig, MmaConfig, SoftmaxConfig
from bwgmma.model.formats import E4M3, NARROW_FORMATS
from bwgmma.model.matrices import Matrices
from bwgmma.model.modes import Rounding
from bwgmma.simulator import FULL_CONVERTER
from bwgmma.tb.benches import LONG_BENCHES, convert, dot_cases, products, softmax, suite
from bwgmma.tb.benches.bench import Run
from bwgmma.tb.designs import design_of


def assert_passed(run):
    assert run.passed, "\n".join(run.failures)


@pytest.mark.parametrize(
    ("name", "simulator"), [(name, simulator) for name, bench in BENCHES.items() for simulator in bench.simulators]
)
def test_bench(name, simulator):
    assert_passed(suite.execute((BENCHES | LONG_BENCHES)[name], Run(name, simulator, seed=2)))


@pytest.mark.parametrize("simulator", ["verilator", "icarus"])
def test_the_short_form_of_the_tile_bench(simulator):
    assert_passed(suite.execute(BENCHES["tile"], Run("tile", simulator, seed=2)))


@pytest.mark.parametrize("dot_units", [1, 4, 8])
def test_smaller_arrays(dot_units):
    run = Run("mma", "icarus")
    a, b = dot_cases.finite_codes(run.rng, 2, 2, 32), dot_cases.finite_codes(run.rng, 2, 32, 16)
    c = run.rng.normal(size=(2, 2, 16)).astype(np.float32)
    products.check_gemm(run, "tile", run.simulation(MmaConfig(dot_units)), Matrices(a, b), c, rows=2)
    assert_passed(run)


@pytest.mark.parametrize(("lanes", "max_row"), [(1, 1), (2, 2), (3, 20), (16, 50)])
def test_softmax_at_other_widths(lanes, max_row):
    run = Run("softmax", "icarus")
    groups = [
        dataclasses.replace(rows, scores=rows.scores[:, :max_row]) for rows in softmax.random_rows(run.rng, 30, max_row)
    ]
    softmax.check_softmax(run, "rows", run.simulation(SoftmaxConfig(lanes, max_row)), groups)
    assert_passed(run)


@pytest.mark.parametrize(
    ("config", "simulator", "count"),
    [
        (ConvertConfig(formats=NARROW_FORMATS), "verilator", 4000),
        (FULL_CONVERTER, "verilator", 16_000),
        (ConvertConfig(16), "icarus", 60),
        (ConvertConfig(2, (E4M3,), (Rounding.NEAREST_EVEN, Rounding.STOCHASTIC), generator=False), "icarus", 1000),
    ],
    ids=["all narrow formats", "everything", "16 lanes", "smallest"],
)
def test_other_converters(config, simulator, count):
    run = Run("convert", simulator)
    convert.check_requests(run, run.simulation(config), *convert.random_requests(run.rng, config, count))
    assert_passed(run)


def faulty(pattern, replacement):
    def design(config):
        good = design_of(config)
        text, count = re.subn(pattern, replacement, good.text)
        assert count
        return dataclasses.replace(good, text=text)

    return design


def test_a_wrong_result_is_shown_with_its_operands_and_a_replay(capsys):
    run = Run("dot", "icarus", seed=7, design_of=faulty(r"result_s7 <= (.*);", r"result_s7 <= \1 | 32'h1;"))
    suite.announce(suite.execute(BENCHES["dot"], run))
    assert 0 < run.mismatches < run.compared
    shown = capsys.readouterr().out
    assert "a 78=256 38=1" in shown and "RTL      47800F81" in shown and "expected 47800F80=65567" in shown
    assert "replay: bwgmma sim --bench dot --sim icarus --seed 7" in shown


def test_a_missing_reset_is_caught():
    run = suite.execute(BENCHES["dot"], Run("dot", "icarus", design_of=faulty(r"if \(rst\)", "if (1'b0)")))
    assert not run.passed and "o_valid is X" in run.failures[0]


def test_a_valid_that_waits_for_ready_is_caught():
    waits = faulty(r"assign output_free = .*;", "assign output_free = o_ready;")
    run = suite.execute(BENCHES["mma"], Run("mma", "icarus", design_of=waits))
    assert not run.passed and "hangs" in run.failures[0]


def test_sim_prints_its_table_and_writes_waves(command, tmp_path):
    table = command("sim", "--bench", "dot", "--sim", "icarus", "--waves", tmp_path / "waves")
    assert re.search(r"dot +icarus +[\d,]+ +0 +[\d,]+ +ok", table)
    assert [path.stat().st_size > 10_000 for path in (tmp_path / "waves").iterdir()] == [True] * 2  # Worked, random.


def test_sim_fails_when_the_rtl_and_the_model_disagree(command, monkeypatch):
    monkeypatch.setattr(products.model, "gemm", lambda operands, c, product: c)
    assert command.status("sim", "--bench", "dot", "--sim", "icarus") == 1
    assert "FAILED" in command.out
