"""The cycles of each layer of a PyTorch model."""

import copy

import pytest

import bwgmma
from tests.support.pytorch import bridge, nn, seeded, swapped, torch  # noqa: F401


def test_each_layer_gets_its_own_cycles_and_the_bits_stay():
    model, x = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Sequential(nn.Linear(512, 16))), torch.randn(40, 64)
    estimator, alone = bwgmma.Estimator(memory="ddr3"), bwgmma.Estimator(memory="ddr3")
    ours = swapped(copy.deepcopy(model), backend=estimator)
    with bridge.count_cycles(ours, estimator) as cycles:
        y = ours(x)
    assert torch.equal(y, swapped(copy.deepcopy(model))(x))
    swapped(model[:1], backend=alone)(x)
    assert list(cycles.by_layer) == ["0", "2.0"] and cycles.by_layer["0"] == alone.cycles
    assert cycles.total == estimator.cycles and str(cycles).startswith(f"{cycles.total:,} estimated cycles\n0 ")

    ours(x)
    assert estimator.cycles == 2 * cycles.total  # The hooks have gone.


def test_a_backward_pass_and_a_failure_are_counted_outside_the_layers():
    estimator = bwgmma.Estimator()
    model = swapped(nn.Sequential(nn.Linear(32, 32)), backend=estimator, recipe="rowwise", fp8_backward=True)
    with bridge.count_cycles(model, estimator) as cycles:
        with pytest.raises((ValueError, RuntimeError)):
            model(torch.randn(4, 31))
        model(torch.randn(4, 32)).sum().backward()
    assert list(cycles.by_layer) == ["0", "(outside any forward)"]


def test_a_backend_without_cycles_is_refused():
    with (
        pytest.raises(TypeError, match="needs the Estimator or the Simulator"),
        bridge.count_cycles(nn.ReLU(), "estimate"),
    ):
        pass
