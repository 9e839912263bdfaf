"""The jobs `Linear` and `Quantize` on the tile's model, against their definitions."""

import numpy as np
import pytest

from bwgmma import Model, Simulator, TileConfig
from bwgmma.model import vector
from bwgmma.model.convert import Conversion
from bwgmma.model.formats import BF16, E4M3
from bwgmma.model.linear import Linear, Pairing
from bwgmma.model.quantization import Norm, Quantization
from bwgmma.model.tile.machine import TileModel
from bwgmma.model.vector_constants import Reduction
from bwgmma.programs.layout import Image, Program, fp32_bits
from bwgmma.programs.linear import schedule as linear_schedule
from bwgmma.programs.linear.record import linear_program
from bwgmma.programs.quantize import schedule as quantize_schedule
from bwgmma.programs.quantize.record import quantize_programs
from bwgmma.tb.benches.tile import TINY
from tests.support.linear_jobs import assert_same, numbers, random_linear, random_quantization
from tests.support.tiles import DEFAULT, SMALL

SIZES = [DEFAULT, DEFAULT, TINY, TileConfig(tmem_kib=16, smem_kib=8), TileConfig(tmem_kib=128, smem_kib=16)]


def on_tile_model(config, *results):
    """It also checks that no byte outside the results has changed."""
    with results[0].image.load() as memory:
        model, before = TileModel(config, memory), memory.bytes.copy()
        model.exchange(results[0].requests, answers=1)
        assert not model.registers["job_fault"], model.registers["job_fault_place"]
        for each in results:
            rows = each.result.address + each.result.stride * np.arange(each.shape[1])[:, None]
            written = rows + np.arange(each.shape[2] * each.dtype.itemsize)
            before[written] = memory.bytes[written]
        last = max(each.result.address + each.result.batch_stride for each in results)
        assert np.array_equal(before[:last], memory.bytes[:last])
        return [each.read_result(memory)[0] for each in results]


@pytest.mark.parametrize("seed", [*range(60), *(pytest.param(n, marks=pytest.mark.slow) for n in range(60, 600))])
def test_the_schedules_on_tiles_of_every_size(seed):
    rng, config = np.random.default_rng(seed), SIZES[seed % len(SIZES)]
    layer, rows = random_linear(rng, config.tmem_kib >= 32), random_quantization(rng, config.tmem_kib >= 32)
    assert_same(*on_tile_model(config, linear_program(config, layer)), Model().linear(layer))
    for pair in zip(on_tile_model(config, *quantize_programs(config, rows)), Model().quantize(rows), strict=True):
        assert_same(*pair)


def test_a_layer_hands_its_maxima_to_the_quantisation_that_follows(rng):
    m, n, image, sizes = 40, 200, Image(), {"tmem_bytes": DEFAULT.tmem_bytes}
    sums, weights = numbers(rng, m, n), numbers(rng, n)
    a, weight = image.place_numbers(sums), image.place_numbers(weights).address
    d, maxima, codes, scales = (image.reserve((1, *each)) for each in ((m, 2 * n), (1, 4 * m), (m, n), (1, 4 * m)))
    layer = linear_schedule.Linear(
        **{"a": a.address, "a_stride": a.stride, "b": 0, "b_stride": 0, "d": d.address, "d_stride": d.stride},
        **{"m": m, "n": n, "k": 0, "d_format": BF16.port_code, "smem_bytes": DEFAULT.smem_bytes, **sizes},
        **{"maxima": maxima.address, "maxima_weights": weight},
    )
    following = quantize_schedule.Quantize(
        **{"x": d.address, "x_stride": d.stride, "x_bf16": 1, "rows": m, "columns": n, "group": n, **sizes},
        **{"codes": codes.address, "codes_stride": codes.stride, "scales": scales.address, "maxima": maxima.address},
        **{"weight": weight, "inverse_columns": fp32_bits(1 / n), "inverse_largest": fp32_bits(1 / 448)},
    )
    start, x = image.place_chain([layer, following]), sums.astype(BF16.dtype)
    largest = vector.reduced(Reduction.MAGNITUDE, vector.multiply(x, weights))[None]
    wanted = x, largest, *Model().quantize(Quantization(x, Conversion(E4M3), norm=Norm(weights, 0)))
    places = zip((d, maxima, codes, scales), wanted, strict=True)
    got = on_tile_model(DEFAULT, *(Program(start, image, at, (1, *each.shape), each.dtype) for at, each in places))
    for pair in zip(got, wanted, strict=True):
        assert_same(*pair)


def test_a_tile_that_cannot_run_a_job_says_why(rng):
    sums = numbers(rng, 4, 64)
    with pytest.raises(ValueError, match="without the vector unit"):
        Simulator(tile=SMALL).linear(Linear(sums))
    with pytest.raises(ValueError, match="needs 32 KiB of TMEM"):
        Simulator(tile=TINY).linear(Linear(sums, pairing=Pairing.GATED))
    with pytest.raises(ValueError, match="needs 32 KiB of TMEM"):
        Simulator(tile=TINY).quantize(Quantization(sums, Conversion(E4M3), norm=Norm(sums[0], 0)))
