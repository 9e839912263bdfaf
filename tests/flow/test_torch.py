"""The PyTorch bridge."""

import copy
import inspect
import io

import pytest

import bwgmma
from tests.support.oracles import same_bits
from tests.support.pytorch import bridge, distance, nn, rounded, seeded, swapped, torch, transformers  # noqa: F401


def two_layers():
    return nn.Sequential(nn.Linear(40, 20), nn.Sequential(nn.ReLU(), nn.Linear(20, 7, bias=False)))


def is_in_fp8(layer):
    x = torch.randn(3, layer.in_features)
    return distance(layer(x), nn.functional.linear(rounded(x), rounded(layer.weight), layer.bias)) < 1e-6


@pytest.mark.parametrize("name", ["e4m3", "e5m2", "bf16"])
def test_tensors_keep_their_format(name):
    x = torch.randn(5, 40, requires_grad=True)
    codes = bridge.convert(x, name)
    assert torch.equal(codes.float(), x.to(codes.dtype).float())
    plain = bwgmma.convert(x.detach().numpy(), name)
    same_bits(bridge.gemm(codes, codes.T).detach().numpy(), bwgmma.gemm(plain, plain.T))


def test_every_function_of_the_numpy_api_is_there():
    functions = {name for name in bwgmma.__all__ if inspect.isfunction(getattr(bwgmma, name))}
    assert len(functions) > 10 and functions - {"load_model", "load_network"} <= set(bridge.__all__)
    a, b = bridge.prune(bridge.convert(torch.randn(3, 8))), bridge.convert(torch.randn(8, 2))
    values, positions = bridge.compress(a)
    assert torch.equal(bridge.gemm(values, b, positions=positions), bridge.gemm(a, b))
    assert torch.equal(bridge.unpack(bridge.pack(a), "e4m3").float(), a.float())


def test_packed_fp4():
    pairs = torch.tensor([[0x21, 0xF7], [0x22, 0x22]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    values = bridge.convert(pairs, "fp32")
    assert values.tolist() == [[0.5, 1, 6, -6], [1, 1, 1, 1]]
    assert torch.equal(bridge.convert(values, "e2m1").view(torch.uint8), pairs.view(torch.uint8))
    assert torch.equal(bridge.gemm(pairs, pairs.T), values @ values.T)
    for axis in (0, 1):
        assert torch.equal(bridge.dequantize_mx(*bridge.quantize_mx(values, "e2m1", axis=axis), axis=axis), values)
    with pytest.raises(ValueError, match="last axis must be even"):
        bridge.convert(torch.ones(3), "e2m1")


def test_attention_follows_torch_and_so_do_its_gradients():
    q, k, v = torch.randn(3, 2, 4, 30, 16)
    assert distance(bridge.quantized_attention(q, k, v), nn.functional.scaled_dot_product_attention(q, k, v)) < 0.08
    inputs = torch.stack([q, k, v]).to(torch.float8_e4m3fn).float().requires_grad_()
    got = bridge.quantized_attention(*inputs, causal=True)
    wanted = nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    assert distance(got, wanted) < 0.08
    [straight] = torch.autograd.grad(wanted, inputs, upstream := torch.randn_like(got))
    assert distance(torch.autograd.grad(got, inputs, upstream)[0], straight) < 1e-5


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, 1e30])
def test_a_hidden_key_has_no_effect_on_results_scales_or_gradients(junk):
    clean, mask = torch.randn(3, 5, 8), torch.tensor([True, False, True, True, False])
    dirty = clean.clone()
    dirty[1:, ~mask] = junk
    results = [bridge.quantized_attention(*each.requires_grad_(), mask=mask) for each in (clean, dirty)]
    sum(results).sum().backward()
    assert torch.equal(*results) and torch.equal(clean.grad, dirty.grad) and not dirty.grad[1:, ~mask].any()


def test_attention_on_tiny_inputs_is_the_mean():
    q, v = torch.full((2, 4), 1e-30), torch.tensor([[1.0], [3.0]])
    assert bridge.quantized_attention(q, q, v).tolist() == [[2.0], [2.0]]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: bridge.gemm(x, x.T, x[:, :4], scale=2), lambda x: 2 * x @ x.T + x[:, :4]),
        (lambda x: bridge.dot(x, x, x[:, 0]), lambda x: (x * x).sum(-1) + x[:, 0]),
        (lambda x: bridge.softmax(x, to="fp16", scale=0.5), lambda x: (0.5 * x).softmax(-1)),
        (lambda x: bridge.convert(x, "fp16"), lambda x: x),
        (bridge.prune, lambda x: x * (bridge.prune(x.detach()) != 0)),
    ],
)
def test_functions_have_gradients(ours, theirs):
    x = torch.randn(4, 8, requires_grad=True)
    upstream = torch.randn_like(theirs(x)).half().float()
    got, wanted = (torch.autograd.grad((each(x) * upstream).sum(), x)[0] for each in (ours, theirs))
    assert distance(got, wanted) < 1e-6


