"""The tile keeps to the model's values and to its recorded cycles."""

import pytest

from assurance.timed import bench
from assurance.timed.stretches import STRETCHES
from bwgmma.tb.benches.bench import Run


@pytest.mark.parametrize(
    "stretch",
    [pytest.param(each, marks=[pytest.mark.slow] * ("-1-" not in each.name), id=each.name) for each in STRETCHES],
)
def test_a_stretch_has_the_models_values_and_the_recorded_cycles(stretch):
    run = Run("timed", "verilator")
    bench.check(run, [stretch])
    assert run.passed, "\n".join(run.failures)


def test_every_stretch_is_recorded_and_no_other():
    assert list(bench.recorded()) == [each.name for each in STRETCHES]


@pytest.mark.parametrize("column", ["all_cycles", "bank_conflict", "trace"])
def test_a_figure_that_is_off_by_one_fails_the_bench(monkeypatch, column):
    record, first = bench.recorded(), STRETCHES[0]
    record[first.name][column] += 1
    monkeypatch.setattr(bench, "recorded", lambda: record)
    run = Run("timed", "verilator")
    bench.check(run, [first])
    assert len(run.failures) == 1 and f"{column} of {first.name}" in run.failures[0]
