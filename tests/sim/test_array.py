"""Other builds of the MAC array than its testbench's."""

import itertools

import numpy as np
import pytest

from bwgmma import DotConfig, MmaConfig
from bwgmma.model.formats import E2M1
from bwgmma.model.matrices import Matrices
from bwgmma.tb.benches import dot_cases, products
from bwgmma.tb.benches.bench import Run
from bwgmma.tb.sim.simulation import Simulation
from tests.support.runs import assert_passed


def test_the_array_runs_sparse_operands_at_twice_the_dense_rate():
    config = MmaConfig(2, DotConfig((E2M1,), "mx"), transpose=True, sparse=True)
    [product], cycles = products.products_of(config.dot), {}
    for sparse, transposed in itertools.product((False, True), repeat=2):
        run, array = Run("mma", "verilator"), Simulation(config, "verilator")
        operands, c = products.random_tiles(run.rng, 8, 16, 128 >> sparse, product, sparse=sparse)
        products.check_gemm(
            run, "tiles", array, products.with_scales(run.rng, operands), c, product, transposed=transposed
        )
        assert run.passed, "\n".join(run.failures)
        cycles[sparse] = array.cycles
    assert cycles[False] - cycles[True] == 8 * 2 * 16 * 8  # Two of four operations each, at 8 cycles a row.


@pytest.mark.parametrize("dot_units", [1, 4, 8])
def test_smaller_arrays(dot_units):
    run = Run("mma", "icarus")
    a, b = dot_cases.finite_codes(run.rng, 2, 2, 32), dot_cases.finite_codes(run.rng, 2, 32, 16)
    c = run.rng.normal(size=(2, 2, 16)).astype(np.float32)
    products.check_gemm(run, "tile", run.simulation(MmaConfig(dot_units)), Matrices(a, b), c, rows=2)
    assert_passed(run)
