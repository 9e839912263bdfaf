"""Recipes in PyTorch: against `torch._scaled_mm`, in swapped layers, and in their gradients."""

import copy
import io

import pytest
from transformers.integrations.finegrained_fp8 import FP8Linear

from bwgmma.api.quantized import RECIPES
from tests.support.pytorch import bridge, distance, nn, seeded, swapped, torch  # noqa: F401


def rounded(x, recipe, **options):
    return bridge.quantize(x.detach(), recipe=recipe, **options).dequantize()


@pytest.mark.parametrize("recipe", ["tensor", "rowwise"])
@pytest.mark.parametrize("to", ["e4m3", "e5m2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gemm_follows_scaled_mm(recipe, to, dtype):
    a, b = (
        bridge.quantize(torch.randn(48, 160), to, recipe=recipe),
        bridge.quantize(torch.randn(32, 160), recipe=recipe).T,
    )
    scales, bias = [torch.as_tensor(each[1]) for each in (a, b)], torch.randn(32).to(dtype)
    wanted = torch._scaled_mm(a.codes, b.codes, *scales, bias=bias, out_dtype=dtype).float()
    options = {"bias": bias, "to": "fp32" if dtype == torch.float32 else "bf16"}
    size = a.dequantize().abs() @ b.dequantize().abs() + bias.abs()
    for got in (
        bridge.gemm(a, b, **options),
        bridge.gemm(a.codes, b.codes, a_scales=scales[0], b_scales=scales[1], **options),
    ):
        assert got.dtype == dtype
        assert ((got - wanted).abs() <= 2**-21 * size + torch.finfo(dtype).eps * wanted.abs()).all()


@pytest.mark.parametrize("activation", ["relu", "silu", "gelu", "gelu_tanh"])
def test_gradients_pass_a_bias_and_an_activation(activation):
    x, bias = torch.randn(4, 8, requires_grad=True), torch.randn(4, requires_grad=True)
    theirs = nn.GELU("tanh") if activation == "gelu_tanh" else getattr(nn.functional, activation)
    results = bridge.gemm(x, x.T, scale=0.3, bias=bias, activation=activation), theirs(0.3 * x @ x.T + bias)
    assert distance(*results) < 2**-12
    for got, wanted in zip(*(torch.autograd.grad(each.sum(), (x, bias)) for each in results), strict=True):
        assert distance(got, wanted) < 1e-6


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_layer_in_each_recipe_and_its_gradients(recipe):
    layer, x = swapped(nn.Linear(200, 140), recipe=recipe), torch.randn(2, 3, 200, requires_grad=True)
    inputs, weight = rounded(x, recipe), rounded(layer.weight.T, recipe, axis=0)
    y = layer(x)
    assert distance(y, inputs @ weight + layer.bias) < 1e-6
    y.backward(upstream := torch.randn_like(y))
    assert distance(x.grad, upstream @ weight.T) < 1e-6
    assert distance(layer.weight.grad, upstream.flatten(0, 1).T @ inputs.flatten(0, 1)) < 1e-6
    assert torch.equal(copy.deepcopy(layer)(x), y) and layer(x[:0]).shape == (0, 3, 140)
    assert layer.bfloat16()(x[0, 0].bfloat16()).dtype == torch.bfloat16


class OwnLinear(nn.Module):
    def __init__(self, bias, **tensors):
        super().__init__()
        self.bias = bias
        for name, each in tensors.items():
            self.register_buffer(name, each)

    def forward(self, x):
        raise NotImplementedError("this needs a GPU")


def quantised_layer(recipe, weight, bias):
    stored = bridge.quantize(weight, recipe=recipe, block=(128, 128) if recipe == "block128" else None)
    if recipe in ("tensor", "block128"):
        layer = FP8Linear(*weight.shape[::-1], (128, 128) if recipe == "block128" else None, has_bias=True)
        layer.load_state_dict({"weight": stored.codes, "weight_scale_inv": torch.as_tensor(stored[1]), "bias": bias})
        return layer, stored
    second = {"weight_scale_2": torch.tensor(stored.scale)} if recipe == "nvfp4" else {}
    codes = stored.codes.view(torch.uint8) if "fp4" in recipe else stored.codes
    return OwnLinear(bias, weight=codes, weight_scale=stored.scales, **second), stored


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_layer_that_is_quantised_already_keeps_its_codes_and_scales(recipe):
    bias, x = torch.randn(160), torch.randn(3, 256, requires_grad=True)
    layer, stored = quantised_layer(recipe, torch.randn(160, 256) / 50, bias)
    keys = list(layer.state_dict())
    assert bridge.replace_linear(nn.Sequential(layer)) == [layer] and list(layer.state_dict()) == keys
    y, inputs = layer(x), rounded(x, "rowwise" if recipe == "tensor" else recipe)
    assert distance(y, inputs @ stored.dequantize().T + bias) < 1e-6
    y.sum().backward()
    assert distance(x.grad, stored.dequantize().sum(0).expand(3, -1)) < 1e-6 and layer.weight.grad is None
    assert torch.equal(layer.float()(x), y) and torch.equal(swapped(layer)(x), y)
    inputs = rounded(x, "rowwise" if recipe in ("tensor", "block128") else recipe)
    assert distance(swapped(layer, recipe="rowwise")(x), inputs @ stored.dequantize().T + bias) < 1e-6


def test_the_scales_of_compressed_tensors_and_modelopt_are_applied():
    weight, x, smoothing = torch.randn(32, 64) / 50, torch.randn(3, 64), torch.rand(64) + 0.5
    nv, rows = bridge.quantize(weight, recipe="nvfp4"), bridge.quantize(weight * smoothing, recipe="rowwise")
    packed = {"weight_packed": nv.codes.view(torch.uint8), "weight_global_scale": torch.tensor([1 / nv.scale])}
    assert distance(swapped(OwnLinear(None, weight_scale=nv.scales, **packed))(x), x @ weight.T) < 0.2
    layer = OwnLinear(None, weight=rows.codes, weight_scale=rows.scales, pre_quant_scale=1 / smoothing)
    assert distance(swapped(layer)(x), x @ weight.T) < 0.06


def test_scales_that_we_cannot_use_are_refused_before_anything_is_swapped():
    codes = torch.ones(192, 192).to(torch.float8_e4m3fn)
    for layer, cause in (
        (FP8Linear(192, 192, (64, 64)), "fit no recipe"),
        (FP8Linear(192, 192, (96, 96)), "fit no recipe"),
        (OwnLinear(None, weight=codes), "no scale"),
        (OwnLinear(None, weight=codes, weight_scale=torch.ones(()), weight_zero_point=torch.ones(())), "zero points"),
        (OwnLinear(None, weight=codes, weight_scale=torch.ones(()), weight_g_idx=torch.ones(192)), "weight_g_idx"),
        (OwnLinear(None, weight=codes.to(torch.int8), weight_scale=torch.ones(())), "int8 codes"),
    ):
        if isinstance(layer, FP8Linear):
            nn.init.ones_(layer.weight_scale_inv)
        model, x = nn.Sequential(nn.Linear(2, 2), layer), torch.randn(2)
        wanted = model[0](x)
        with pytest.raises(ValueError, match=f"cannot swap 1, .*{cause}"):
            bridge.replace_linear(model)
        assert torch.equal(model[0](x), wanted)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"recipe": "fp8"}, "recipe must be one of"),
        ({"recipe": "nvfp4", "profile": "h100"}, "no rule for e2m1"),
        ({"recipe": "nvfp4", "profile": "fp4", "fp8_backward": True}, "no rule for e5m2"),
        ({"recipe": "rowwise", "accumulate": "fp16"}, "would overflow"),
        ({"scale_rounding": "up"}, "needs the recipe"),
        ({"activation": "relu"}, "its own activation"),
        ({"to": "e4m3"}, "to must be one of"),
        ({"fp8_backward": "no"}, "True or False"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_options_are_refused_at_the_swap(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        bridge.replace_linear(nn.Linear(2, 2), **options)


def gradients(layer, x, upstream):
    return torch.autograd.grad(layer(x), (x, layer.weight, layer.bias), upstream)


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_fp8_gradients_are_near_and_follow_their_seed(recipe):
    plain, x, upstream = nn.Linear(140, 130), torch.randn(3, 50, 140, requires_grad=True), torch.randn(3, 50, 130) / 1e6
    one, same, other = (swapped(copy.deepcopy(plain), recipe=recipe, fp8_backward=True, seed=n) for n in (1, 1, 2))
    first, exact = gradients(one, x, upstream), gradients(plain, x, upstream)
    assert all(0.03 < distance(*pair) < 0.1 for pair in zip(first[:2], exact[:2], strict=True))
    assert distance(first[2], exact[2]) < 1e-6
    assert all(map(torch.equal, first, gradients(same, x, upstream)))
    for later in (other, one):
        assert not any(map(torch.equal, first[:2], gradients(later, x, upstream)[:2]))


@pytest.mark.parametrize("recipe", [None, "tensor", "mxfp8"])
def test_gradients_are_e5m2_unbiased_and_each_layers_own(recipe):
    layers = bridge.replace_linear(nn.ModuleList(nn.Linear(32, 32) for _ in range(2)), recipe=recipe, fp8_backward=True)
    x, upstream = torch.ones(512, 32, requires_grad=True), torch.full((512, 32), 1.05)
    upstream[:, 0] = 1.75  # So that each scale is a power of two.
    for layer in layers:
        nn.init.eye_(layer.weight)
    one, other = (gradients(layer, x, upstream)[0][:, 1:] for layer in layers)
    assert one.unique().tolist() == pytest.approx([1, 1.25]) and one.mean() == pytest.approx(1.05, abs=0.003)
    assert not torch.equal(one, other)


def reloaded(state):
    torch.save(state, saved := io.BytesIO())
    return torch.load(io.BytesIO(saved.getvalue()))


def test_a_resumed_run_goes_on_with_the_bits_that_the_first_would_have_drawn():
    first, resumed = (swapped(nn.Linear(32, 32), fp8_backward=True) for _ in range(2))
    x, upstream = torch.randn(8, 32, requires_grad=True), torch.randn(8, 32)
    in_step_one = gradients(first, x, upstream)
    resumed.load_state_dict(reloaded(first.state_dict()))
    in_step_two = gradients(resumed, x, upstream)
    assert list(first.state_dict()) == ["weight", "bias"] and not any(map(torch.equal, in_step_one[:2], in_step_two))
    assert all(map(torch.equal, in_step_two, gradients(first, x, upstream)))


def test_a_run_resumed_from_the_weights_alone_draws_new_bits():
    layer, x, upstream = nn.Linear(32, 32), torch.randn(8, 32, requires_grad=True), torch.randn(8, 32)
    in_step_one = gradients(swapped(copy.deepcopy(layer), fp8_backward=True), x, upstream)[1]
    layer.weight.data -= 1e-6 * in_step_one
    assert not torch.equal(gradients(swapped(layer, fp8_backward=True), x, upstream)[1], in_step_one)
