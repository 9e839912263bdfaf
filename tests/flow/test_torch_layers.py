"""Which products `replace_linear` reaches, which it refuses, and how many MACs it reports."""

import copy

import pytest

import bwgmma
from tests.support.pytorch import bridge, distance, nn, rounded, seeded, swapped, torch, transformers  # noqa: F401


def on_codes(x):
    """Small integers, which E4M3 holds at any power-of-two scale. A right product of them is exact."""
    return x.detach().copy_(torch.randint(-3, 4, x.shape))


def is_exact_and_on_bwgmma(model, x):
    """The result and all gradients equal torch's, and no MAC of the forward pass stayed in torch."""
    for each in (x, *model.parameters()):
        on_codes(each)
    ours = swapped(copy.deepcopy(model))
    with bridge.count_macs() as macs:
        got = ours(x.requires_grad_())
    wanted = model(x)
    upstream = on_codes(torch.empty_like(wanted))
    found = [torch.autograd.grad(y, (x, *each.parameters()), upstream) for y, each in ((got, ours), (wanted, model))]
    return torch.equal(got, wanted) and all(map(torch.equal, *found)) and macs.share == 1


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2), (2, 4, 11)),
        (nn.Conv1d(4, 4, 4, padding=3, groups=4), (4, 7)),
        (nn.Conv2d(3, 5, (2, 3), padding="same", dilation=(1, 2), bias=False), (2, 3, 6, 7)),
        (nn.Conv2d(4, 6, 3, stride=(2, 1), padding=(1, 2), groups=2, padding_mode="reflect"), (2, 4, 6, 5)),
        (nn.Conv3d(2, 3, 2, padding="valid"), (1, 2, 3, 4, 5)),
        (nn.ConvTranspose1d(4, 6, 3, stride=3, output_padding=2, groups=2), (4, 5)),
        (nn.ConvTranspose2d(3, 2, (3, 2), stride=2, padding=(1, 0), output_padding=1, dilation=(1, 2)), (2, 3, 4, 5)),
        (nn.ConvTranspose3d(2, 2, 2, stride=2, bias=False), (1, 2, 2, 3, 2)),
    ],
)
def test_convolutions(layer, shape):
    assert is_exact_and_on_bwgmma(layer, torch.empty(shape))


