"""The job `Gemm` on the tile's model."""

from bwgmma.graph.jobs import Gemm
from tests.support.programs import OnTileModel
from tests.support.schedules import assert_program_follows_source


def on_the_tile_model(config, operands, c, product, memory="dram"):
    """It also holds the job's programs to their source."""
    backend = OnTileModel(config, memory=memory)
    [result] = backend.compute(Gemm(operands, c, product))
    [[linked]] = (chain.jobs for chain in backend.linked.chains.values())
    assert_program_follows_source(linked.job)
    return result
