"""Longer random programs on the tile, also under cocotb, where cocotbext-axi drives its buses."""

import pytest

from bwgmma.tb.benches import LONG_BENCHES, suite, tile
from bwgmma.tb.benches.bench import Run
from tests.support.runs import assert_passed
from tests.support.tiles import DEFAULT


@pytest.mark.parametrize("simulator", ["verilator", "icarus"])
def test_the_long_form_of_the_testbench(simulator):
    assert_passed(suite.execute(LONG_BENCHES["tile"], Run("tile", simulator, seed=2)))


@pytest.mark.parametrize("length", [3000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_under_cocotb(length):
    tile.check_programs(run := Run("tile", "verilator", seed=3), DEFAULT, length, cocotb=True)
    assert_passed(run)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10, 20))
def test_a_million_instructions(seed):
    tile.check_programs(run := Run("tile", "verilator", seed=seed), DEFAULT, 100_000, cocotb=False)
    assert_passed(run)