class Written(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.product, self.w = product, nn.Parameter(torch.randn(3, 8, 8))
        self.register_buffer("keep", torch.ones(8, 8).tril())

    def forward(self, x):
        return self.product(self, x)


WAYS = {
    "matmul": lambda m, x: x @ m.w[0],
    "weight first": lambda m, x: m.w[1, :5] @ x.mT,
    "experts": lambda m, x: torch.bmm(x, m.w.mT),
    "gathered experts": lambda m, x: torch.bmm(m.w[torch.tensor([2, 0, 2])], x[:, 0, :, None]),
    "vectors": lambda m, x: (x[0, 0] @ m.w).sum(0) + m.w[0].mv(x[0, 1]) + (x @ m.w[0, 0]).sum(),
    "cast and masked": lambda m, x: nn.functional.linear(x, weight=(m.w[0].double() * m.keep.double()).type_as(x)),
    "joined": lambda m, x: nn.functional.linear(x, torch.cat(m.w.unbind()[:2]), m.w[2, :2].flatten()),
    "addmm": lambda m, x: torch.addmm(x[1], x[0], m.w[0], beta=2, alpha=0.5) + x.baddbmm(x, m.w),
    "einsum": lambda m, x: torch.einsum("eti,eio->toe", x, m.w),
    "einsum over two axes": lambda m, x: torch.einsum("e o i, e...i", m.w, x),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_write_a_product(way):
    assert is_exact_and_on_bwgmma(Written(WAYS[way]), torch.empty(3, 4, 8))


@torch.library.custom_op("tests::times", mutates_args=())
def times(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w


@pytest.mark.parametrize(
    "product",
    [
        lambda m, x: torch.tensordot(x, m.w[0], 1),
        lambda m, x: torch.einsum("ti,io,op->tp", x, m.w[0], m.w[1]),
        lambda m, x: torch.mm(x, m.w[0], out=torch.empty(4, 8)),
        lambda m, x: nn.functional.bilinear(x, x, m.w),
        lambda m, x: times(x, m.w[0]),
    ],
)
@torch.no_grad()
def test_other_ways_are_refused_until_skip_names_them(product):
    x, model = torch.randn(4, 8), nn.Sequential(nn.Linear(8, 8), nn.Sequential(Written(product)))
    with pytest.raises(ValueError, match=r"weight of 1\.0 .*skip"):
        swapped(copy.deepcopy(model))(x)
    assert not torch.overrides.has_torch_function((x,))
    with bridge.count_macs() as macs:
        swapped(model, skip="1")(x)
    assert macs.on_bwgmma == 4 * 8 * 8 and (macs.outside >= 4 * 8 * 8 or "not counted: tests.times" in str(macs))


def with_weight(weight):
    layer = nn.Linear(8, 8)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(8, 8),
        nn.GRUCell(8, 8),
        nn.Bilinear(8, 8, 8),
        nn.Linear(8, 8, dtype=torch.complex64),
        with_weight(torch.ones(8, 8, dtype=torch.int32)),
        with_weight(torch.ones(8, 8).to(torch.float8_e4m3fn)),
    ],
)
def test_layers_that_cannot_be_reached_are_refused_at_the_swap(layer):
    model, x = nn.ModuleDict({"first": nn.Linear(8, 8), "odd": layer}), torch.randn(2, 8)
    wanted = model.first(x)
    with pytest.raises(ValueError, match="cannot swap odd"):
        bridge.replace_linear(model)
    assert torch.equal(model.first(x), wanted) and bridge.replace_linear(model, skip="odd") == [model.first]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    "make", [lambda: torch.jit.script(nn.Linear(8, 8)), lambda: torch.ao.nn.quantized.dynamic.Linear(8, 8)]
)
def test_scripted_and_packed_layers_are_refused_too(make):
    model, x = nn.Sequential(nn.LazyLinear(8), make()), torch.randn(2, 8)
    with pytest.raises(ValueError, match="cannot swap 1"):
        bridge.replace_linear(model)
    with bridge.count_macs() as macs:
        swapped(model, skip="1")(x)
    assert macs.on_bwgmma == 2 * 64 and (macs.outside == 2 * 64 or macs.uncounted)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_what_stays_in_torch_is_counted(context):
    model = nn.ModuleList([nn.Linear(8, 8), nn.LSTM(8, 4), nn.MultiheadAttention(8, 2, batch_first=True)]).eval()
    bridge.replace_linear(model, skip=["1", "2"])
    x, counts = torch.randn(1, 5, 8), []
    for run in (model[0], model[1], lambda x: model[2](x, x, x, need_weights=False), lambda x: x[0] @ x[0, 0]):
        with context(), bridge.count_macs() as macs:
            run(x)
        counts.append((macs.on_bwgmma, macs.outside))
    assert counts == [(5 * 64, 0), (0, 5 * 16 * (8 + 4)), (0, 5 * 4 * 64 + 2 * 5 * 5 * 8), (0, 5 * 8)]


@pytest.mark.parametrize(("fp8_backward", "share"), [(False, 1 / 3), (True, 1)])
def test_backward_products_are_counted(fp8_backward, share):
    layer = swapped(nn.Conv1d(4, 6, 3, groups=2), fp8_backward=fp8_backward)
    with bridge.count_macs() as macs:
        layer(torch.randn(2, 4, 9, requires_grad=True)).sum().backward()
    assert macs.on_bwgmma + macs.outside == 3 * (2 * 7) * 6 * (2 * 3) and macs.share == share


@pytest.mark.parametrize("options", [{}, {"kdim": 8, "vdim": 8, "add_bias_kv": True}])
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(options, need_weights):
    theirs = nn.MultiheadAttention(16, 2, batch_first=True, **options).eval()
    ours, x = swapped(copy.deepcopy(theirs)), torch.randn(2, 5, 16)
    memory = x[..., : theirs.kdim] if options else x
    with torch.no_grad(), bridge.count_macs() as macs:
        got = ours(x, memory, memory, need_weights=need_weights)[0]
    assert macs.on_bwgmma == 10 * 16 * 2 * (16 + theirs.kdim) and macs.outside == 2 * 10 * (5 + bool(options)) * 16
    assert 0.01 < distance(got, theirs(x, memory, memory)[0]) < 0.1


