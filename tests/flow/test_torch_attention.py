"""Our attention in PyTorch, and as an implementation for transformers."""

import copy

import pytest

import bwgmma
from tests.support.pytorch import bridge, distance, nn, seeded, swapped, torch, transformers  # noqa: F401

scaled_dot_product_attention = nn.functional.scaled_dot_product_attention


def test_groups_a_bias_and_a_window_and_their_gradients():
    shapes = (2, 6, 20, 16), (2, 2, 20, 16), (2, 2, 20, 8), (6, 20, 20)
    *inputs, bias = (torch.randn(shape).to(torch.float8_e4m3fn).float().requires_grad_() for shape in shapes)
    seen, hidden = (
        [each.detach().clone().requires_grad_() for each in inputs],
        ~torch.ones(20, 20).tril().triu(-4).bool(),
    )
    wanted = scaled_dot_product_attention(*seen, bias.masked_fill(hidden, -torch.inf), enable_gqa=True)
    got, upstream = bridge.quantized_attention(*inputs, bias=bias, window=5), torch.randn_like(wanted)
    assert distance(got, wanted) < 0.03
    theirs = torch.autograd.grad(wanted, (*seen, bias), upstream)
    for pair in zip(torch.autograd.grad(got, (*inputs, bias), upstream), theirs, strict=True):
        assert distance(*pair) < 1e-5
    codes = [bridge.convert(each.detach()) for each in seen]
    [of_bias] = torch.autograd.grad(bridge.attention(*codes, bias=bias, window=5), bias, upstream)
    assert distance(of_bias, theirs[3]) < 0.01


@pytest.mark.parametrize("shapes", [[(2, 4, 9, 16), (2, 2, 9, 16), (2, 1, 9, 8)], [(2, 9, 16)] * 3])
@pytest.mark.parametrize("factor", [1e5, 1e-5, torch.nan])
def test_another_sample_changes_nothing(shapes, factor):
    inputs = [torch.randn(shape) + 2 for shape in shapes]
    for each in inputs:
        each[1] *= factor
    alone = bridge.quantized_attention(*(each[0] for each in inputs), causal=True)
    together = bridge.quantized_attention(*inputs, causal=True)[0]
    assert torch.equal(together, bridge.quantized_attention(*(each[:1] for each in inputs), causal=True)[0])
    assert distance(together, alone) < 1e-3


def test_shared_keys_and_a_learnt_scale():
    q, k, v, scale = torch.randn(2, 3, 7, 16), torch.randn(9, 16), torch.randn(3, 9, 8), torch.tensor(0.3)
    inputs, mask = [each.requires_grad_() for each in (q, k, v, scale)], torch.rand(2, 1, 7, 9) > 0.3
    wanted = (scale * q @ k.T).masked_fill(~mask, -torch.inf).softmax(-1) @ v
    got = bridge.quantized_attention(q, k, v, scale=scale, mask=mask)
    assert distance(got, wanted) < 0.08
    for pair in zip(*(torch.autograd.grad(y, inputs, wanted.detach()) for y in (got, wanted)), strict=True):
        assert distance(*pair) < 0.12


@pytest.mark.parametrize("harm", ["none", "K bias", "K outlier", "V outlier"])
def test_a_large_channel_spoils_nothing(harm):
    (q, k, v), sizes = torch.randn(3, 1, 2, 40, 32), torch.ones(32)
    wanted = scaled_dot_product_attention(q, k, v, is_causal=True)
    sizes[5] = 1e6
    changed = {"K bias": (q, k + 100 * torch.randn(32), v), "K outlier": (q / sizes, k * sizes, v)}
    got = bridge.quantized_attention(*changed.get(harm, (q, k, v * sizes if harm == "V outlier" else v)), causal=True)
    assert distance(got / sizes if harm == "V outlier" else got, wanted) < 0.06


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


@torch.no_grad()
def test_a_sequence_in_a_batch_has_the_bits_that_it_has_beside_any_other():
    model, mask = swapped(pair_of("llama")[0]), torch.tensor([[0] * 3 + [1] * 7, [1] * 10])
    embeddings = torch.randn(2, 10, 64)
    beside_another = torch.stack([embeddings[0], torch.randn(10, 64)])
    assert torch.equal(*(model(inputs_embeds=x, attention_mask=mask).logits[0] for x in (embeddings, beside_another)))


@pytest.mark.parametrize("harm", ["K bias", "V outlier"])
@torch.no_grad()
def test_a_language_model_with_a_large_channel_is_as_near_as_without(harm):
    def error(model):
        ours = swapped(copy.deepcopy(model))
        ours.set_attn_implementation(bridge.register_attention())
        return distance(ours(tokens).logits, model(tokens).logits)

    sizes = GROUPED | {"num_attention_heads": 2, "head_dim": 64, "rope_theta": 1e6}
    model, tokens = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**sizes)).eval(), torch.randint(50, (1, 48))
    usual = error(model)
    for attention in (each.self_attn for each in model.model.layers):
        if harm == "K bias":  # A length of 300, on RoPE's eight slowest pairs.
            attention.k_proj.bias.view(2, 2, 32)[..., -8:] = 75
        else:
            attention.v_proj.weight[5] *= 1e4
            attention.o_proj.weight[:, 5] /= 1e4
    assert error(model) < 1.25 * usual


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
        def load(self, *graphs):
            jobs.extend(operation.job for graph in graphs for operation in graph.operations)
            return super().load(*graphs)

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
