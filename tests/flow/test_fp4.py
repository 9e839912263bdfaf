"""FP4 with a scale for each 16 elements, under the rules `fp4` and `exact`: from the dot unit to the tile."""

import dataclasses
import itertools

import numpy as np
import pytest

import bwgmma
from bwgmma import MmaConfig, TileConfig
from bwgmma.cli.builds import config_from
from bwgmma.model.formats import E2M1, E4M3, SCALE_DTYPE
from bwgmma.model.profiles import ScaleFormat
from bwgmma.tb.benches import products, tile
from bwgmma.tb.benches.bench import Run
from bwgmma.tb.sim.simulation import Simulation
from tests.support.fp4 import DOTS, random_product
from tests.support.oracles import bits, same_bits
from tests.support.runs import assert_passed

MIXED = config_from("dot", {"rule": ["e4m3=exact", "e5m2=mx", "e2m1=fp4"]})


def worked(profile, dtype, cases, backend):
    """A case is C, and for each run its pairs of values and its two scales."""
    values, scales = np.zeros((2, len(cases), 4, 16)), np.ones((2, len(cases), 4))
    for n, (_, *runs) in enumerate(cases):
        for run, (pairs, *both) in enumerate(runs):
            values[:, n, run, : len(pairs)], scales[:, n, run] = np.transpose(pairs), both
    a, b = values.reshape(2, len(cases), -1).astype(E2M1.dtype)
    c, (a_scales, b_scales) = np.float32([case[0] for case in cases]), scales.astype(dtype)
    return bwgmma.dot(a, b, c, a_scales=a_scales, b_scales=b_scales, profile=profile, backend=backend)


ONE, CANCELLING = [(1, 1)], [(6, 6), (-6, 6)]


@pytest.mark.parametrize("backend", ["model", "verilator"])
def test_worked_cases_of_the_rule_fp4(backend):
    wanted = {
        2.0**-35: (0, (CANCELLING, 1, 1), (ONE, 2.0**-35, 1)),  # The last place that is kept.
        0.0: (0, (CANCELLING, 1, 1), (ONE, 2.0**-36, 1)),  # A run that cancels still sets the exponent.
        2.0**-36: (0, ([(0, 6), (6, 0)], 1, 1), (ONE, 2.0**-36, 1)),  # One of zeros does not.
        1.0: (1, ([(-1, 1)], 2.0**-36, 1)),  # Magnitudes are truncated, so this borrows nothing.
        1 - 2.0**-24: (1, ([(-1, 1)], 2.0**-35, 1)),  # And so is the result.
        2.0**-149: (0, *[(ONE, 2.0**-127, 2.0**-24)] * 4),  # The floor keeps what lies below FP32.
        np.inf: (0, ([(2, 1)], 2.0**127, 1)),
        -np.inf: (-np.inf, ([(6, 6)], 2.0**127, 2.0**127)),
    }
    same_bits(worked("fp4", SCALE_DTYPE, list(wanted.values()), backend), np.float32(list(wanted)))
    wanted = {
        2304.0 * 448 * 448: (0, *[([(6, 6)] * 16, 448, 448)] * 4),
        2.0**-20: (0, ([(0.5, 0.5)], 2.0**-9, -(2.0**-9))),  # A scale has no sign.
        2.0**-47: (2.0**-47 + 2.0**-48, (CANCELLING, 2.0**-9, 2.0**-9)),  # A subnormal scale's exponent is -6.
        2.0**-100: (2.0**-100, (ONE, 0, 448)),  # A zero scale has no say.
        0.0: (-0.0, ([(-0.0, 1)] * 16, 1, 1)),
    }
    same_bits(worked("b200", E4M3.dtype, list(wanted.values()), backend), np.float32(list(wanted)))
    assert bits(worked("fp4", E4M3.dtype, [(1, ([(0, 0)], np.nan, 0))], backend)) == 0x7FFF_FFFF