class Counting(bwgmma.Model):
    macs = 0

    def load(self, *graphs):
        self.macs += sum(operation.macs for graph in graphs for operation in graph.operations)
        return super().load(*graphs)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(("part", "weights"), [("", 2 * 2048), ("layers.0", 2048), ("layers.1.linear1", 512)])
@pytest.mark.parametrize("lengths", [(5, 5), (5, 3)])
@torch.no_grad()
def test_torchs_fused_transformer_never_bypasses_a_swapped_part(part, weights, lengths):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor(lengths)[:, None]
    wanted = model(x, src_key_padding_mask=padding)
    bridge.replace_linear(model.get_submodule(part), backend=(backend := Counting()))
    assert 1e-4 < distance(model(x, src_key_padding_mask=padding)[~padding], wanted[~padding]) < 0.1
    assert backend.macs == weights * (sum(lengths) if part else 10)


@torch.no_grad()
def test_resnet18_runs_wholly_in_fp8():
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, embedding_size=16, hidden_sizes=[16, 32, 64, 128]
    )
    model, image = transformers.ResNetForImageClassification(config).eval(), torch.randn(1, 3, 32, 32)
    with bridge.count_macs() as before:
        wanted = model(image, output_hidden_states=True).hidden_states[-1]
    assert len(bridge.replace_linear(model, backend=(backend := Counting()))) == 21
    with bridge.count_macs() as macs:
        got = model(image, output_hidden_states=True).hidden_states[-1]
    assert macs.on_bwgmma == backend.macs == before.outside and macs.share == 1 and 0.03 < distance(got, wanted) < 0.2


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_the_experts_of_mixtral(experts):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=50, num_hidden_layers=1, num_local_experts=4, **sizes)
    theirs, tokens = transformers.MixtralForCausalLM(config).eval(), torch.randint(50, (1, 6))
    theirs.set_experts_implementation(experts)
    ours = swapped(copy.deepcopy(theirs))
    ours.set_attn_implementation(bridge.register_attention())
    with torch.no_grad(), bridge.count_macs() as macs:
        ours(tokens)
    attention, rotary_angles = 4 * 32 * 32 + 2 * 6 * 32, 8
    assert macs.on_bwgmma == 6 * (attention + 4 * 32 + 2 * 3 * 32 * 48 + 50 * 32) and macs.outside <= 6 * rotary_angles

    routed = torch.randn(6, 32), torch.rand(6, 4).topk(2).indices, torch.rand(6, 2)
    blocks = [each.model.layers[0].mlp.experts for each in (ours, theirs)]
    results, upstream = [each(*routed) for each in blocks], torch.randn(6, 32)
    gradients = [
        torch.autograd.grad(y, each.gate_up_proj, upstream)[0] for y, each in zip(results, blocks, strict=True)
    ]
    assert 0.02 < distance(*results) < 0.12 and distance(*gradients) < 0.12


def test_a_subclass_and_a_parent_that_takes_the_weight():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([Doubled(8, 8, bias=False), nn.Linear(8, 8)])

        def forward(self, x):
            return self.layers[0](x) + x @ self.layers[1].weight.T

    model, x = swapped(Parent()), torch.randn(3, 8)
    first, second = (rounded(each.weight) for each in model.layers)
    assert distance(model.forward(x), rounded(x) @ (2 * first + second).T) < 1e-6


def test_products_without_a_weight_keep_their_precision():
    def rotary_angles_and_scores(m, x):
        return m.keep[:, :1].float() @ x[:1] + x.T @ x + m.w[0][torch.arange(8)] @ x.T[:, :1]

    model, x = Written(rotary_angles_and_scores), torch.randn(5, 8)
    assert torch.equal(model(x), swapped(model)(x))


def test_a_skipped_head_is_left_although_its_weight_is_tied():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8))
    model[1].weight, tokens = model[0].weight, torch.arange(8)
    assert torch.equal(model(tokens), swapped(model, skip="1")(tokens))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_recomputes_in_fp8(use_reentrant):
    model, x = swapped(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), Written(WAYS["matmul"]))), torch.randn(3, 8)
    [wanted] = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
    torch.utils.checkpoint.checkpoint(model, x, use_reentrant=use_reentrant).sum().backward()
    assert torch.equal(x.grad, wanted)


def test_an_interrupt_leaves_torch_as_it_was():
    def interrupted(m, x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        swapped(nn.Sequential(Written(interrupted)))(x := torch.ones(8))
    assert not torch.overrides.has_torch_function((x,))
