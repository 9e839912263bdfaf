"""The profile `exact` against exact fractions, also on its quick way through a BLAS."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import bwgmma
from bwgmma.model import dot
from bwgmma.model.dot import exact_quick, scalar
from bwgmma.model.formats import BF16, E2M1, E4M3, E5M2, FP16, FP32, FP64, TF32
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import EXACT, FMA, Product
from bwgmma.model.rounding import decode
from bwgmma.tb.benches import dot_cases
from tests.support.oracles import exact_dot, same_bits


def oracle(a, b, c):
    return np.array([exact_dot(*case) for case in zip(a, b, c, strict=True)])


def test_worked_cases_hold_for_the_model_and_the_fractions():
    (a, b, c), results = dot_cases.worked()
    a, b = a.view(E4M3.dtype), b.view(E4M3.dtype)
    same_bits(bwgmma.dot(a, b, c), results)
    same_bits(oracle(a, b, c), results)


def test_corner_cases_equal_fractions(rng):
    a, b, c = dot_cases.random_cases(rng, 6000)
    a, b = a.view(E4M3.dtype), b.view(E4M3.dtype)
    same_bits(bwgmma.dot(a, b, c), oracle(a, b, c))


@given(st.data(), st.integers(1, 3), st.integers(1, 3), st.integers(1, 100))
def test_gemm_of_any_shape_equals_fractions(data, m, n, k):
    a, b = (data.draw(arrays(np.uint8, shape)).view(E4M3.dtype) for shape in ((m, k), (k, n)))
    c = data.draw(arrays(np.float32, (m, n), elements=st.floats(width=32)))
    wanted = [[exact_dot(a[i], b[:, j], c[i, j]) for j in range(n)] for i in range(m)]
    same_bits(bwgmma.gemm(a, b, c), np.array(wanted))


def test_a_long_chain_rounds_once_for_each_32_products(rng):
    a, b = dot_cases.finite_codes(rng, 2, 4, 2048).view(E4M3.dtype)
    d = bwgmma.gemm(a, b.T).diagonal()
    same_bits(d, oracle(a, b, np.zeros(4, np.float32)))
    assert (d != (a.astype(np.float64) * b.astype(np.float64)).sum(axis=1).astype(np.float32)).any()


@pytest.mark.parametrize(
    ("fmt", "accumulator"),
    [(E5M2, FP32), (E4M3, FP16), (FP16, FP32), (BF16, FP32), (FP32, FP32), (FP64, FP64)],
    ids=lambda fmt: fmt.name,
)
def test_every_format_equals_fractions(rng, fmt, accumulator):
    a, b, c = dot_cases.random_cases(rng, 400, Product(fmt, fmt, accumulator), 40)
    a, b = a.view(fmt.dtype), b.view(fmt.dtype)
    with np.errstate(invalid="ignore"):
        same_bits(bwgmma.dot(a, b, c), oracle(a, b, c))


def test_a_chain_of_fused_multiply_adds_rounds_after_each_product():
    a, b, c = np.float32([[1 + 2**-23, 2**-24, 2**-24]]), np.float32([[1 - 2**-23, 1, 1]]), np.float32([-1])
    assert bwgmma.dot(a[:, :1], b[:, :1], c, profile="h100") == -(2.0**-46)
    assert bwgmma.dot(a[:, 1:], b[:, 1:], -c, profile="fma") == 1
    assert bwgmma.dot(a[:, 1:], b[:, 1:], -c) == 1 + 2.0**-23


WIDE = (E5M2, FP16, BF16, FP32)
wide_formats = pytest.mark.parametrize("fmt", WIDE, ids=lambda fmt: fmt.name)


def quick(a, b, c, fmt):
    """For values [M, K] and [K, N]. Also how many sums went to the general code."""
    sent = []

    def counting(operands, c, product):
        sent.append(c.size)
        return dot.general(operands, c, product)

    codes = Matrices(*(x.view(fmt.code_dtype)[None] for x in (a, b)))
    with np.errstate(all="ignore"):
        return exact_quick.gemm(codes, c[None], Product(fmt, fmt), counting)[0], sum(sent)


def ordinary(rng, fmt, *shape):
    return rng.normal(size=shape).astype(fmt.dtype)


@pytest.mark.parametrize("count", [60, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "product",
    [
        *(Product(fmt, fmt) for fmt in (*WIDE, TF32, E4M3)),
        *(Product(a, b, c) for a, b, c in [(E4M3, E5M2, FP32), (BF16, E2M1, FP32), (E4M3, E4M3, FP16), (FP16,) * 3]),
        *(Product(fmt, fmt, FP32, FMA) for fmt in (E4M3, BF16, FP32)),
    ],
    ids=lambda product: f"{product.a.name}-{product.b.name}-{product.c.name}-{product.rule.name}",
)
def test_corner_cases_alone_and_together(rng, product, count):
    """One Inf or NaN sends all its neighbours to the general code, so the finite cases also run without them."""
    a, b, c = dot_cases.random_cases(rng, count, product, 45 if product.rule == EXACT else 5)
    wanted = scalar.gemm(Matrices(a[:, None], b[..., None]), c[:, None, None], product).ravel()
    finite = np.isfinite(np.c_[decode(a, product.a), decode(b, product.b)]).all(axis=1) & np.isfinite(c)
    assert count / 2 < finite.sum() < count
    for some in (finite, *np.arange(count)[:, None]):
        same_bits(dot.dot(a[some], b[some], c[some], product), wanted[some])


def test_each_worked_case_alone():
    (a, b, c), results = dot_cases.worked()
    for n in np.arange(len(c))[:, None]:
        same_bits(dot.dot(a[n], b[n], c[n]), results[n])


@wide_formats
@pytest.mark.parametrize("size", [1, 6])
def test_a_tie_that_the_lowest_bit_breaks_at_each_depth_around_the_bound(rng, fmt, size):
    """The products are `top`, half of FP32's last place, and two that leave only the product of their last places."""
    last, top = 2.0**-fmt.frac_bits, 2.0**15
    for depth, sign in itertools.product(range(48, 59), (1, -1)):
        x, y = (top * 2.0**-share / last for share in (depth // 2, depth - depth // 2))
        pairs = [(top, top), (top / 2**12, top / 2**12), ((1 + last) * x, sign * (1 + last) * y)]
        pairs = np.array([*pairs, (x, -sign * (1 + 2 * last) * y), *[(0, 0)] * 28])
        a, b = ordinary(rng, fmt, size, 64), ordinary(rng, fmt, 64, size + 1)
        row, column = rng.integers(size, size=2)
        a[row], b[:, column] = np.r_[np.zeros((32, 2)), rng.permutation(pairs)].T
        d, _ = quick(a, b, np.zeros((size, size + 1), np.float32), fmt)
        assert d[row, column] == top**2 * (1 + (sign > 0) * 2.0**-23), (depth, sign)
        same_bits(d[row], [exact_dot(a[row], each, np.float32(0)) for each in b.T])
        beside_zeros = (np.stack([x, np.zeros_like(x)]) for x in (a[row], b[:, column]))
        assert bwgmma.dot(*beside_zeros, np.zeros(2, np.float32)).tolist() == [d[row, column], 0]


@pytest.mark.parametrize("fmt", [E4M3, *WIDE], ids=lambda fmt: fmt.name)
def test_a_tie_that_is_broken_from_far_below_when_c_is_added(fmt):
    for depth, sign in itertools.product(range(48, 58), (1, -1)):
        top = 2.0 ** (depth - 18)
        a = np.array([[256, top / 2**32, sign * 2.0**-9]], fmt.dtype)
        b = np.array([[0], [256], [2.0**-9]], fmt.dtype)
        assert quick(a, b, np.float32([[top]]), fmt)[0] == top * (1 + (sign > 0) * 2.0**-23)
        a = np.array([[256, 2.0**-4]], fmt.dtype)
        assert quick(a, a.T, np.float32([[sign * 2.0 ** (16 - depth)]]), fmt)[0] == 65536 + (sign > 0) / 128


def test_zeros_underflow_and_overflow_in_the_middle_of_a_chain(rng):
    """Each group of 32 has one product that counts, among zeros of one sign."""
    sizes = [0, 2.0**-133, 2.0**-75, 2.0**-74, 1, 2.0**64]
    a, b = np.zeros((2, 24, 3, 32)) * rng.choice([-1, 1], (2, 24, 3, 1))
    for side in (a, b):
        side[..., 7] = np.copysign(rng.choice(sizes, (24, 3), p=[0.4, 0.2, 0.1, 0.1, 0.1, 0.1]), side[..., 7])
    a, b = (side.reshape(24, 96).astype(BF16.dtype) for side in (a, b))
    c = rng.choice(np.float32([0, -0.0, -0.0, 2.0**-149]), (24, 24))
    wanted = np.array([[exact_dot(x, y, z) for y, z in zip(b, row, strict=True)] for x, row in zip(a, c, strict=True)])
    assert {"-0.0", "0.0", "inf", "-inf", "1e-45"} <= set(map(str, wanted.ravel()))
    same_bits(quick(a, b.T, c, BF16)[0], wanted)


def test_an_fp16_sum_that_underflows_to_minus_zero_stays_so():
    a, b = np.float16([[-(2.0**-24), *[-0.0] * 63]]), np.full((1, 64), 0.5, E2M1.dtype)
    same_bits(bwgmma.dot(a, b, np.float16([0])), np.float16([-0.0]))


@wide_formats
@pytest.mark.parametrize("binades", [0, 7])
def test_ordinary_matrices_hardly_need_the_general_code(rng, fmt, binades):
    a, b = (rng.normal(size=(96, 200)) * 2.0 ** rng.integers(-2 * binades, binades + 1, (2, 96, 200))).astype(fmt.dtype)
    c = rng.normal(size=(96, 96)).astype(np.float32)
    d, sent = quick(a, b.T, c, fmt)
    assert sent < (0.1 if binades else 0.001) * c.size
    codes = Matrices(a.view(fmt.code_dtype)[None], b.view(fmt.code_dtype).T[None])
    same_bits(d, dot.general(codes, c[None], Product(fmt, fmt))[0])
    same_bits(bwgmma.gemm(a, np.ascontiguousarray(b.T), c), d)
    same_bits(d.diagonal(), [exact_dot(*case) for case in zip(a, b, c.diagonal(), strict=True)])
