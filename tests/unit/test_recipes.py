"""`quantize` and `gemm` in each recipe, against float64 and ml_dtypes."""

import copy
import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bwgmma
from bwgmma.api import quantize as recipes
from bwgmma.api.quantized import RECIPES
from bwgmma.model.formats import BF16, E2M1, E4M3, E5M2
from tests.support.arrays import normal
from tests.support.oracles import exact_dot, same_bits

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}
F32 = np.ones((2, 2), np.float32)
FP8 = F32.astype(E4M3.dtype)


def whole(rng, *shape, dtype=E4M3.dtype):
    """Small integers, whose sums are exact in any accumulator."""
    return rng.integers(-3, 4, shape).astype(np.float32).astype(dtype)


def factors(rng, *shape, size=1.0):
    return (rng.uniform(0.5, 2, shape) * size).astype(np.float32)


def full(scales, shape, block=128):
    """Scales with as many axes as their operand, for each of its elements."""
    scales = np.asarray(scales).astype(float)
    for axis, size in enumerate(shape):
        if scales.shape[axis] not in (1, size):
            scales = np.repeat(scales, block, axis).take(range(size), axis)
    return scales


def numbers(x):
    block = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}.get(x.recipe, 128)
    return x.codes.astype(float) * x.scale * (1 if x.scales is None else full(x.scales, x.codes.shape, block))


def assert_within_bound(d, a, b, *addends, blocks=1):
    """2^-21 of the terms' magnitudes for each block of K. Below FP32's normal range a term may count as zero."""
    wanted, size = a @ b + sum(addends), np.abs(a) @ np.abs(b) + sum(map(np.abs, addends))
    assert d.shape == wanted.shape
    assert (np.abs(d.astype(float) - wanted) <= blocks * (2.0**-21 * size + 2.0**-125)).all()


@pytest.mark.parametrize("fmt", [E4M3, E5M2], ids=lambda fmt: fmt.name)
@pytest.mark.parametrize(
    ("options", "sides"),
    [
        ({"recipe": "tensor"}, (200, 300)),
        ({"recipe": "rowwise"}, (1, 300)),
        ({"recipe": "rowwise", "axis": 0}, (200, 1)),
        ({"recipe": "block128"}, (1, 128)),
        ({"recipe": "block128", "axis": 0}, (128, 128)),
        ({"recipe": "block128", "block": (128, 128)}, (128, 128)),
        ({"recipe": "block128", "block": (128, 1)}, (128, 1)),
    ],
)
def test_a_scale_is_its_blocks_largest_magnitude_over_the_formats(rng, options, sides, fmt):
    x = normal(rng, 200, 300) * factors(rng, 200, 1) ** 8 * factors(rng, 300) ** 8
    codes, scales = bwgmma.quantize(x, fmt.name, **options)
    rows, columns = (np.arange(0, size, side) for size, side in zip(x.shape, sides, strict=True))
    largest = np.maximum.reduceat(np.maximum.reduceat(np.abs(x), rows, 0), columns, 1)
    scales = np.atleast_2d(scales)
    assert scales.shape == largest.shape and codes.dtype == fmt.dtype
    np.testing.assert_allclose(scales, largest.astype(float) / fmt.largest, rtol=2**-22)
    low, high = ((x / full(scales, x.shape) * (1 + each)).astype(fmt.dtype) for each in (-(2**-21), 2**-21))
    assert ((codes == low) | (codes == high)).all()


def test_nvfp4_follows_nvidias_formula(rng):
    x = normal(rng, 40, 100) * factors(rng, 40, 1) ** 6
    x[0] = 0
    codes, scales, scale = bwgmma.quantize(x, recipe="nvfp4")
    assert scale == np.float32(np.abs(x).max() / (6 * 448))
    same_bits(scales, (np.maximum.reduceat(np.abs(x), range(0, 100, 16), 1) / 6 / scale).astype(E4M3.dtype))
    exact = x[1:] / full(scales, x.shape, 16)[1:] / scale
    low, high = ((exact * (1 + each)).astype(E2M1.dtype) for each in (-(2**-21), 2**-21))
    assert ((codes[1:] == low) | (codes[1:] == high)).all() and not codes[0].any()


