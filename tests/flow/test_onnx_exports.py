"""What torch's two exporters write for transformers' encoders and for torch's own layers, against torch."""

import pytest
import torch
import transformers

import bwgmma
from tests.support.onnx_files import jobs_of, relative_error

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.15}
IS_TOKEN = torch.arange(11) < torch.tensor([[11], [6]])


class Call(torch.nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x, mask=None):
        return self.call(self.inner, x, mask)


def bert(attention):
    config = transformers.BertConfig(vocab_size=40, intermediate_size=48, attn_implementation=attention, **SIZES)
    model = Call(transformers.BertModel(config), lambda inner, ids, mask: inner(ids, mask).last_hidden_state)
    return model, {"ids": torch.randint(40, (2, 11)), "mask": IS_TOKEN.long()}


def dinov2(attention):
    config = transformers.Dinov2Config(image_size=28, patch_size=7, attn_implementation=attention, **SIZES)
    model = Call(transformers.Dinov2Model(config), lambda inner, x, _: inner(x).last_hidden_state)
    return model, {"pixels": torch.randn(2, 3, 21, 21)}


def whisper(attention):
    sizes = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 48, "init_std": 0.15}
    config = transformers.WhisperConfig(num_mel_bins=8, max_source_positions=9, attn_implementation=attention, **sizes)
    encoder = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    return Call(encoder, lambda inner, x, _: inner(x).last_hidden_state), {"features": torch.randn(2, 8, 18)}


def encoder_layer(attention):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 48, activation="gelu", batch_first=True, norm_first=True)
    model = Call(layer, lambda inner, x, mask: inner(x, src_key_padding_mask=mask))
    return model, {"x": torch.randn(2, 11, 32), "padding": ~IS_TOKEN}


def rms_norm_and_gelu_tanh(attention):
    norm = transformers.models.llama.modeling_llama.LlamaRMSNorm(32)
    layers = norm, torch.nn.Linear(32, 48), torch.nn.GELU("tanh"), torch.nn.Linear(48, 32), torch.nn.SiLU()
    return torch.nn.Sequential(*layers), {"x": torch.randn(2, 11, 32)}


@pytest.mark.parametrize(
    "dynamo, opset",
    [(False, 14), *(pytest.param(*each, marks=pytest.mark.slow) for each in ((False, 17), (True, 18), (True, 23)))],
)
@pytest.mark.parametrize(
    "make, attention",
    [
        *((make, attention) for make in (bert, dinov2, whisper) for attention in ("eager", "sdpa")),
        (encoder_layer, "sdpa"),
        (rms_norm_and_gelu_tanh, None),
    ],
)
def test_an_export_is_recognised_and_agrees_with_torch(tmp_path, make, attention, dynamo, opset):
    torch.manual_seed(0)
    model, inputs = make(attention)
    path, arguments = tmp_path / "net.onnx", tuple(inputs.values())
    torch.onnx.export(model.eval(), arguments, path, input_names=list(inputs), dynamo=dynamo, opset_version=opset)
    net = bwgmma.load_network(path)
    [found] = net.run({name: x.numpy() for name, x in inputs.items()}).values()
    assert relative_error(found, model(*arguments).detach().numpy()) < 0.08

    jobs = " ".join(jobs_of(net))
    assert "Elementwise Linear Linear" in jobs
    if make is encoder_layer:  # It puts the batch behind the tokens, so its heads are copied.
        assert "Elementwise Linear Attention" in jobs
    elif attention:
        assert "Elementwise Linear Attention Linear Elementwise" in jobs
