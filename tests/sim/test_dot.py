"""The dot unit's RTL under each rule, against recorded silicon and the golden model."""

import numpy as np
import pytest

import bwgmma
from bwgmma import DotConfig, custom
from bwgmma.model.formats import E4M3, FP16, FP32
from bwgmma.tb.benches import products
from bwgmma.tb.benches.bench import Run
from bwgmma.tb.benches.dot_edges import directed_dots
from bwgmma.tb.sim import operations
from bwgmma.tb.sim.simulation import Simulation
from tests.support.oracles import bits, same_bits
from tests.support.silicon import recordings


@pytest.mark.parametrize("backend", ["model", "verilator"])
@pytest.mark.parametrize("gpu", ["h100", "h200", "b200"])
def test_narrow_recordings_equal_the_exact_sum(silicon, gpu, backend):
    recorded = np.load(silicon / f"{gpu}_e4m3_fp32_mma_sync.npz")
    a, b, c = recorded["a"].view(E4M3.dtype), recorded["b"].view(E4M3.dtype), recorded["c"].view(np.float32)
    same_bits(bits(bwgmma.dot(a, b, c, backend=backend)), recorded["d"])


BOTH = (FP32, FP16)
BUILDS = {
    "v100": DotConfig(profile="v100", accumulators=BOTH),
    "ada": DotConfig(profile="ada", accumulators=BOTH),
    "h100": DotConfig(profile="h100", accumulators=BOTH),
    "b200": DotConfig(profile="b200", accumulators=BOTH, scales=True, stages=5),
    "exact": DotConfig(("e4m3", "e5m2fnuz", "e2m1", "e3m2", "fp16"), accumulators=BOTH),
    "custom": DotConfig(("e4m3fnuz", "bf16"), custom(8, 10, 17, "nearest_even"), BOTH),
    "fp4": DotConfig(profile="fp4"),
    "one stage": DotConfig(("e2m3",), stages=1),
}
GPU_OF_RULE = {"volta": "v100", "ampere": "ada", "ada": "ada", "hopper": "h100", "blackwell": "b200", "mx": "b200"}
GPU_OF_RULE |= {"fp4": "fp4"}


@pytest.mark.parametrize("gpu", ["v100", "ada", "h100", "b200", "fp4"])
def test_the_rtl_matches_every_recording_whose_rule_it_has(silicon, gpu):
    unit, count = Simulation(BUILDS[gpu], "verilator"), 0
    for name, operands, c, product, d in recordings(silicon):
        if GPU_OF_RULE.get(product.rule.name.split("_")[0]) == gpu:
            assert np.array_equal(bits(operations.run_dot(unit, operands, c[:, None, None], product)).ravel(), d), name
            count += len(d)
    assert count


@pytest.mark.parametrize("name", BUILDS)
def test_the_rtl_equals_the_model_on_corner_cases(name):
    config, run = BUILDS[name], Run("dot", "verilator")
    unit = Simulation(config, "verilator")
    for product in products.products_of(config):
        for cases in products.dots_for(run.rng, 20_000 if config.has_runs(product.a) else 1500, config, product, 2):
            products.check_dot(run, unit, *cases, product)
        if product.a == product.b:
            products.check_dot(run, unit, *products.as_dots(directed_dots(product, product.rule.group)), product)
    assert run.passed, "\n".join(run.failures)