def test_the_mx_recipes_are_quantize_mx(rng):
    x = normal(rng, 70, 5)
    for recipe, to, default in (("mxfp8", "e4m3", "up"), ("mxfp4", "e2m1", "floor")):
        for rule in (None, "floor", "up"):
            ours = bwgmma.quantize(x, recipe=recipe, axis=0, scale_rounding=rule)
            theirs = bwgmma.quantize_mx(x, to, axis=0, scale_rounding=rule or default)
            for got, wanted in zip(ours, theirs, strict=True):
                same_bits(got, wanted)


@pytest.mark.parametrize("to", ["e4m3", "e5m2"])
def test_mxfp8_clips_nothing(to):
    x = np.linspace(0.5, 1, 101, dtype=np.float32)[:, None]
    same_bits(bwgmma.quantize(x, to, recipe="mxfp8").dequantize(), bwgmma.convert(x, to).astype(np.float32))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("size", [1.2e-38, 1e-37, 1e-36, 5e-36, 1e-33])
def test_no_recipe_zeroes_a_normal_number(recipe, size):
    small, large = np.full((1, 1), size, np.float32), np.full((1, 1), 1e30, np.float32)
    for a, b in ((small, large), (large, small)):
        d = bwgmma.gemm(bwgmma.quantize(a, recipe=recipe), bwgmma.quantize(b, recipe=recipe, axis=0))
        assert d.item() == pytest.approx(size * 1e30, rel=0.4 if recipe == "mxfp4" else 0.13)


@pytest.mark.parametrize("recipe", ["rowwise", "block128", "mxfp8"])
def test_a_tiny_row_keeps_its_size_beside_ordinary_ones(rng, recipe):
    x, w = factors(rng, 3, 200) * np.float32([[1e-37], [1], [1e3]]), factors(rng, 200, 4, size=1e30)
    d = bwgmma.gemm(bwgmma.quantize(x, recipe=recipe), bwgmma.quantize(w, recipe=recipe, axis=0))
    np.testing.assert_allclose(d, x.astype(float) @ w, rtol=0.02)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("size", [1e-60, 1e60])
def test_float64_beyond_float32s_range_is_refused(recipe, size):
    with pytest.raises(ValueError, match="beyond the range of float32"):
        bwgmma.quantize(np.full((2, 2), size), recipe=recipe)


@pytest.mark.parametrize("recipe", RECIPES)
def test_special_values_stay_special_and_spoil_no_other_row(rng, recipe):
    x = normal(rng, 4, 40)
    x[0, 3], x[1, 35], x[2] = np.nan, -np.inf, 0
    d = bwgmma.gemm(bwgmma.quantize(x, recipe=recipe), bwgmma.quantize(np.ones((40, 1)), recipe=recipe, axis=0))[:, 0]
    assert not np.isfinite(d[:2]).any() and d[2] == 0 and abs(d[3] - x[3].sum()) < 2


@pytest.mark.parametrize("recipe", RECIPES)
def test_stochastic_rounding_is_seeded_and_unbiased(recipe):
    x = np.tile(np.float32([4] + [1.03] * 15), (256, 16))
    one, again, other = (bwgmma.quantize(x, recipe=recipe, rounding="stochastic", seed=seed) for seed in (1, 1, 2))
    same_bits(one.codes, again.codes)
    assert (one.codes != other.codes).any() and len(np.unique(one.codes.view(np.uint8), axis=0)) == len(x)
    assert one.dequantize()[x < 4].mean() == pytest.approx(1.03, abs=0.005)


@pytest.mark.parametrize("recipe", ["tensor", "rowwise", "block128", "nvfp4"])
@pytest.mark.parametrize("dtype", [np.float64, BF16.dtype, np.float16])
def test_the_size_of_a_job_changes_no_bit(rng, monkeypatch, recipe, dtype):
    x, options = rng.normal(size=(3, 700)).astype(dtype), {"recipe": recipe, "rounding": "stochastic", "seed": 3}
    wanted = bwgmma.quantize(x, **options)
    monkeypatch.setattr(recipes, "LONGEST_ROW", 256)
    monkeypatch.setattr(recipes, "NV_BLOCKS_AT_ONCE", 16)
    monkeypatch.setattr("bwgmma.backends.model.PIECE", 32)
    for got, each in zip(bwgmma.quantize(x, **options), wanted, strict=True):
        same_bits(got, each)


