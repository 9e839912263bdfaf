"""Softmax on the RTL: the longest rows, and other widths than its testbench's."""

import dataclasses

import numpy as np
import pytest

from bwgmma.model.config import SoftmaxConfig
from bwgmma.model.formats import FP16
from bwgmma.tb.benches import softmax
from bwgmma.tb.benches.bench import Run
from tests.support.runs import assert_passed
from tests.support.softmax import assert_within_bound


@pytest.mark.parametrize("backend", ["model", "verilator"])
@pytest.mark.parametrize("length", [2, 32, 1000, 65_536])
def test_rows_up_to_the_longest(rng, length, backend):
    scores = rng.normal(size=(2**17 // length + 2, length)) * rng.choice([0.3, 3, 8], (2**17 // length + 2, 1))
    scores[0] = np.r_[0, np.full(length - 1, -12.4)]  # Many small weights, each truncated in the sum.
    assert_within_bound(scores.astype(np.float32), FP16, 0.77, 2**15, backend)


@pytest.mark.parametrize(("lanes", "max_row"), [(1, 1), (2, 2), (3, 20), (16, 50)])
def test_softmax_at_other_widths(lanes, max_row):
    run = Run("softmax", "icarus")
    groups = [
        dataclasses.replace(rows, scores=rows.scores[:, :max_row]) for rows in softmax.random_rows(run.rng, 30, max_row)
    ]
    softmax.check_softmax(run, "rows", run.simulation(SoftmaxConfig(lanes, max_row)), groups)
    assert_passed(run)
