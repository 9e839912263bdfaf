"""Every rule against recorded silicon and its scalar statement."""

import numpy as np
import pytest

import bwgmma
from bwgmma import custom
from bwgmma.model import dot
from bwgmma.model.dot import scalar
from bwgmma.model.formats import E4M3, FORMATS, FP32, FP64
from bwgmma.model.profiles import GPUS, PROFILES, Product
from bwgmma.tb.benches import products
from tests.support.oracles import bits, same_bits
from tests.support.silicon import recordings


def test_the_model_matches_every_recording(silicon):
    count = 0
    for name, operands, c, product, d in recordings(silicon):
        assert np.array_equal(bits(dot.gemm(operands, c[:, None, None], product)).ravel(), d), name
        count += len(d)
    assert count > 100_000


def test_a_gpus_name_picks_its_rule(silicon):
    for path in silicon.glob("*.npz"):
        gpu, operand, result, rule = path.stem.split("_", 3)
        if gpu in GPUS and rule != "mma_sync":
            data, fmt = np.load(path), FORMATS[operand]
            a, b = (data[key][:200].view(fmt.dtype) for key in "ab")
            d = bwgmma.dot(
                a, b, data["c"][:200].view(FORMATS[result].dtype), profile=gpu, a_format=operand, b_format=operand
            )
            same_bits(d, data["d"][:200])


@pytest.mark.parametrize(
    "profile",
    [*(each for name, each in PROFILES.items() if name not in GPUS), custom(8, 10, 17, "nearest_even"), custom(5, 38)],
    ids=lambda profile: profile.name,
)
def test_the_fast_code_equals_the_scalar_rule(rng, profile):
    """As one batch, and case by case: the fast code picks its way by the range of all its operands."""
    for a, rule in profile.rules:
        for accumulator in rule.accumulators:
            b = rng.choice([fmt for fmt, other in profile.rules if other == rule])
            product = Product(a, b, accumulator, rule, saturate=a.name == "int8")
            scales = accumulator == FP32 and FP64 not in (a, b) and rng.random() < 0.5
            operands, c = products.random_dots(rng, 400 // len(profile.rules) + 20, product, scales=scales, groups=2)
            wanted = scalar.gemm(operands, c, product)
            same_bits(dot.gemm(operands, c, product), wanted)
            for n in range(len(c)):
                same_bits(dot.gemm(operands.part(slice(n, n + 1)), c[n : n + 1], product), wanted[n : n + 1])


@pytest.mark.parametrize("profile", ["exact", "hopper_fp8", "blackwell_fp8", "mma_sync"])
@pytest.mark.parametrize("sparse", [False, True])
def test_whole_matrices_equal_the_scalar_rule(rng, profile, sparse):
    product = Product.of(profile, E4M3, E4M3, FP32)
    operands, _ = products.random_tiles(rng, 2, 5, 70, product, n=4, sparse=sparse)
    c = rng.normal(size=(2, 5, 4)).astype(np.float32)
    a, b = operands.a.view(E4M3.dtype), operands.b.view(E4M3.dtype)
    same_bits(bwgmma.gemm(a, b, c, profile=profile, positions=operands.positions), scalar.gemm(operands, c, product))


def one(pairs, c=0.0, profile="hopper_fp8"):
    a, b = np.array(pairs, np.float32).T[:, None].astype(E4M3.dtype)
    return bwgmma.dot(a, b, np.float32([c]), profile=profile)[0]


def test_what_the_recordings_cannot_show():
    assert one([(256, 256)] + [(1, 1)] * 31) == 65536  # A narrow accumulator.
    assert one([(0, 448), (2**-9, 2**-9)]) == 2.0**-18  # A zero takes no part in alignment.
    assert one([(2**-9, 256), (2**-9, 2**-3)]) == 0.5  # A subnormal keeps its nominal exponent.
    assert one([(0, 0)], 1 + 2.0**-14) == 1  # C loses bits even with no product.
    assert bits(one([(-0.0, 1)], -0.0)) == 0


def test_an_unselected_nan_has_no_effect_and_a_pruned_product_is_the_dense_one(rng):
    a = bwgmma.prune(bwgmma.convert(rng.integers(-8, 9, (6, 128)).astype(np.float32)))
    b = bwgmma.convert(rng.integers(-8, 9, (128, 5)).astype(np.float32))
    values, positions = bwgmma.compress(a)
    assert values.shape == (6, 64)
    same_bits(bwgmma.gemm(values, b, positions=positions), bwgmma.gemm(a, b))
    assert bwgmma.gemm(a[0, :2] * 0, bwgmma.convert([1, np.nan, np.inf, 1]), positions=[0, 3]) == 0


@pytest.mark.parametrize("shape", [(16, 16, 128), (32, 32, 64)])
def test_scaled_products_follow_their_scales(rng, shape):
    m, n, k = shape
    x, y = rng.normal(size=(m, k)) * 2.0 ** rng.integers(-30, 30, (m, 1)), rng.normal(size=(k, n))
    (a, a_scales), (b, b_scales) = bwgmma.quantize_mx(x, "e2m1"), bwgmma.quantize_mx(y, "e2m1", axis=0)
    wanted = bwgmma.dequantize_mx(a, a_scales).astype(float) @ bwgmma.dequantize_mx(b, b_scales, axis=0)
    for profile in ("exact", "mx", "fp4"):
        np.testing.assert_array_equal(bwgmma.gemm(a, b, a_scales=a_scales, b_scales=b_scales, profile=profile), wanted)


def test_mixed_forms_convert_before_and_after():
    a, b = np.float16([[1, 2**-12]]), np.float16([[1], [1]])
    assert bwgmma.gemm(a, b, np.float16(0)).dtype == np.float16
    assert bwgmma.gemm(a, b, np.float16(0), accumulate="fp32", to="fp32") == 1 + 2**-12
    assert bwgmma.gemm(a, b, np.float32(0), accumulate="fp16") == 1
    assert bwgmma.gemm(a, b, to="bf16").dtype.name == "bfloat16"
    assert bwgmma.gemm(np.float32([1 + 2**-11]), np.float32([1]), a_format="tf32", b_format="tf32") == 1