@pytest.mark.parametrize(("recipe", "shape"), [("tensor", (1024, -1)), ("rowwise", (-1, 1)), ("block128", (1024, -1))])
def test_quantising_takes_under_four_times_its_input(rng, recipe, shape):
    x = normal(rng, 1 << 21).reshape(shape).T
    tracemalloc.start()
    bwgmma.quantize(x, recipe=recipe)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * x.nbytes


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((1, 1), (1, 1)),
        ((5, 300), (300, 140)),
        ((3, 100), (100, 200)),
        ((3, 300), (300, 3)),
        ((300,), (300, 3)),
        ((3, 300), (300,)),
        ((300,), (300,)),
        ((200,), (2, 200, 3)),
        ((2, 3, 140), (140, 5)),
        ((2, 1, 3, 140), (3, 140, 130)),
        ((0, 140), (140, 3)),
        ((2, 140), (140, 0)),
        ((0, 2, 140), (0, 140, 3)),
        ((2, 0), (0, 3)),
    ],
)
def test_gemm_takes_what_quantize_gives(rng, recipe, a_shape, b_shape):
    x, w = normal(rng, *a_shape) * 50, normal(rng, *b_shape) / 70
    a, b = bwgmma.quantize(x, recipe=recipe), bwgmma.quantize(w, recipe=recipe, axis=-min(w.ndim, 2))
    np.testing.assert_allclose(b.dequantize(), numbers(b), rtol=2**-23)
    assert np.linalg.norm(numbers(b) - w) <= np.linalg.norm(w) * (0.3 if "fp4" in recipe else 0.13)
    c, bias = normal(rng, *np.shape(x @ w)), normal(rng, *b_shape[1:][-1:])
    d = bwgmma.gemm(a, b, c, bias=bias)
    assert d.dtype == np.float32
    assert_within_bound(d, numbers(a), numbers(b), c, bias, blocks=3)
    apart = {"a_scales": a.scales, "b_scales": b.scales, "scale": a.scale * b.scale}
    same_bits(bwgmma.gemm(a.codes, b.codes, c, bias=bias, **apart), d)
    assert bwgmma.gemm(a, b, to="e4m3").codes.shape == d.shape


def test_a_weight_is_transposed_with_its_scales(rng):
    x, w = normal(rng, 3, 300), normal(rng, 300, 300)
    for options in ({"recipe": "rowwise"}, {"recipe": "nvfp4"}, {"recipe": "block128", "block": (128, 128)}):
        a, stored = bwgmma.quantize(x, recipe=options["recipe"]), copy.deepcopy(bwgmma.quantize(w, **options))
        same_bits(bwgmma.gemm(a, stored.T), bwgmma.gemm(a, bwgmma.quantize(w.T, axis=0, **options)))
    with pytest.raises(ValueError, match=r"axis=-2, or pass b\.T"):
        bwgmma.gemm(a, bwgmma.quantize(w, recipe="rowwise"))


@pytest.mark.parametrize("operands", ["e4m3", "bf16", "sparse", "fp16 sum"])
@pytest.mark.parametrize("a_shape", [None, (), (130,), (130, 1), (130, 3), (2, 3), (1, 3)])
@pytest.mark.parametrize("b_shape", [None, (1,), (140,), (1, 140), (3, 140), (3, 2)])
def test_every_pair_of_scale_shapes(rng, a_shape, b_shape, operands):
    a, b = whole(rng, 130, 260, dtype=BF16.dtype if operands == "bf16" else E4M3.dtype), whole(rng, 260, 140)
    if operands == "sparse":
        a = bwgmma.prune(a[:2])
        a_shape = a_shape and tuple({130: 2, 2: 1}.get(each, each) for each in a_shape)
    a_scales, b_scales = (None if each is None else factors(rng, *each) for each in (a_shape, b_shape))
    stored, positions = bwgmma.compress(a) if operands == "sparse" else (a, None)
    c, bias = normal(rng, len(a), 1), normal(rng, 140)
    options = {"positions": positions, "accumulate": "fp16" if operands == "fp16 sum" else None}
    d = bwgmma.gemm(stored, b, c, scale=-0.3, a_scales=a_scales, b_scales=b_scales, bias=bias, **options)
    left = 1 if a_scales is None else full(a_scales if a_scales.ndim == 2 else a_scales.reshape(-1, 1), a.shape)
    right = 1 if b_scales is None else full(np.atleast_2d(b_scales), b.shape)
    assert_within_bound(d, a.astype(float) * left * -0.3, b.astype(float) * right, c, bias, blocks=3)


