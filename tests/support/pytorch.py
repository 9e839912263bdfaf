"""What the tests of the PyTorch bridge share."""

import pytest
import torch
import transformers
from torch import nn

from bwgmma import pytorch as bridge

__all__ = ["bridge", "distance", "nn", "rounded", "seeded", "swapped", "torch", "transformers"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def distance(got, wanted):
    assert got.shape == wanted.shape
    return float((got.detach() - wanted.detach()).norm() / wanted.detach().norm())


def swapped(model, **options):
    bridge.replace_linear(model, **options)
    return model


def rounded(x, axis=-1):
    """By torch's own conversion, to E4M3 with a power-of-two scale for each line along the axis."""
    scales = 2 ** (x.detach().abs().amax(axis, keepdim=True) / 448).log2().ceil()
    return (x.detach() / scales).to(torch.float8_e4m3fn).to(x.dtype) * scales
