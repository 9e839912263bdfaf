"""Comparing a simulator with the golden model."""

import bwgmma
from tests.support.oracles import same_bits


def same_result(got, wanted):
    for pair in zip(got, wanted, strict=True) if isinstance(wanted, tuple) else [(got, wanted)]:
        same_bits(*pair)


def assert_same_on(tile, *calls):
    simulator = bwgmma.Simulator(tile=tile)
    for call in calls:
        before = simulator.cycles
        same_result(call(backend=simulator), call())
        assert simulator.cycles > before
