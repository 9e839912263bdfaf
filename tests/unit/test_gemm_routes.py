"""Which way a `gemm` takes, and that the way does not show in its bits."""

import numpy as np
import pytest

import bwgmma
from bwgmma.api import gemm as gemm_module
from bwgmma.api.gemm_routes import Route, route_of
from bwgmma.model.formats import BF16, E4M3, E5M2
from tests.support.oracles import same_bits
from tests.support.programs import OnTileModel
from tests.support.tiles import DEFAULT, SMALL

ONES = np.ones((2, 2), E4M3.dtype)


@pytest.fixture
def routes(monkeypatch):
    taken = []
    monkeypatch.setattr(gemm_module, "route_of", lambda *given: taken.append(route_of(*given)) or taken[-1])
    return taken


@pytest.mark.parametrize(
    ("options", "route"),
    [
        ({}, Route.ARRAY),
        ({"c": np.float32(1), "to": "e4m3"}, Route.ARRAY),
        ({"to": "bf16"}, Route.SCALED),
        ({"c": np.ones(2, BF16.dtype), "scale": 0.25}, Route.SCALED),
        ({"scale": 0.3}, Route.LAYERS),
        ({"scale": 2.0**-120}, Route.HOST),
        ({"c": np.float32(1e-40), "scale": 2.0}, Route.HOST),
        ({"c": np.float32(-0.0), "scale": 2.0}, Route.HOST),
        ({"c": np.float16(1), "scale": 2.0}, Route.HOST),
        ({"scale": 2.0, "backend": OnTileModel(SMALL)}, Route.HOST),
    ],
)
def test_the_route(routes, options, route):
    bwgmma.gemm(ONES, ONES, **options)
    assert routes == [route]


class WithoutVectorUnit(bwgmma.Model):
    has_vector_unit = False


def test_the_tile_scales_as_the_host_does(rng, routes):
    def numbers(dtype, *shape):
        values = rng.choice([rng.normal(size=shape), rng.integers(-1, 2, shape), -np.zeros(shape)], p=[0.6, 0.3, 0.1])
        values.flat[0] = rng.choice([1, 1, 1, np.inf, np.nan])
        is_wide = np.dtype(dtype).itemsize > 1
        return np.ldexp(values, rng.choice([0, 0, 0, -110, -55, 55, 110]) * is_wide).astype(dtype)

    for _ in range(400):
        dtype = [E4M3.dtype, E5M2.dtype, BF16.dtype][rng.integers(3)]
        a, b, c = numbers(dtype, 2, 3, 40), numbers(dtype, 40, 5), numbers([np.float32, BF16.dtype][rng.integers(2)], 5)
        options = {"c": c if rng.random() < 0.5 else None, "scale": 2.0 ** int(rng.choice([0, -2, 3, -90, 90, -108]))}
        options |= {"to": rng.choice([None, "bf16", "fp16"]), "profile": rng.choice(["exact", "h100"])}
        same_bits(bwgmma.gemm(a, b, **options), bwgmma.gemm(a, b, **options, backend=WithoutVectorUnit()))
    assert routes[::2].count(Route.SCALED) > 100 and routes[::2].count(Route.HOST) > 100


@pytest.mark.parametrize(
    "options",
    [
        {"to": "bf16"},
        {"to": "e4m3", "scale": 0.5},
        {"to": "e5m2", "to_recipe": "block128", "c": np.ones(130, BF16.dtype), "scale": 4.0},
        {"to": "e4m3", "to_recipe": "rowwise", "bias": np.ones(130, np.float32), "activation": "relu"},
    ],
    ids=range(4),
)
@pytest.mark.parametrize("batch", [(), (2,)], ids=["one", "batch"])
def test_a_call_that_the_tile_can_do_whole_is_one_chain(rng, options, batch):
    a, b = bwgmma.convert(rng.normal(size=(*batch, 3, 40))), bwgmma.convert(rng.normal(size=(*batch, 40, 130)))
    backend = OnTileModel(DEFAULT)
    got, wanted = (bwgmma.gemm(a, b, **options, backend=each) for each in (backend, "model"))
    assert backend.starts == 1
    for ours, theirs in zip(got, wanted, strict=True):
        same_bits(ours, theirs)
