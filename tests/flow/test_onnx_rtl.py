"""Imported networks on the RTL, with the golden model's bits and the estimate's cycles."""

import pytest

from bwgmma import Estimator, Simulator
from tests.support.onnx_files import TINY_NETWORKS, Sketch
from tests.support.tiles import DEFAULT


def ragged_moves(s):
    x = s.linear(s.input("x", s.normal(2, 19, 5)), 5, 21)
    return s.Softmax(s.MatMul(s.Transpose(x, perm=[0, 2, 1]), s.Concat(x, x, axis=2)))


@pytest.mark.parametrize("network", [*TINY_NETWORKS, ragged_moves])
def test_a_tiny_network(tmp_path, network):
    s = Sketch(tmp_path)
    net = s.load(y := network(s))
    tile, estimate = (kind(tile=DEFAULT, memory="ddr3") for kind in (Simulator, Estimator))
    assert net.run(s.inputs, tile)[y].tobytes() == net.run(s.inputs, estimate)[y].tobytes()
    assert estimate.cycles == pytest.approx(tile.cycles, rel=0.05)
