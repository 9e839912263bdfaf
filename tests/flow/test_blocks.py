"""Blocks of the tile, each alone against a model of its every cycle."""

import dataclasses
import re

import pytest

from assurance.blocks import BLOCK_BENCHES
from assurance.blocks.replay import Replay
from assurance.faults import OPERATION, Fault, modules_of, planted
from bwgmma.model.tile.config import TileConfig
from bwgmma.tb.designs import design_of


@pytest.mark.parametrize("name", BLOCK_BENCHES)
def test_a_block_of_the_default_tile_keeps_to_its_model(name):
    assert Replay(BLOCK_BENCHES[name], design_of(TileConfig())).mismatch() is None


def test_a_queue_that_takes_too_much_fails_its_bench():
    tile = design_of(TileConfig())
    name, text = next((name, text) for name, text in modules_of(tile.text).items() if name.endswith("_buffer"))
    assert "i_ready" in dict(OPERATION.findall(text))
    faulty = dataclasses.replace(tile, text=planted(tile.text, [Fault(name, "i_ready", 1, 0, "stuck at 1")]))
    assert re.match(f"{name}_i_ready is wrong", Replay(BLOCK_BENCHES["queues"], faulty).mismatch())