def test_each_128_is_summed_by_itself(rng):
    a, b = bwgmma.convert(normal(rng, 256) * 30), bwgmma.convert(normal(rng, 256) * 30, "e5m2")
    halves = [exact_dot(a[k : k + 128], b[k : k + 128], np.float32(0)) for k in (0, 128)]
    assert bwgmma.gemm(a, b, a_scales=[1, 4], b_scales=[2, 1]) == halves[0] * 2 + halves[1] * 4
    on_h100 = [bwgmma.gemm(a[k : k + 128], b[k : k + 128], profile="h100") for k in (0, 128)]
    assert bwgmma.gemm(a, b, a_scales=[1, 1], profile="h100") == sum(on_h100) != bwgmma.gemm(a, b, profile="h100")


@settings(max_examples=300)
@given(
    st.integers(0, 2**32),
    st.tuples(*[st.integers(-148, 126)] * 2),
    st.integers(-135, 100),
    st.sampled_from([((1, 1), (1, 1)), ((2, 1), (1, 3)), ((2, 2), (2, 3)), ((2, 2), (2, 1))]),
    st.sampled_from([E4M3.dtype, BF16.dtype]),
    st.sampled_from([0, 29]),
)
def test_extreme_scales_keep_the_bound(seed, exponents, total, shapes, dtype, spread):
    rng = np.random.default_rng(seed)
    a, b = (whole(rng, *shape, dtype=float) * 2.0 ** rng.integers(-9, 8) for shape in ((2, 130), (130, 3)))
    scale = float(factors(rng, size=2.0 ** np.clip(total - sum(exponents), -148, 126)))
    left, right = (
        factors(rng, *shape, size=2.0 ** np.clip(each + spread * rng.integers(-1, 2, shape), -148, 126))
        for shape, each in zip(shapes, exponents, strict=True)
    )
    d = bwgmma.gemm(a.astype(dtype), b.astype(E4M3.dtype), scale=scale, a_scales=left, b_scales=right)
    a, b = a * full(left, a.shape) * scale, b * full(right, b.shape)
    if (np.abs(a) @ np.abs(b)).max() < 2.0**126:
        assert_within_bound(d, a, b, blocks=2)


@pytest.mark.parametrize(
    "scale", [np.float32(1e-42), np.float32(-3e-39), 0.0, -2.0, np.float32([0.1]), np.float32(3e30)]
)
def test_one_scale_is_any_finite_number(scale):
    a = np.full((1, 64), 448, E4M3.dtype)
    assert bwgmma.gemm(a, a.T, scale=scale) == np.float32(64 * 448**2 * np.asarray(scale).item())


