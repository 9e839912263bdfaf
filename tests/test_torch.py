"""The optional PyTorch adapter."""

import numpy as np
import pytest
from oracles import same_bits

import bwgmma

torch = pytest.importorskip("torch")
adapter = pytest.importorskip("bwgmma.pytorch")


@pytest.mark.parametrize("name", ["e4m3", "e5m2", "bf16"])
def test_tensors_keep_their_format(name):
    x = torch.randn(5, 40, generator=torch.Generator().manual_seed(0), requires_grad=True)
    codes = adapter.convert(x, name)
    assert torch.equal(codes.float(), x.to(codes.dtype).float())
    plain = bwgmma.convert(x.detach().numpy(), name)
    same_bits(adapter.gemm(codes, codes.T).numpy(), bwgmma.gemm(plain, plain.T))


def test_attention_follows_torch():
    q, k, v = torch.randn(3, 2, 4, 30, 16, generator=torch.Generator().manual_seed(0))
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert (adapter.quantized_attention(q, k, v, causal=True) - wanted).norm() < 0.08 * wanted.norm()


def test_linear_layers_are_swapped():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(40, 20), torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(20, 7, bias=False))
    )
    x = torch.randn(2, 9, 40)
    wanted = model(x).detach()
    layers = adapter.replace_linear(model)
    on_model = model(x)
    assert len(layers) == 2 and 0 < np.linalg.norm(on_model - wanted) < 0.1 * wanted.norm()
    for layer in layers:
        layer.options["backend"] = "verilator"
    same_bits(model(x).numpy(), on_model.numpy())
