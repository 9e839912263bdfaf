"""The testbenches pass."""

import pytest

from bwgmma.cli.benches import BENCHES
from bwgmma.tb.benches import LONG_BENCHES, suite
from bwgmma.tb.benches.bench import Run
from tests.support.runs import assert_passed


@pytest.mark.parametrize(
    ("name", "simulator"), [(name, simulator) for name, bench in BENCHES.items() for simulator in bench.simulators]
)
def test_bench(name, simulator):
    assert_passed(suite.execute((BENCHES | LONG_BENCHES)[name], Run(name, simulator, seed=2)))


@pytest.mark.parametrize("simulator", ["verilator", "icarus"])
def test_the_short_form_of_the_tile_bench(simulator):
    assert_passed(suite.execute(BENCHES["tile"], Run("tile", simulator, seed=2)))
