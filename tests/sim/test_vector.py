"""Other builds of the vector unit than its testbench's."""

import pytest

from bwgmma import VectorConfig
from bwgmma.tb.benches import vector, vector_edges
from bwgmma.tb.benches.bench import Run
from bwgmma.tb.designs import design_of


@pytest.mark.parametrize(
    ("config", "count"), [(VectorConfig(1), 200), (VectorConfig(2, fpga=True), 200)], ids=["one lane", "fpga"]
)
def test_random_modes_from_an_unknown_state(config, count):
    run = Run("vector", "icarus")
    vector.check_vector(run, "modes", run.simulation(config), vector.random_requests(run.rng, config.lanes, count))
    assert run.passed, "\n".join(run.failures)
    assert design_of(config).latency == 6 + config.fpga


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [VectorConfig(1), VectorConfig(4), VectorConfig(16), VectorConfig(2, fpga=True)], ids=[1, 4, 16, "fpga"]
)
def test_every_directed_case_and_the_rates(config):
    run = Run("vector", "verilator")
    vector.check_numbers(run, unit := run.at_full_rate(config), config.lanes, 8000)
    vector.check_vector(run, "modes", unit, vector.random_requests(run.rng, config.lanes, 10_000))
    vector.check_vector(run, "directed", unit, vector_edges.directed_requests(config.lanes))
    vector.check_rates(run, config, 100)
    assert run.passed, "\n".join(run.failures)
