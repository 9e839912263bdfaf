"""Running jobs on the tile's model."""

import dataclasses

from bwgmma.model.tile.machine import TileModel


def on_the_tile_model(config, program):
    with program.image.load() as memory:
        model = TileModel(config, memory)
        model.exchange(program.requests, answers=1)
        assert not model.registers["job_fault"]
        return program.read_result(memory)


def random_memories(rng, base):
    return dataclasses.replace(base, tmem_kib=2 ** int(rng.integers(1, 8)), smem_kib=2 ** int(rng.integers(0, 8)))
