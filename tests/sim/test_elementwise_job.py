"""`ElementwiseJob` on the RTL, against its definition."""

import numpy as np
import pytest

from bwgmma import Model, Simulator
from bwgmma.graph.buffers import table
from bwgmma.graph.graph import Graph
from bwgmma.graph.rows import add_norm, add_softmax, add_term
from bwgmma.model.formats import BF16
from bwgmma.model.quantization import Norm
from tests.support.elementwise import random_elementwise
from tests.support.linear_jobs import assert_same, numbers
from tests.support.tiles import DEFAULT


@pytest.mark.parametrize(("seed", "memory"), [(0, "dram"), (1, "ddr3")])
def test_random_steps_a_norm_and_a_softmax_in_one_chain(seed, memory):
    rng, graph = np.random.default_rng(seed), Graph("rows")
    for _ in range(4):
        graph.outputs += graph.add("random", random_elementwise(rng, DEFAULT))
    x, norm = table("x", numbers(rng, 35, 150, dtype=BF16.dtype)), Norm(numbers(rng, 150), 1e-5, numbers(rng, 150))
    wide, codes, _ = add_norm(graph, "norm", x, norm)
    graph.outputs += [wide, codes, add_term(graph, "softmax", add_softmax(graph, "softmax", wide))]
    assert_same(Simulator(tile=DEFAULT, memory=memory).run(graph), Model().run(graph))