@pytest.mark.parametrize("recipe", ["tensor", "rowwise", "block128", "mxfp8", "mxfp4", "nvfp4"])
def test_a_quantized_tensor_has_a_straight_through_gradient(recipe):
    x, w, upstream = torch.randn(4, 32, requires_grad=True), torch.randn(32, 32, requires_grad=True), torch.randn(4, 32)
    a, b = bridge.quantize(x, recipe=recipe), bridge.quantize(w, recipe=recipe).T
    of_x, of_w = torch.autograd.grad(x + bridge.gemm(a, b), (x, w), upstream)
    assert distance(of_x, upstream + upstream @ b.dequantize().T) < 1e-6
    assert distance(of_w, upstream.T @ a.dequantize()) < 1e-6
    [chained] = torch.autograd.grad(bridge.gemm(a, b, to="e4m3").dequantize(), x, upstream)
    assert distance(chained, of_x - upstream) < 1e-6


ONES = torch.ones(32, 32).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    "branch",
    [
        lambda x: bridge.convert(x).float(),
        lambda x: bridge.gemm(bridge.convert(x), ONES),
        lambda x: bridge.gemm(bridge.convert(x, "e2m1"), bridge.convert(ONES, "e2m1")),
        lambda x: bridge.gemm(x.to(ONES.dtype), ONES),
        lambda x: bridge.gemm(bridge.quantize(x)[0], ONES),
        lambda x: bridge.gemm(bridge.quantize(x, recipe="rowwise").codes, ONES),
        lambda x: bridge.gemm(ONES, ONES, a_scales=x[:, :1]),
        lambda x: bridge.dequantize_mx(*bridge.quantize_mx(x)),
        lambda x: bridge.softmax(x).float(),
        lambda x: bridge.attention(*[bridge.convert(x)] * 3),
        lambda x: bridge.unpack(bridge.pack(bridge.convert(x)), "e4m3").float(),
    ],
)
def test_a_gradient_that_cannot_be_right_is_an_error(branch):
    x = torch.randn(32, 32, requires_grad=True)
    (x + branch(x.detach())).sum().backward()
    with pytest.raises(RuntimeError, match="no gradient flows through"):
        (x + branch(x)).sum().backward()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_forward_mode_gradient_is_an_error():
    with torch.autograd.forward_ad.dual_level(), torch.no_grad(), pytest.raises(NotImplementedError, match="jvp"):
        swapped(nn.Linear(2, 2))(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))


@pytest.mark.parametrize("fp8_backward", [False, True])
def test_a_gradient_penalty_has_its_gradient(fp8_backward):
    layer, x = swapped(nn.Linear(8, 6), fp8_backward=fp8_backward), torch.randn(5, 8, requires_grad=True)
    [slope] = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    (slope.sum() + layer.weight.sum()).backward()
    assert torch.equal(layer.weight.grad, torch.full((6, 8), 5.0 + 1))


def test_linear_layers_are_swapped():
    model, x = two_layers(), torch.randn(2, 9, 40)
    wanted = model(x)
    layers = bridge.replace_linear(model)
    on_model = model(x)
    assert len(layers) == 2 and 0 < distance(on_model, wanted) < 0.1
    bridge.replace_linear(model, backend="verilator")
    same_bits(model(x).detach().numpy(), on_model.detach().numpy())


def test_a_layer_can_be_built_from_a_weight():
    weight, bias = torch.randn(6, 4), torch.randn(4)
    layer = bridge.Linear(weight, bias)
    assert torch.equal(layer.weight, weight.T) and is_in_fp8(layer)


def test_a_swapped_layer_keeps_its_state():
    model, x = two_layers().eval(), torch.randn(5, 40)
    parameters, keys, calls = list(model.parameters()), list(model.state_dict()), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    [first, _] = bridge.replace_linear(model)
    assert type(first) is nn.Linear and not first.training
    assert (first.in_features, first.out_features) == (40, 20) and list(model.state_dict()) == keys
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    other = swapped(two_layers())
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(x), model(x)) and calls == [1]


