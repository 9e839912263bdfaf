"""Products, norms and attention against ONNX's reference evaluator, and what fuses into them."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.support.onnx_files import (
    ON_TILE,
    Sketch,
    jobs_of,
    mean,
    relative_error,
    spelt_out_attention,
    spelt_out_gelu,
    spelt_out_layer_norm,
)

PRODUCT = 0.05  # Two operands in E4M3 err by about 3.7% of a sum.
NORM = 0.005  # A row in BF16 errs by about 0.2%, coming in and going out.
ATTENTION = 0.1  # Three products in a row, with Q, K, V and P in E4M3.


@pytest.fixture(params=ON_TILE)
def s(tmp_path, request):
    return Sketch(tmp_path, 23, on_tile=request.param)


@pytest.mark.parametrize("trans_a, trans_b", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("is_constant, addend", [(True, (21,)), (True, (5, 21)), (False, (5, 1)), (False, ())])
def test_gemm(s, trans_a, trans_b, is_constant, addend):
    a, b = s.normal(5, 37), s.normal(37, 21)
    a, b = s.input("a", a.T if trans_a else a), b.T if trans_b else b
    b = b if is_constant else s.input("b", b)
    s.check(
        s.Gemm(a, b, s.normal(*addend, size=3), alpha=-0.5, beta=2.0, transA=trans_a, transB=trans_b), error=PRODUCT
    )


@pytest.mark.parametrize("constant", "ab-")
@pytest.mark.parametrize(
    "a, b",
    [
        ((2, 5, 19), (19, 7)),
        ((19,), (2, 19, 30)),
        ((30, 19), (19,)),
        ((2, 1, 5, 19), (3, 19, 7)),
        ((5, 19), (2, 19, 7)),
    ],
)
def test_matmul(s, a, b, constant):
    a, b = (x if name == constant else s.input(name, x) for name, x in (("a", s.normal(*a)), ("b", s.normal(*b))))
    s.check(s.MatMul(a, b), error=PRODUCT)


def test_a_product_of_activations_takes_a_bias_and_a_residual(s):
    a, b = s.input("a", s.normal(2, 5, 19)), s.input("b", s.normal(2, 19, 7))
    y = s.Add(s.Sub(s.MatMul(a, b), s.normal(7, size=4)), s.input("c", s.normal(5, 7, size=4)))
    assert set(jobs_of(s.check(y, error=PRODUCT))) <= {"Quantization", "Linear", "Transposition"}


@pytest.mark.parametrize(
    "activation",
    [
        lambda s, x: s.Relu(x),
        lambda s, x: s.Gelu(x, approximate="tanh"),
        spelt_out_gelu,
        lambda s, x: s.Mul(s.Mul(0.5, x), s.Add(1.0, s.Erf(s.Mul(x, 0.5**0.5)))),
        lambda s, x: s.Mul(
            s.Mul(x, 0.5), s.Add(s.Tanh(s.Mul(s.Add(x, s.Mul(s.Pow(x, 3.0), 0.044715)), 0.7978846)), 1.0)
        ),
        lambda s, x: s.Mul(s.Sigmoid(x), x),
    ],
)
def test_scales_a_bias_a_residual_and_an_activation_join_the_product(s, activation):
    x = s.input("x", s.normal(6, 24))
    y = s.BatchNormalization(s.linear(x, 24, 24), *(1 + s.normal(24, size=0.2) for _ in range(4)))
    y = s.Div(s.Mul(s.normal(24), s.Transpose(s.Reshape(y, [2, 3, 24]), perm=[1, 0, 2])), 0.5)
    y = activation(s, s.Add(s.input("residual", s.normal(3, 2, 24)), y))
    net = s.check(y, error=PRODUCT)
    assert jobs_of(net) == ["Quantization", "Linear"]
    assert list(net.trace(s.inputs)) == [y]
    assert net.macs == 6 * 24 * 24


@pytest.mark.parametrize(
    "rest",
    [
        lambda s, x, y: [s.Mul(s.Add(y, x), s.normal(24))],
        lambda s, x, y: [s.Add(s.Relu(y), s.normal(24))],
        lambda s, x, y: [s.Sub(s.normal(24), y)],
        lambda s, x, y: [s.Mul(y, s.normal(24, 1))],
        lambda s, x, y: [s.Add(y, y)],
        lambda s, x, y: [s.Add(y, s.normal(2, 1, 24))],
        lambda s, x, y: [y, s.Relu(y)],
        lambda s, x, y: [s.Mul(s.Sigmoid(s.Mul(y, 1.702)), y)],
    ],
)
def test_what_cannot_join_the_product_keeps_its_meaning(s, rest):
    x = s.input("x", s.normal(24, 24))
    s.check(*rest(s, x, s.linear(x, 24, 24)), error=PRODUCT)


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize(
    "operator, parameters", [("LayerNormalization", 1), ("LayerNormalization", 2), ("RMSNormalization", 1)]
)
def test_norms(s, operator, parameters, axis):
    x = s.input("x", 1 + s.normal(3, 5, 21))
    y = getattr(s, operator)(x, *(s.normal(*(3, 5, 21)[axis:]) for _ in range(parameters)), axis=axis, epsilon=0.5)
    assert jobs_of(s.check(y, error=NORM)) == ["Elementwise"]


def channels_first_norm(s, x):
    centre = mean(s, x, 1)
    variance = mean(s, s.Pow(s.Sub(x, centre), 2.0), 1)
    return s.Add(s.Mul(s.normal(5, 1), s.Div(s.Sub(x, centre), s.Sqrt(s.Add(variance, 0.5)))), s.normal(5, 1))


@pytest.mark.parametrize(
    "norm",
    [
        lambda s, x: spelt_out_layer_norm(s, x, 21),
        channels_first_norm,
        lambda s, x: s.Mul(s.normal(21), s.Mul(x, s.Reciprocal(s.Sqrt(s.Add(mean(s, s.Pow(x, 2.0), 2), 0.5))))),
        lambda s, x: s.Mul(s.Div(1.0, s.Sqrt(s.Add(0.5, mean(s, s.Mul(x, x), -1)))), s.Cast(x, to=TensorProto.FLOAT)),
    ],
)
def test_a_norm_that_is_spelt_out_is_recognised(s, norm):
    assert jobs_of(s.check(norm(s, s.input("x", 1 + s.normal(3, 5, 21))), error=NORM)) == ["Elementwise"]


@pytest.mark.parametrize(
    "activation, size, jobs", [("Relu", 1e-3, 3), ("Gelu", 1, 3), ("Gelu", 1e-3, 4), ("Gelu", 300, 4)]
)
def test_an_mlp_behind_a_norm_skips_a_quantisation_only_where_e4m3_holds_its_results(s, activation, size, jobs):
    x = s.LayerNormalization(s.input("x", s.normal(9, 32)), np.ones(32, np.float32))
    y = s.MatMul(getattr(s, activation)(s.MatMul(x, s.normal(32, 70, size=size / 5))), s.normal(70, 11))
    assert len(jobs_of(s.check(y, error=1.5 * PRODUCT))) == jobs


def masks(s, kind, queries, keys):
    visible = s.rng.random((2, 1, 1, keys)) < 0.7
    return {
        "none": lambda: None,
        "boolean input": lambda: s.input("mask", np.broadcast_to(visible, (2, 1, queries, keys))),
        "float input": lambda: s.input("mask", s.normal(2, 4, queries, keys)),
        "constant": lambda: s.normal(4, queries, keys),
        "from the tile": lambda: s.Relu(s.input("mask", s.normal(queries, keys))),
    }[kind]()


@pytest.mark.parametrize("is_normed", [True, False])
@pytest.mark.parametrize(
    "mask, is_causal, key_heads, size, keys",
    [
        ("none", 1, 4, 16, 21),
        ("boolean input", 0, 2, 12, 150),
        ("float input", 0, 4, 8, 7),
        ("constant", 1, 1, 40, 18),
        ("from the tile", 0, 4, 16, 9),
    ],
)
def test_attention(s, is_normed, mask, is_causal, key_heads, size, keys):
    s.on_tile |= is_normed and keys == 150
    x, y = s.input("x", s.normal(2, 18, 32)), s.input("y", s.normal(2, keys, 32))
    if is_normed:
        x, y = (s.RMSNormalization(each, 1 + s.normal(32, size=0.2)) for each in (x, y))
    q, k, v = s.linear(x, 32, 4 * size), s.linear(y, 32, key_heads * size), s.linear(y, 32, key_heads * 24)
    options = {"q_num_heads": 4, "kv_num_heads": key_heads, "is_causal": is_causal}
    net = s.check(s.Attention(q, k, v, masks(s, mask, 18, keys), **options), error=ATTENTION)
    assert ("Attention" in jobs_of(net)) == is_normed


@pytest.mark.parametrize("is_normed", [True, False])
def test_a_query_that_sees_no_key_gives_zeros(s, is_normed):
    x = s.input("x", s.normal(2, 5, 16))
    x = s.RMSNormalization(x, np.ones(16, np.float32)) if is_normed else x
    mask = s.input("mask", np.array([True, False]).repeat(5).reshape(2, 1, 1, 5))
    y = s.Attention(*(s.linear(x, 16, 16) for _ in range(3)), mask, q_num_heads=1, kv_num_heads=1)
    found = s.load(y).run(s.inputs)[y]
    assert np.isfinite(found).all() and found[0].all() and not found[1].any()


@pytest.mark.parametrize("is_normed", [True, False])
def test_keys_that_all_have_the_lowest_bias_weigh_alike(s, is_normed):
    x, mask = s.input("x", s.normal(2, 5, 16)), s.input("mask", np.array([1, 0]).repeat(5).reshape(2, 1, 1, 5))
    bias = s.Mul(s.Sub(1.0, s.Cast(mask, to=TensorProto.FLOAT)), np.finfo(np.float32).min)
    x = spelt_out_layer_norm(s, x, 16) if is_normed else x
    s.check(spelt_out_attention(s, x, 16, 1, bias), error=ATTENTION)


def test_one_product_for_q_k_and_v_with_scores_that_are_filled_where_a_token_is_padding(s):
    ids = s.input("ids", np.array([[3, 4, 5, 1, 1], [7, 1, 2, 2, 9]]))
    x = spelt_out_layer_norm(s, s.Gather(s.normal(10, 32), ids), 32)
    qkv = s.Transpose(s.Reshape(s.linear(x, 32, 72), [2, 5, 3, 2, 12]), perm=[2, 0, 3, 1, 4])
    q, k, v = (s.Reshape(s.Gather(qkv, n), [4, 5, 12]) for n in range(3))
    scores = s.Reshape(s.MatMul(s.Mul(q, 0.3), s.Transpose(k, perm=[0, 2, 1])), [2, 2, 5, 5])
    scores = s.Where(s.Reshape(s.Equal(ids, 1), [2, 1, 1, 5]), -1e9, s.Add(s.normal(2, 5, 5), scores))
    attended = s.Reshape(s.MatMul(s.Softmax(s.Reshape(scores, [4, 5, 5])), v), [2, 2, 5, 12])
    y = s.linear(s.Reshape(s.Transpose(attended, perm=[0, 2, 1, 3]), [2, 5, 24]), 24, 9)
    net = s.check(y, error=ATTENTION)
    assert jobs_of(net) == ["Elementwise", "Linear", "Attention", "Linear"]
    assert net.macs == pytest.approx(10 * (32 * 72 + 24 * 9) + 4 * 5 * 5 * 24, abs=2)


def test_channels_of_very_different_sizes_keep_their_precision_in_attention(s):
    x = spelt_out_layer_norm(s, s.input("x", s.normal(1, 20, 32)), 32)
    gains = np.float32(2) ** s.rng.integers(-14, 15, 32).astype(np.float32)
    q, k, v = (s.Mul(s.linear(x, 32, 32), each) for each in (gains, 1 / gains, gains))
    y = s.Attention(q, s.Add(k, 1000 / gains), v, q_num_heads=2, kv_num_heads=2)
    s.check(s.MatMul(y, s.normal(32, 32) / gains[:, None]), error=ATTENTION)


def test_the_row_that_fills_a_fixed_scale_is_not_clipped(s):
    signs = np.sign(s.normal(32))
    x = s.RMSNormalization(s.input("x", signs[None, None]), np.ones(32, np.float32))
    v = s.MatMul(x, np.outer(signs, np.ones(16, np.float32)))
    y = s.Attention(v, v, v, q_num_heads=1, kv_num_heads=1)
    assert relative_error(s.load(y).run(s.inputs)[y], np.full((1, 1, 16), 32)) < 1 / 16
