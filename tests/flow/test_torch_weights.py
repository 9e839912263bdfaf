"""How swapped layers quantise: each row by itself, unchanged weights once, and published language models well."""

import copy

import pytest

from bwgmma.pytorch.operands import Weight
from tests.support.pytorch import bridge, distance, nn, rounded, seeded, swapped, torch, transformers  # noqa: F401

FP8_RECIPES = [None, "tensor", "rowwise", "block128", "mxfp8"]


@pytest.mark.parametrize("options", [{}, {"accumulate": "fp16"}, {"fp8_backward": True}, {"recipe": "block128"}])
@pytest.mark.parametrize("factor", [1e5, 1e-5, torch.nan])
def test_neither_another_sample_nor_a_later_token_changes_a_result(options, factor):
    model = nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(40, 40, 3), nn.Conv1d(40, 64, 1))
    model[2].weight.data += 1  # So that its mean is taken out.
    x, upstream = torch.randn(2, 40, 6), torch.randn(2, 64, 6)
    change = torch.ones(2, 1, 6)
    change[1] = change[0, :, 4:] = factor
    found = []
    for sizes, gradient_sizes in ((1, 1), (change, change[..., :1])):
        given = (x * sizes).requires_grad_()
        y = swapped(copy.deepcopy(model), **options)(given)
        found.append((y[0, :, :4], torch.autograd.grad(y, given, upstream * gradient_sizes)[0][0]))
    assert all(map(torch.equal, *found))


@pytest.fixture
def quantised(monkeypatch):
    """The shapes of the weights that were quantised."""
    shapes, original = [], Weight.of
    monkeypatch.setattr(Weight, "of", lambda given, how: shapes.append(given.shape) or original(given, how))
    return shapes


def test_unchanged_weights_are_quantised_once(quantised):
    attention, x = nn.MultiheadAttention(8, 2), torch.randn(3, 8)
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), nn.Conv1d(3, 3, 2, groups=3))
    bridge.replace_linear(nn.ModuleList([attention, model]))
    for _ in range(3):
        model(attention(x, 2 * x, 3 * x)[0])
    assert len(quantised) == 6


def one_element(weight):
    weight[17, 33] += 1  # Which the cache's key does not sample.


class Scaled(nn.Module):
    factor = 1

    def forward(self, weight):
        return weight * self.factor


def step(layer):
    layer.weight.grad = torch.randn_like(layer.weight)
    torch.optim.SGD(layer.parameters(), 1).step()


def parametrised(layer):
    nn.utils.parametrize.register_parametrization(layer, "weight", how := Scaled())
    layer(torch.ones(40))
    how.factor = 3


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: one_element(layer.weight.detach()),
        lambda layer: one_element(layer.weight.data),
        lambda layer: one_element(layer.weight.detach().numpy()),
        lambda layer: setattr(layer.weight, "data", torch.randn(30, 40)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(30, 40))),
        lambda layer: layer.load_state_dict(nn.Linear(40, 30, bias=False).state_dict()),
        lambda layer: nn.utils.parametrizations.orthogonal(layer),
        step,
        parametrised,
    ],
)
def test_a_changed_weight_is_never_served_from_the_cache(change):
    layer, x = swapped(nn.Linear(40, 30, bias=False)), torch.randn(3, 40)
    before = layer(x)
    change(layer)
    assert distance(layer(x), rounded(x) @ rounded(layer.weight).T) < 1e-6 < distance(layer(x), before)


def test_the_cache_keeps_no_more_than_the_layer_holds(quantised):
    layer, x = swapped(nn.Linear(8, 8)), torch.randn(8)
    for _ in range(3):
        layer(x)
        layer.weight.data.neg_()
    assert len(quantised) == 3


@pytest.mark.parametrize("recipe", FP8_RECIPES)
def test_what_all_outputs_share_does_not_become_noise(recipe):
    layer, x = nn.Linear(64, 100, bias=False), torch.randn(5, 64, requires_grad=True)
    layer.weight.data += torch.randn(64)
    wanted, upstream = layer(x), torch.randn(5, 100)
    with bridge.count_macs() as macs:
        got = swapped(layer, recipe=recipe)(x)
    assert (got - wanted).norm() < 0.05 * (wanted - wanted.mean(-1, keepdim=True)).norm()
    assert str(macs) == "32,000 of 32,320 MACs ran on bwgmma (99.00%)"
    for pair in zip(*(torch.autograd.grad(y, (x, layer.weight), upstream) for y in (got, wanted)), strict=True):
        assert distance(*pair) < 0.05


@pytest.mark.parametrize("recipe", FP8_RECIPES)
def test_an_outlier_input_with_small_weights_spoils_nothing(recipe):
    layer, x = nn.Linear(64, 50, bias=False), torch.randn(5, 64)
    layer.weight.data[:, 3] /= 1e6
    layer.weight.data[:, 4] /= 1e9
    x[:, 3] *= 1e6
    wanted, got = layer(x), swapped(layer, recipe=recipe)(x)
    gradients = [torch.autograd.grad(y.sum(), layer.weight)[0][:, 4] for y in (got, wanted)]
    assert distance(got, wanted) < 0.05 and distance(*gradients) < 0.05


STORY = (
    "The harbour was quiet when Marta came down to the boats that morning. Her brother had promised to mend the nets "
    "before the weather turned, but he had gone into town instead, and nobody knew when he would be back. Prices had "
    "fallen again over the summer, and several families had already sold their licences."
)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        pytest.param(name, recipe, marks=[pytest.mark.slow] * (recipe is not None or "distil" not in name))
        for name in ("distilbert/distilgpt2", "openai-community/gpt2")
        for recipe in FP8_RECIPES
    ],
)
@torch.no_grad()
def test_published_gpt2_stays_near_fp32_with_its_head_swapped(name, recipe):
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(STORY, return_tensors="pt").input_ids
    wanted = model(tokens).logits[0]
    with bridge.count_macs() as macs:
        got = swapped(model, recipe=recipe)(tokens).logits[0]
    kl = nn.functional.kl_div(got.log_softmax(-1), wanted.log_softmax(-1), reduction="batchmean", log_target=True)
    print(f"KL {kl:.4f}, logits {distance(got, wanted):.1%} off, {macs}")
    assert 1e-3 < kl < 0.05 and distance(got, wanted) < 0.06 and macs.share > 0.98
