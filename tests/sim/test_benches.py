"""The testbenches of `make sim-all` pass."""

import pytest

from bwgmma.cli.benches import BENCHES
from bwgmma.tb.benches import LONG_BENCHES, suite
from bwgmma.tb.benches.bench import Run
from tests.support.runs import assert_passed


@pytest.mark.parametrize(
    ("name", "simulator"), [(name, simulator) for name, bench in BENCHES.items() for simulator in bench.simulators]
)
def test_bench(name, simulator):
    benches = BENCHES | {"documented": LONG_BENCHES["documented"]}
    assert_passed(suite.execute(benches[name], Run(name, simulator, seed=2)))
