"""The testbenches, other builds than theirs, and rates in cycles."""

import dataclasses

import numpy as np
import pytest

from bwgmma.backends.rtl import FULL_CONVERTER
from bwgmma.cli.benches import BENCHES
from bwgmma.model.config import ConvertConfig, MmaConfig, SoftmaxConfig
from bwgmma.model.formats import E4M3, NARROW_FORMATS
from bwgmma.model.matrices import Matrices
from bwgmma.model.modes import Rounding
from bwgmma.tb.benches import LONG_BENCHES, convert, dot_cases, products, softmax, suite
from bwgmma.tb.benches.bench import Run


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


@pytest.mark.parametrize(
    "config", [ConvertConfig(formats=NARROW_FORMATS), FULL_CONVERTER], ids=["narrow", "everything"]
)
def test_the_directed_cases_of_every_source_target_and_mode(config):
    run = Run("convert", "verilator")
    convert.check_requests(run, unit := run.at_full_rate(config), *convert.directed_requests(config))
    convert.check_requests(run, unit, *convert.refused_requests(run.rng, config))
    assert_passed(run)
