"""Our attention in PyTorch, and as an implementation for transformers."""

import copy
import os

import pytest

if not os.environ.get("BWGMMA_REQUIRE_TORCH"):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

import bwgmma
from bwgmma import pytorch as bridge


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def distance(got, wanted):
    return float((got.detach() - wanted.detach()).norm() / wanted.detach().norm())


def rounded(x):
    codes, scale = bridge.quantize(x.detach())
    return (codes.float() * scale).requires_grad_()


def test_groups_a_bias_and_a_window_and_their_gradients():
    shapes = (2, 6, 20, 16), (2, 2, 20, 16), (2, 2, 20, 8), (6, 20, 20)
    *inputs, bias = (torch.randn(shape, requires_grad=True) for shape in shapes)
    seen, hidden = [rounded(each) for each in inputs], ~torch.ones(20, 20).tril().triu(-4).bool()
    wanted = scaled_dot_product_attention(*seen, bias.masked_fill(hidden, -torch.inf), enable_gqa=True)
    got, upstream = bridge.quantized_attention(*inputs, bias=bias, window=5), torch.randn_like(wanted)
    assert distance(got, wanted) < 0.03
    theirs = torch.autograd.grad(wanted, (*seen, bias), upstream)
    for pair in zip(torch.autograd.grad(got, (*inputs, bias), upstream), theirs, strict=True):
        assert distance(*pair) < 1e-5
    codes = [bridge.convert(each.detach()) for each in seen]
    [of_bias] = torch.autograd.grad(bridge.attention(*codes, bias=bias, window=5), bias, upstream)
    assert distance(of_bias, theirs[3]) < 0.01


SIZES = {"vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
SIZES |= {"initializer_range": 0.12}  # Large enough for attention to decide the result.
GROUPED = SIZES | {"num_key_value_heads": 2, "intermediate_size": 16}
DECODERS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**GROUPED)),
    "mistral": lambda: transformers.MistralForCausalLM(transformers.MistralConfig(**GROUPED, sliding_window=3)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**SIZES, scale_attn_by_inverse_layer_idx=True)
    ),
}
MODELS = DECODERS | {
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, intermediate_size=16))
}
NEAR = 0.1


def pair_of(name):
    theirs = MODELS[name]().eval()
    ours = copy.deepcopy(theirs)
    ours.set_attn_implementation(bridge.register_attention())
    return ours, theirs


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_padding_on_either_side(name):
    (ours, theirs), tokens = pair_of(name), torch.randint(1, 50, (3, 10))
    assert 1e-3 < distance(ours(tokens).logits, theirs(tokens).logits) < NEAR
    mask = torch.tensor([[1] * 10, [0] * 6 + [1] * 4, [1] * 3 + [0] * 7])
    got, wanted = (each(tokens, attention_mask=mask).logits[mask == 1] for each in (ours, theirs))
    assert distance(got, wanted) < NEAR < distance(theirs(tokens).logits[mask == 1], wanted) / 2


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("padding", [0, 2])
@torch.no_grad()
def test_a_cache_is_filled_in_steps(name, is_static, padding):
    (ours, theirs), tokens = pair_of(name), torch.randint(1, 50, (2, 10))
    mask = (torch.arange(10) >= torch.tensor([[0], [padding]])).long()
    cache = transformers.StaticCache(ours.config, 16) if is_static else transformers.DynamicCache(config=ours.config)
    steps = [
        ours(tokens[:, start:stop], attention_mask=mask[:, :stop], past_key_values=cache).logits
        for start, stop in ((0, 5), (5, 8), (8, 9), (9, 10))
    ]
    wanted = theirs(tokens, attention_mask=mask).logits
    for got, each, counts in zip(steps, wanted.split([5, 3, 1, 1], 1), mask.split([5, 3, 1, 1], 1), strict=True):
        assert distance(got[counts == 1], each[counts == 1]) < 1.5 * NEAR


def test_a_users_float_mask_is_added_and_gradients_flow():
    (ours, theirs), tokens = pair_of("llama"), torch.randint(1, 50, (1, 8))
    mask = (3 * torch.randn(1, 1, 8, 8)).masked_fill(torch.eye(8).roll(1, 1).bool(), torch.finfo().min)
    results = [each(tokens, attention_mask=mask, labels=tokens) for each in (ours, theirs)]
    sum(each.loss for each in results).backward()
    assert distance(*(each.logits for each in results)) < NEAR
    assert distance(*(each.model.layers[0].self_attn.k_proj.weight.grad for each in (ours, theirs))) < 2 * NEAR


@torch.no_grad()
def test_a_causal_or_sliding_mask_reaches_the_tile_as_a_window():
    class Watched(bwgmma.Model):
        def attention(self, job):
            jobs.append(job)
            return super().attention(job)

    jobs, model = [], DECODERS["mistral"]().eval()
    model.set_attn_implementation(bridge.register_attention("watched", backend=Watched()))
    model(torch.randint(1, 50, (1, 10)))
    assert [(job.mask, job.diagonal, job.window, len(job.k)) for job in jobs] == [(None, 0, 3, 2)] * 2


def test_what_our_attention_lacks_is_refused():
    tokens, name = torch.randint(1, 50, (1, 4)), bridge.register_attention()
    with pytest.raises(ValueError, match="no dropout"):
        pair_of("gpt2")[0].train()(tokens)
    with pytest.raises(ValueError, match="capped scores"):
        transformers.Gemma2Model(transformers.Gemma2Config(**GROUPED, head_dim=16, attn_implementation=name))(tokens)
    for options, cause in (({"causal": True}, "not causal"), ({"profile": "h1000"}, "profile must be")):
        with pytest.raises((ValueError, TypeError), match=cause):
            bridge.register_attention(**options)
