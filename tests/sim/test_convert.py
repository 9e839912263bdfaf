"""Other builds of the converter than its testbench's."""

import numpy as np
import pytest

import bwgmma
from bwgmma.backends.tile import FULL_CONVERTER
from bwgmma.model.config import ConvertConfig
from bwgmma.model.formats import E4M3, NARROW_FORMATS
from bwgmma.model.modes import Rounding
from bwgmma.tb.benches import convert
from bwgmma.tb.benches.bench import Run
from tests.support.oracles import same_bits
from tests.support.runs import assert_passed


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


def test_the_converters_rtl_marks_an_infinite_block_too():
    x = np.float32([[np.inf] + [1] * 31, [3e38] * 32])
    for fmt in ("e2m1", "e4m3"):
        for got, wanted in zip(
            bwgmma.quantize_mx(x, fmt, backend="verilator"), bwgmma.quantize_mx(x, fmt), strict=True
        ):
            same_bits(got, wanted)