def test_copies_are_independent_and_still_swapped():
    model = swapped(nn.Sequential(two_layers(), transformers.pytorch_utils.Conv1D(3, 7)), profile="h100")
    torch.save(model, saved := io.BytesIO())
    x = torch.randn(5, 40)
    wanted, copies = model(x), [copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)]
    model[1].weight.data.zero_()
    assert not model(x).any() and all(torch.equal(each(x), wanted) for each in copies)
    with pytest.raises(ValueError, match="shallow copy"):
        copy.copy(model[1])(torch.ones(7))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtypes(dtype):
    model, x = two_layers().to(dtype), torch.randn(5, 40, dtype=dtype)
    wanted, got = model(x), swapped(model)(x)
    got.sum().backward()
    assert got.dtype == model[0].weight.grad.dtype == dtype and distance(got, wanted) < 0.1
    with torch.autocast("cpu"):
        assert model.float()(x.float()).dtype == torch.bfloat16


def test_tied_and_shared_layers():
    layer, embedding = nn.Linear(8, 8), nn.Embedding(8, 8)
    layer.weight = embedding.weight
    model = nn.Sequential(layer, nn.ReLU(), layer)
    assert bridge.replace_linear(model) == [layer] and model[0] is model[2] and layer.weight is embedding.weight
    nn.init.normal_(embedding.weight)
    assert is_in_fp8(model[2])


@pytest.mark.parametrize("swaps_first", [False, True])
def test_parametrisations(swaps_first):
    layer = nn.Linear(8, 6)
    for step in (swapped, nn.utils.parametrizations.weight_norm)[:: 1 if swaps_first else -1]:
        step(layer)
    layer(torch.randn(2, 8)).sum().backward()
    assert layer.parametrizations.weight.original0.grad.any() and is_in_fp8(layer) and is_in_fp8(copy.deepcopy(layer))
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    assert is_in_fp8(layer)


def test_gradients_are_straight_through():
    layer, x, upstream = swapped(nn.Linear(8, 6)), torch.randn(5, 8, requires_grad=True), torch.randn(5, 6)
    nn.ReLU(inplace=True)(layer(x))
    layer(x).backward(upstream)
    assert distance(x.grad, upstream @ rounded(layer.weight)) < 1e-6
    assert distance(layer.weight.grad, upstream.T @ rounded(x)) < 1e-6
    assert distance(layer.bias.grad, upstream.sum(0)) < 1e-6


def test_our_scales_spoil_nothing():
    layer = swapped(nn.Linear(8, 6))
    assert torch.equal(layer(torch.full((8,), 1e-35)), layer.bias)
    for dtype, size, options in ((torch.float32, 1e6, {"accumulate": "fp16"}), (torch.float64, 1e200, {})):
        layer, x = nn.Linear(64, 6, bias=False, dtype=dtype), torch.rand(3, 64, dtype=dtype)
        wanted = layer(x)
        assert distance(swapped(layer, **options)(x * size) / size, wanted) < 0.1


def test_skip_takes_exact_names():
    model = nn.ModuleDict({"head": nn.Linear(2, 2), "lm_head": nn.Linear(2, 2), "act": nn.ReLU()})
    for name in ("lm_haed", "act", "lm"):
        with pytest.raises(ValueError, match=f"skip names '{name}'"):
            bridge.replace_linear(model, skip=[name])
    with pytest.raises(ValueError, match="profile must be"):
        bridge.replace_linear(model, profile="h1000")
    assert not is_in_fp8(model.head)
    assert bridge.replace_linear(model, skip="lm_head") == [model.head]
    assert is_in_fp8(model.head) and not is_in_fp8(model.lm_head)


def test_a_compiled_model_gives_the_same_bits():
    model, x = swapped(two_layers()), torch.randn(5, 40)
    with torch.no_grad():
        assert torch.equal(torch.compile(model, backend="eager")(x), model(x))


SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "intermediate_size": 48}
MODELS = {
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=50, d_model=32, d_kv=16, d_ff=48, num_layers=2, decoder_start_token_id=0)
    ),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, **HEADS)),
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, n_head=2)),
    "mamba": lambda: transformers.MambaForCausalLM(transformers.MambaConfig(**SIZES)),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_of_transformers_run_learn_and_save(name, tmp_path):
    model, tokens = MODELS[name]().eval(), torch.randint(50, (2, 9))
    wanted = model(tokens, labels=tokens).logits
    layers = bridge.replace_linear(model)
    result = model(tokens, labels=tokens)
    result.loss.backward()
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert torch.equal(loaded(tokens, labels=tokens).logits, wanted)
    assert torch.equal(swapped(loaded)(tokens, labels=tokens).logits, result.logits)
    assert 1e-3 < distance(result.logits, wanted) < 0.15 and all(each.weight.grad is not None for each in layers)
    assert inspect.signature(model.forward) == inspect.signature(MODELS[name]().forward)
    if model.can_generate():
        assert model.generate(tokens, min_new_tokens=2, max_new_tokens=2).shape[1] in (3, 11)
