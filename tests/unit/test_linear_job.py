"""The schedules `LinearJob` and `QuantizeJob` on the tile's model, against their definitions and their source."""

import numpy as np
import pytest

from bwgmma import Model, Simulator, TileConfig
from bwgmma.graph.graph import Graph
from bwgmma.model.convert import Conversion
from bwgmma.model.formats import BF16, E4M3
from bwgmma.model.linear import Linear, Pairing
from bwgmma.model.matrices import Matrices
from bwgmma.model.quantization import Norm, Quantization
from bwgmma.tb.benches.tile import TINY
from tests.support.linear_jobs import assert_same, numbers, random_linear, random_quantization
from tests.support.programs import OnTileModel
from tests.support.schedules import assert_program_follows_source
from tests.support.tiles import DEFAULT, SMALL

SIZES = [DEFAULT, DEFAULT, TINY, TileConfig(tmem_kib=16, smem_kib=8), TileConfig(tmem_kib=128, smem_kib=16)]


def assert_programs_follow_source(tile):
    [chain] = tile.linked.chains.values()
    for each in chain.jobs:
        assert_program_follows_source(each.job)


def assert_right(job, tile):
    assert_same(tile.compute(job), Model().compute(job))
    assert_programs_follow_source(tile)


@pytest.mark.parametrize("seed", [*range(15), *(pytest.param(n, marks=pytest.mark.slow) for n in range(15, 200))])
def test_the_schedules_on_tiles_of_every_size(seed):
    rng, config = np.random.default_rng(seed), SIZES[seed % len(SIZES)]
    tile = OnTileModel(config, memory=["dram", "ddr3"][seed % 2])
    assert_right(random_linear(rng, config.tmem_kib >= 32), tile)
    assert_right(random_quantization(rng, config.tmem_kib >= 32), tile)


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        pytest.param(1, 130, 9000, id="A fills the spare rows, and overflows them"),
        pytest.param(5, 130, 2100, id="A uses spare rows that do not divide a strip"),
        pytest.param(32, 200, 330, id="two strips of A stay, in long chunks"),
        pytest.param(128, 200, 640, id="the next panel fills SMEM"),
        pytest.param(80, 200, 770, id="groups follow a panel round SMEM"),
        pytest.param(80, 130, 1800, id="a panel overflows the room for chunks that stay"),
        pytest.param(340, 130, 32, id="the rows' scales overflow their ring"),
    ],
)
def test_what_stays_on_the_tile_is_not_overwritten(rng, m, n, k):
    a, b = (numbers(rng, 1, rows, k, dtype=E4M3.dtype).view(np.uint8) for rows in (m, n))
    job = Linear(Matrices(a, b.mT), a_scales=numbers(rng, 1, m), b_scales=numbers(rng, 1, n))
    assert_right(job, OnTileModel(DEFAULT, memory="dram"))


@pytest.mark.parametrize("has_norm", [False, True])
def test_a_layer_hands_its_maxima_to_the_quantisation_that_follows(rng, has_norm):
    graph, tile, norm = Graph("pair"), OnTileModel(DEFAULT), Norm(numbers(rng, 200), 0) if has_norm else None
    [x] = graph.add("layer", Linear(numbers(rng, 150, 200), result=BF16))
    graph.outputs += [x, *graph.add("quantisation", Quantization(x, Conversion(E4M3), norm=norm))]
    assert_same(tile.run(graph), Model().run(graph))
    layer, quantisation = (each.job for each in tile.linked.chains[graph].jobs)
    assert layer.maxima == quantisation.maxima != 0
    assert_programs_follow_source(tile)


@pytest.mark.parametrize("rows", [1, 160, 161])
def test_it_hands_on_the_sums_of_squares_too_while_it_has_room(rng, rows):
    graph, tile, norm = Graph("pair"), OnTileModel(DEFAULT), Norm(numbers(rng, 200), 1e-5, squared_at_once=64)
    [x] = graph.add("layer", Linear(numbers(rng, rows, 200), result=BF16))
    graph.outputs += [x, *graph.add("quantisation", Quantization(x, Conversion(E4M3), norm=norm))]
    assert_same(tile.run(graph), Model().run(graph))
    assert bool(tile.linked.chains[graph].jobs[1].job.squares) == (rows <= 160)
    assert_programs_follow_source(tile)


def test_a_tile_that_cannot_run_a_job_says_why(rng):
    sums = numbers(rng, 4, 64)
    with pytest.raises(ValueError, match="without the vector unit"):
        Simulator(tile=SMALL).compute(Linear(sums))
    with pytest.raises(ValueError, match="needs 32 KiB of TMEM"):
        Simulator(tile=TINY).compute(Linear(sums, pairing=Pairing.GATED))
    with pytest.raises(ValueError, match="needs 32 KiB of TMEM"):
        Simulator(tile=TINY).compute(Quantization(sums, Conversion(E4M3), norm=Norm(sums[0], 0)))
