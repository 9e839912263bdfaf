"""The jobs `Linear` and `Quantize`, on the tile's model and on its RTL, against their definitions."""

import dataclasses

import numpy as np
import pytest
from tiles import DEFAULT, SMALL

from bwgmma import Model, Simulator, TileConfig
from bwgmma.model import vector
from bwgmma.model.convert import Conversion
from bwgmma.model.formats import BF16, E4M3, E5M2, FP32
from bwgmma.model.linear import Linear, Pairing
from bwgmma.model.matrices import Matrices
from bwgmma.model.modes import Rounding
from bwgmma.model.quantization import Norm, Quantization
from bwgmma.model.tile.machine import TileModel
from bwgmma.model.vector_constants import ACTIVATIONS, Function, Reduction
from bwgmma.programs.layout import Image, Program, fp32_bits
from bwgmma.programs.linear import schedule as linear_schedule
from bwgmma.programs.linear.record import linear_program
from bwgmma.programs.quantize import schedule as quantize_schedule
from bwgmma.programs.quantize.record import quantize_programs
from bwgmma.tb.benches.tile import TINY

SIZES = [DEFAULT, DEFAULT, TINY, TileConfig(tmem_kib=16, smem_kib=8), TileConfig(tmem_kib=128, smem_kib=16)]


def numbers(rng, *shape, dtype=np.float32):
    return rng.normal(size=shape).astype(dtype)


def random_linear(rng, may_pair=True):
    def maybe(value, chance=0.5):
        return value if rng.random() < chance else None

    pairing = Pairing(rng.choice([0, 0, 1, 2]) * may_pair)
    m, k = (int(rng.choice(each)) for each in ([1, 16, 17, 40, 70, 100], [0, 5, 128, 200, 330, 576, 770, 1100, 1344]))
    n = 64 * int(rng.integers(1, 4)) if pairing else int(rng.choice([1, 16, 40, 64, 150, 530 if m < 20 else 70]))
    a, b = (numbers(rng, *shape, dtype=E4M3.dtype).view(np.uint8) for shape in ((1, m, k), (1, k, n)))
    is_blocked = k > 128 and rng.random() < 0.4
    blocks, is_coarse = -(-k // 128) if is_blocked else 1, is_blocked and rng.random() < 0.5
    return Linear(
        Matrices(a, np.ascontiguousarray(b.mT).mT if rng.random() < 0.5 else b) if k else numbers(rng, m, n),
        a_scales=maybe(numbers(rng, blocks, m) / 4, 0.7 + is_blocked),
        b_scales=maybe(numbers(rng, blocks, -(-n // 128) if is_coarse else n), 0.7 + is_blocked),
        is_coarse=is_coarse,
        scale=maybe(0.3, 0.3) or 1.0,
        bias=maybe(numbers(rng, n)),
        c=maybe(numbers(rng, m, n, dtype=maybe(BF16.dtype) or np.float32), 0.5 * (pairing != Pairing.ROTARY)),
        activation=maybe(Function(rng.choice(list(ACTIVATIONS.values())))) or Function.NONE,
        pairing=pairing,
        angles=maybe(numbers(rng, m, int(rng.choice([64, 128])), dtype=BF16.dtype), pairing == Pairing.ROTARY),
        rotated=64 * int(rng.integers(1, n // 64 + 1)) if pairing else 0,
        result=[FP32, BF16, E4M3][rng.integers(2 + may_pair)],
    )


def random_quantization(rng, may_norm=True):
    rows, columns = int(rng.choice([1, 16, 21, 40, 150])), int(rng.choice([1, 24, 128, 200, 576]))
    x = numbers(rng, rows, columns) * 2.0 ** rng.integers(-6, 6, (rows, 1))
    x[rng.integers(rows)] *= rng.choice([0, 1, 1e-37])
    x[rng.integers(rows), rng.integers(columns)] = rng.choice([1, np.inf, np.nan])
    how, kind, norm = Conversion([E4M3, E5M2][rng.integers(2)]), rng.integers(3), rng.integers(3) * may_norm
    if rng.random() < 0.3:
        how = dataclasses.replace(how, rounding=Rounding.STOCHASTIC, seed=7, offset=32 * int(rng.integers(1000)))
    weights = Norm(numbers(rng, columns), 1e-5, numbers(rng, columns) if norm == 2 else None) if norm else None
    return Quantization(
        x.astype([np.float32, BF16.dtype][rng.integers(2)]), how, 128 * (kind == 1) or None, kind == 2, weights
    )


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


def assert_same(got, wanted):
    assert got.dtype == wanted.dtype and got.shape == wanted.shape and got.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("seed", [*range(60), *(pytest.param(n, marks=pytest.mark.slow) for n in range(60, 600))])
def test_the_schedules_on_tiles_of_every_size(seed):
    rng, config = np.random.default_rng(seed), SIZES[seed % len(SIZES)]
    layer, rows = random_linear(rng, config.tmem_kib >= 32), random_quantization(rng, config.tmem_kib >= 32)
    assert_same(*on_tile_model(config, linear_program(config, layer)), Model().linear(layer))
    for pair in zip(on_tile_model(config, *quantize_programs(config, rows)), Model().quantize(rows), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("seed", range(100, 110))
def test_the_jobs_on_the_rtl(seed):
    rng, tile = np.random.default_rng(seed), Simulator(memory="dram")
    layer, rows = random_linear(rng), random_quantization(rng)
    assert_same(tile.linear(layer), Model().linear(layer))
    for pair in zip(tile.quantize(rows), Model().quantize(rows), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("kind", ["plain", "rms", "layer"])
def test_constant_and_tiny_rows_on_the_rtl(rng, kind, is_shared):
    x = np.float32([[1500.7], [1500.7], [-3e15], [0], [1e-36], [2e-38]]) * np.ones(200, np.float32)
    x.view(np.int32)[1] += rng.integers(-2, 3, 200)
    weight = np.ones(200, np.float32)
    norm = None if kind == "plain" else Norm(weight, 1e-12, 0 * weight if kind == "layer" else None)
    job = Quantization(x[3 * is_shared :], Conversion(E4M3), None, is_shared, norm)
    for pair in zip(Simulator().quantize(job), Model().quantize(job), strict=True):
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