@pytest.mark.parametrize("backend", ["model", "icarus"])
def test_worked_cases_of_the_rule_exact(backend):
    minus, mixed = ([(-1, 1)] * 16, 0, 1), ([(-6, 6)] * 15 + ONE, 0, 1)
    cases = [
        (2.0**24, (ONE, 1, 1), ([(0.5, 0.5)], 2.0**-9, 2.0**-9)),  # The smallest term breaks a tie.
        (2.0**24, (ONE, 1, 1)),
        (2.0**-149, ([(6, 6)] * 16, 448, 448), ([(-6, 6)] * 16, 448, 448)),
        (-0.0, *[minus] * 4),  # Zero scales leave each product its sign.
        (-0.0, *[minus] * 3, mixed),
    ]
    same_bits(worked("exact", E4M3.dtype, cases, backend), np.float32([2**24 + 2, 2**24, 2.0**-149, -0.0, 0.0]))


@pytest.mark.parametrize(
    ("simulator", "count"), [("icarus", 150), pytest.param("verilator", 100_000, marks=pytest.mark.slow)]
)
def test_the_exact_dot_unit(simulator, count):
    run, config = Run("dot", simulator), DOTS["exact"]
    for product in products.products_of(config):
        cases = products.random_runs(run.rng, count, product, ScaleFormat.E4M3)
        products.check_dot(run, Simulation(config, simulator), *cases, product)
    assert_passed(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [MIXED, dataclasses.replace(DOTS["exact"], fpga=True), dataclasses.replace(DOTS["fp4"], stages=3, fpga=True)],
    ids=["mixed", "fpga", "three stages"],
)
def test_other_dot_units(config):
    run = Run("dot", "icarus")
    unit = Simulation(config, "icarus")
    for product in products.products_of(config):
        for cases in products.dots_for(run.rng, 40, config, product):
            products.check_dot(run, unit, *cases, product)
    assert_passed(run)


def test_the_array_takes_64_products_a_dot_unit_and_cycle():
    run, [product] = Run("mma", "icarus"), products.products_of(DOTS["fp4"])
    array = run.at_full_rate(MmaConfig(1, DOTS["fp4"]))
    operands, c = products.random_tiles(run.rng, 1, 2, 128, product)
    products.check_gemm(
        run, "tiles", array, products.with_run_scales(run.rng, operands, ScaleFormat.E4M3), c, product, rows=2
    )
    run.check_cycles("two groups of two rows", array.cycles, 17 + 2 * 2 * 16 + array.design.latency)
    assert_passed(run)


@pytest.mark.slow
def test_an_array_with_sparsity_and_transposition():
    config, run = MmaConfig(2, DOTS["fp4"], transpose=True, sparse=True), Run("mma", "verilator")
    [product] = products.products_of(config.dot)
    for sparse, transposed, fmt in itertools.product((False, True), (False, True), (None, *ScaleFormat)):
        array = Simulation(config, "verilator")
        operands, c = products.random_tiles(run.rng, 4, 16, 150, product, sparse=sparse)
        operands = operands if fmt is None else products.with_run_scales(run.rng, operands, fmt, 16 << transposed)
        products.check_gemm(run, "tiles", array, operands, c, product, transposed=transposed)
        run.check_cycles("three groups", array.cycles, 16 + 4 * 3 * 16 * 8 + 1 + array.design.latency)
    assert_passed(run)


SMALL = TileConfig(dot_units=1, lanes=1, tmem_kib=8, smem_kib=4, sparse=True, generator=False, vector=False)


@pytest.mark.slow
@pytest.mark.parametrize("built", [DOTS["fp4"], DOTS["exact"], MIXED], ids=["fp4", "exact", "mixed"])
def test_the_tile(rng, built):
    config = dataclasses.replace(SMALL, dot=built, reset_format=None)
    simulator = bwgmma.Simulator(tile=config, memory="dram")
    for _ in range(25):
        case = random_product(rng, config, (50, 70, 400))
        same_bits(simulator.gemm(*case), bwgmma.Model().gemm(*case))
    a, b = (rng.integers(0, 16, shape, np.uint8).view(E2M1.dtype) for shape in ((20, 99), (99, 18)))
    a_scales, b_scales = (rng.uniform(0, 448, shape).astype(E4M3.dtype) for shape in ((20, 7), (7, 18)))
    options = {"a_scales": a_scales, "b_scales": b_scales, "profile": "b200" if built.has_fp4 else "exact"}
    same_bits(bwgmma.gemm(a, b, backend=simulator, **options), bwgmma.gemm(a, b, **options))
    run = Run("tile", "verilator")
    tile.check_programs(run, config, 6000, cocotb=False)
    assert_passed(run)