def test_rows_and_blocks_may_differ_widely():
    a, sizes = np.full((2, 256), 448, E4M3.dtype), np.float32([1e-30, 1e15])
    d = bwgmma.gemm(a, a.T, a_scales=1 / sizes[:, None] / 1e15, b_scales=sizes[None])
    np.testing.assert_allclose(d, 256 * 448**2 * np.outer(1e-15 / sizes.astype(float), sizes), 1e-6, 1e-37)
    d = bwgmma.gemm(a[0], a[0], a_scales=[1e-36, 1e36], b_scales=[1e36, 1e-36])
    assert d == pytest.approx(256 * 448**2, rel=1e-6)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_follows_the_bias_and_c(rng, name):
    a, b, c, bias = whole(rng, 20, 40), whole(rng, 40, 30), normal(rng, 20, 30), normal(rng, 30)
    x = 0.125 * (a.astype(float) @ b.astype(float)) + c + bias
    d = bwgmma.gemm(a, b, c, scale=0.125, bias=bias, activation=name)
    assert (np.abs(d - ACTIVATIONS[name](x)) <= 2**-12 * np.abs(x) + 2**-21).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_narrow_c_gives_its_dtype_to_the_result_but_not_to_the_sum(rng, dtype):
    a, c = np.full((2, 40), 256, E4M3.dtype), normal(rng, 2, 2).astype(dtype)
    wanted = bwgmma.gemm(a, a.T, c.astype(np.float32), scale=1e-6)
    d = bwgmma.gemm(a, a.T, c, scale=1e-6)
    assert d.dtype == dtype and np.isfinite(wanted).all()
    same_bits(d, wanted.astype(dtype))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_quantised_result_is_the_next_operand(rng, recipe):
    a, b = (bwgmma.quantize(normal(rng, *x), recipe=recipe, axis=y) for x, y in (((4, 140), 1), ((140, 140), 0)))
    to, hidden = "e2m1" if "fp4" in recipe else "e5m2", bwgmma.gemm(a, b, activation="relu")
    apart = {"a_scales": a.scales, "b_scales": b.scales, "scale": a.scale * b.scale}
    for got in (
        bwgmma.gemm(a, b, activation="relu", to=to),
        bwgmma.gemm(a.codes, b.codes, **apart, activation="relu", to=to),
    ):
        assert got.recipe == recipe
        same_bits(bwgmma.gemm(got, b), bwgmma.gemm(bwgmma.quantize(hidden, to, recipe=recipe), b))
    assert bwgmma.gemm(a, b, to="e4m3", to_recipe="rowwise").scales.shape == (4, 1)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: bwgmma.quantize(F32, recipe="blockwise"), "recipe must be one of tensor"),
        (lambda: bwgmma.quantize(F32, "e2m1", recipe="rowwise"), "under rowwise, must be one of e4m3"),
        (lambda: bwgmma.quantize(F32, axis=0), "axis needs a recipe"),
        (lambda: bwgmma.quantize(F32, recipe="rowwise", axis=2), "axis must be from"),
        (lambda: bwgmma.quantize(1.0, recipe="rowwise"), "at least one axis"),
        (lambda: bwgmma.quantize(F32, recipe="rowwise", block=(1, 128)), "needs the recipe block128"),
        (lambda: bwgmma.quantize(F32, recipe="block128", block=64), "block must be one of"),
        (lambda: bwgmma.quantize(F32, recipe="block128", block=(1, 128), axis=0), "do not fit the axis"),
        (lambda: bwgmma.quantize(F32[0], recipe="block128", block=(128, 128)), "do not fit the axis"),
        (lambda: bwgmma.quantize(F32, recipe="nvfp4", scale_rounding="up"), "mxfp8 or mxfp4"),
        (lambda: bwgmma.quantize(F32, recipe="tensor", rounding="stochastic"), "seed"),
        (lambda: bwgmma.quantize(F32, recipe="tensor", rounding="stochastic", seed=1, offset=3), "multiple of 32"),
        (lambda: bwgmma.quantize([1e39], recipe="tensor"), "beyond the range of float32"),
        (lambda: bwgmma.gemm(FP8, FP8, scale=1e39), "finite FP32 number"),
        (lambda: bwgmma.gemm(FP8, FP8, scale=np.nan), "finite FP32 number"),
        (lambda: bwgmma.gemm(FP8, FP8, a_scales=F32[:1]), r"one number or \(2, 1\)"),
        (lambda: bwgmma.gemm(FP8, FP8, b_scales=F32[:, :1]), r"one number or \(1, 2\)"),
        (lambda: bwgmma.gemm(FP8, FP8, a_scales=F32[..., None]), "must be one number"),
        (lambda: bwgmma.gemm(FP8, FP8, a_scales=np.ones((2, 1))), "a_scales is float64"),
        (lambda: bwgmma.gemm(FP8, FP8, a_scales=1e39), "beyond the range"),
        (lambda: bwgmma.gemm(FP8, FP8, bias=F32[:, :1]), r"bias must have the shape \(2,\)"),
        (lambda: bwgmma.gemm(FP8[:0], FP8, activation="tanh"), "activation must be one of relu"),
        (lambda: bwgmma.gemm(FP8, FP8, 1.0, scale=3), "make c float32"),
        (lambda: bwgmma.gemm(*[F32.astype(np.int8)] * 2, bias=F32[0]), "a sum in int32 takes no"),
        (lambda: bwgmma.gemm(FP8, FP8, to_recipe="rowwise"), "to_recipe needs"),
        (lambda: bwgmma.gemm(FP8, FP8, to="e4m3", to_recipe="nvfp4"), "for e4m3, must be one of"),
        (lambda: bwgmma.gemm(bwgmma.quantize(F32, recipe="tensor"), FP8, a_scales=2.0), "its own scales"),
    ],
)
def test_bad_arguments_name_their_cause(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()
