"""Loading language models, and running them on the model backend, against transformers."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from checkpoints import (
    CONFIGS,
    LLAMA3,
    assert_close,
    copied,
    made,
    reference,
    saved,
    slow_unless,
    tensors_of,
    torch,
    transformers,
)
from checkpoints import folders as folders
from oracles import same_bits

import bwgmma
from bwgmma.language.calls import Calls
from bwgmma.language.steps import Project
from bwgmma.progress import Progress

E4M3 = ml_dtypes.float8_e4m3fn
TOKENS = np.random.default_rng(5).integers(0, 75, 40)
RECIPES = ["tensor", "rowwise", "block128"]
Q = "model.layers.0.self_attn.q_proj"


def logits(folder, tokens=TOKENS, **options):
    return bwgmma.load_model(folder, **options).logits(tokens)


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_are_close_to_transformers(folders, name):
    assert_close(folders[name], TOKENS, *(logits(folders[name], recipe=recipe) for recipe in RECIPES))


def without(part):
    return lambda name, x: np.zeros_like(x) if part in name else x


def swapped_key_heads(name, x):
    return np.roll(x, len(x) // 2, axis=0) if "k_proj" in name or "v_proj" in name else x


@pytest.mark.parametrize(
    ("name", "keys", "change"),
    [
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}, None),
        ("wide", {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}}, None),
        ("biased", {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}, None),
        ("biased", {"hidden_act": "relu"}, None),
        ("llama", {}, swapped_key_heads),
        ("mistral", {"sliding_window": 6}, None),
        ("mistral", {"sliding_window": 4}, None),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, None),
        ("qwen2", {"layer_types": ["full_attention"] * 2}, None),
        ("qwen2", {}, without("q_proj.bias")),
        ("qwen2", {}, without("v_proj.bias")),
        ("biased", {}, without("o_proj.bias")),
        ("biased", {}, without("gate_proj.bias")),
        ("gpt2", {}, without("wpe")),
        ("gpt2", {}, without("ln_2.bias")),
        ("gpt2", {"scale_attn_weights": False}, None),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, None),
        ("odd gpt2", {"layer_norm_epsilon": 1e-5}, None),
    ],
)
def test_a_mistake_would_be_seen(folders, tmp_path, name, keys, change):
    """Of two checkpoints that differ in one point, each must be nearer to its own reference."""
    tensors = change and {key: change(key, x) for key, x in tensors_of(folders[name]).items()}
    pair = folders[name], copied(folders[name], tmp_path / "other", tensors, **keys)
    got, wanted = [logits(each) for each in pair], [reference(each, TOKENS) for each in pair]
    effect = wanted[1] - wanted[0]
    # FP8's noise is nearly orthogonal to the effect, so this says on which side a result lies.
    shares = [np.vdot(each - wanted[0], effect) / np.vdot(effect, effect) for each in got]
    assert shares == pytest.approx([0, 1], abs=0.1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        slow_unless((name, n) == ("qwen2", 0), name, options)
        for name in CONFIGS
        for n, options in enumerate([{}, {"profile": "h100"}, {"recipe": "block128"}])
    ],
)
def test_bits_depend_neither_on_later_tokens_nor_on_decoding(folders, rng, name, options):
    model, prompt = bwgmma.load_model(folders[name], **options), rng.integers(0, 75, 126).tolist()
    passes = model.passes(prompt, 8)  # They cross into a second block of keys.
    new = [each.token for each in passes]
    whole = model.logits(prompt + new)
    same_bits(np.concatenate([each.logits for each in passes]), whole[125:-1])
    same_bits(model.logits(prompt[:21]), whole[:21])
    assert model.generate(prompt, 3) == new[:3] == whole[125:128].argmax(axis=1).tolist()


def test_recipes_and_profiles_differ(folders):
    choices = [{}, {"recipe": "tensor"}, {"recipe": "block128"}, {"profile": "h100"}]
    assert len({logits(folders["wide"], **options).tobytes() for options in choices}) == len(choices)


def test_generate_stops_only_where_it_is_told(folders):
    model = bwgmma.load_model(folders["odd gpt2"])
    new = model.generate(TOKENS, 6)
    assert len(new) == 6 and model.generate(TOKENS, 0) == []
    assert model.generate(TOKENS, 6, stop=[new[3]]) == new[: new.index(new[3]) + 1]


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_the_worst_token_does_not_saturate_the_cache(folders, tmp_path, name):
    """Each token lies along one row of the weights, where it gives that row's largest possible result."""
    tensors = tensors_of(folders[name])
    rows = np.concatenate([tensors[Q.replace("q_", f"{each}_") + ".weight"] for each in "kv"])
    tensors["model.embed_tokens.weight"][: len(rows)] = rows * tensors["model.layers.0.input_layernorm.weight"]
    network = bwgmma.load_model(copied(folders[name], tmp_path / "worst", tensors)).network
    calls = Calls(bwgmma.Model(), network.product, len(rows))
    calls.run(network.tasks(range(len(rows)), 1), network.embedding[: len(rows)], Progress("", shown=False))
    assert 448 / 4 < np.abs(calls.caches[0].view(E4M3).astype(np.float32)).max() < 448


def test_work_counts_products_without_padding(folders):
    prompt, decoded = bwgmma.load_model(folders["mistral"]).passes(TOKENS[:8], 2)
    layers = 2 * sum(x.size for name, x in tensors_of(folders["mistral"]).items() if "0." in name and x.ndim == 2)
    assert prompt.macs == 8 * layers + 75 * 40 + 2 * (1 + 2 + 3 + 4 + 5 * 4) * 4 * 2 * 12
    assert decoded.bytes_read == layers + 75 * 40 + 2 * 5 * 2 * 2 * 12


def test_every_way_of_saving_gives_the_same_bits(folders, tmp_path):
    llama, gpt2 = tensors_of(folders["llama"]), tensors_of(folders["gpt2"])
    table = llama.pop("model.embed_tokens.weight")
    llama["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)
    bare = {name.removeprefix("transformer."): x for name, x in gpt2.items()} | {"h.1.attn.bias": np.ones((1, 1, 2, 2))}
    old_rope = {key: value for key, value in LLAMA3.items() if key not in ("rope_theta", "rope_type")}
    old_keys = {"rope_parameters": ..., "rope_theta": 100, "rope_scaling": old_rope | {"type": "llama3"}}
    ways = [
        ("llama", saved(CONFIGS["llama"], tmp_path / "shards", max_shard_size="20KB")),
        ("llama", copied(folders["llama"], tmp_path / "head", llama | {"lm_head.weight": table}, rope_parameters=...)),
        ("gpt2", copied(folders["gpt2"], tmp_path / "bare", bare, tie_word_embeddings=..., n_inner=...)),
        ("biased", copied(folders["biased"], tmp_path / "old", **old_keys, head_dim=..., num_key_value_heads=...)),
        ("qwen2", copied(folders["qwen2"], tmp_path / "layers", layer_types=...)),
    ]
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    for name, folder in ways:
        same_bits(logits(str(folder)), logits(folders[name]))


def test_bf16_and_fp16_checkpoints_load(tmp_path):
    for dtype in (torch.bfloat16, torch.float16):
        made(CONFIGS["llama"]).to(dtype).save_pretrained(tmp_path)
        assert_close(tmp_path, TOKENS, logits(tmp_path))


def in_fp8(tensors, height, width, key):
    """Returns the FP8 checkpoint and its values. The scales are none that we would choose."""
    stored, values, rng = dict(tensors), dict(tensors), np.random.default_rng(0)
    for name in [name for name, x in tensors.items() if x.ndim == 2 and ("_proj" in name or ".c_" in name)]:
        (n, k), x = tensors[name].shape, tensors[name]
        scales = rng.uniform(0.004, 0.04, (-(-n // (height or n)), -(-k // (width or k)))).astype(np.float32)
        spread = np.kron(scales, np.ones((height or n, width or k), np.float32))[:n, :k]
        stored[name] = (x / spread).astype(E4M3)
        stored[name + key], values[name] = scales if height or width else scales[0, 0, ...], stored[name] * spread
    return stored, values


@pytest.mark.filterwarnings("ignore:the checkpoint has scales for blocks")
@pytest.mark.parametrize("recipe", [slow_unless(recipe == "rowwise", recipe) for recipe in RECIPES])
@pytest.mark.parametrize(
    ("name", "height", "width", "key"),
    [
        ("mistral", None, None, "_scale"),
        ("wide", 1, None, "_scale"),
        ("wide", 128, 128, "_scale_inv"),
        ("odd gpt2", None, 1, "_scale"),
        ("odd gpt2", 128, 128, "_scale"),
    ],
)
def test_fp8_checkpoints_keep_their_codes_and_use_their_scales(folders, tmp_path, name, height, width, key, recipe):
    stored, values = in_fp8(tensors_of(folders[name]), height, width, key)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128] if height == 128 else None}
    model = bwgmma.load_model(copied(folders[name], tmp_path / "fp8", stored, quantization_config=config), recipe)
    assert_close(copied(folders[name], tmp_path / "wide", values), TOKENS, model.logits(TOKENS))
    down = next(step for step in model.network.body if isinstance(step, Project) and step.name == "down")
    first = next(x for key, x in stored.items() if key.endswith(("0.mlp.c_proj.weight", "0.mlp.down_proj.weight")))
    same_bits(down.codes, first.T if "gpt2" in name else first)
    assert bool(model.notes) == (height == 128 and recipe != "block128")


def test_it_says_what_it_does_not_use(folders, tmp_path, command):
    stored, _ = in_fp8(tensors_of(folders["llama"]), 1, None, "_scale")
    folder = copied(folders["llama"], tmp_path / "fp8", stored | {f"{Q}.input_scale": np.ones(1, np.float32)})
    with pytest.warns(UserWarning, match="input_scale is not used"):
        bwgmma.load_model(folder)
    command("generate", folder, "--token-ids", "1", "--new-tokens", 1)
    assert "input_scale is not used" in command.err


@pytest.mark.parametrize(
    ("name", "keys", "because"),
    [
        ("llama", {"model_type": "gemma"}, 'model_type is "gemma"'),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, 'rope_scaling.type is "linear"'),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, 'rope_parameters.rope_type is "yarn"'),
        ("llama", {"rope_parameters": {"mrope_section": [1, 3]}}, "mrope_section"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "rope_parameters.factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"sliding_window": 4}, "sliding_window"),
        ("llama", {"hidden_act": "mish"}, 'hidden_act is "mish"'),
        ("llama", {"hidden_size": "48"}, "hidden_size must be an integer"),
        ("llama", {"rms_norm_eps": -1}, "rms_norm_eps"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads"),
        ("llama", {"head_dim": 512}, "head_dim"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, 'quant_method is "gptq"'),
        ("llama", {"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}}, "weight_block_size"),
        ("llama", {"num_hidden_layers": 1}, "has the tensor layers.1.input_layernorm.weight and 8 more"),
        ("llama", {"num_hidden_layers": 3}, "lacks the tensor layers.2."),
        ("llama", {"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ("llama", {"attention_bias": True}, "lacks the tensor layers.0.self_attn.q_proj.bias"),
        ("llama", {"intermediate_size": 64}, "gate_proj.weight has the shape (72, 48)"),
        ("biased", {"mlp_bias": False}, "has the tensor layers.0.mlp.down_proj.bias"),
        ("qwen2", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_head": 5}, "n_head"),
    ],
)
def test_a_configuration_is_refused_by_name(folders, tmp_path, command, name, keys, because):
    command.refuses("generate", copied(folders[name], tmp_path / "bad", **keys), "--token-ids", "1", because=because)


@pytest.mark.parametrize(
    ("more", "because"),
    [
        ({f"{Q}.weight": np.full((48, 48), np.nan, np.float32)}, "q_proj.weight holds NaN"),
        ({f"{Q}.weight": np.ones((48, 48), np.int8)}, "q_proj.weight is int8"),
        ({f"{Q}.weight": np.ones((48, 48), E4M3)}, "lacks its weight_scale"),
        ({f"{Q}.weight": np.ones((48, 48), E4M3), f"{Q}.weight_scale": np.ones((48, 3))}, "has the shape (48, 3)"),
        ({f"{Q}.weight_scale": np.ones(1, np.float32)}, "has the tensor layers.0.self_attn.q_proj.weight_scale"),
        ({"norm.weight": np.ones(48, np.float32)}, "norm.weight twice"),
    ],
)
def test_a_tensor_is_refused_by_name(folders, tmp_path, command, more, because):
    folder = copied(folders["llama"], tmp_path / "bad", tensors_of(folders["llama"]) | more)
    command.refuses("generate", folder, "--token-ids", "1", because=because)


def test_missing_and_damaged_files_are_named(folders, tmp_path, command):
    folder = copied(folders["llama"], tmp_path / "bad")
    command.refuses("generate", folder, "--prompt", "a", because="has no tokenizer.json")
    command.refuses("generate", folder / "no such", "--prompt", "a", because="is not a folder")
    for file, content, because in [
        ("model.safetensors", (folder / "model.safetensors").read_bytes()[:-9], "model.safetensors: it is damaged"),
        ("model.safetensors", None, "has neither model.safetensors nor"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../b"}}', "names files beside it"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "b"}}', "has no b"),
        ("config.json", b"{", "is not JSON"),
        ("config.json", None, "has no config.json"),
    ]:
        (folder / file).write_bytes(content) if content else (folder / file).unlink()
        command.refuses("generate", folder, "--token-ids", "1", because=because)


def test_bad_arguments_are_refused(folders, command):
    model = bwgmma.load_model(folders["gpt2"])
    for ids, because in [
        ([], "at least one token"),
        ([[1, 2]], "one sequence"),
        ([1.0], "must be integers"),
        ([True], "must be integers"),
        ([3, -1], "id -1 is not in the vocabulary"),
        ([75], "id 75 is not in the vocabulary"),
        ([0] * 301, "limit of 300"),
    ]:
        with pytest.raises((ValueError, TypeError), match=because):
            model.logits(ids)
    assert len(model.generate([0] * 299, 2)) == 2
    with pytest.raises(ValueError, match="limit of 300"):
        model.generate([0] * 299, 3)
    with pytest.raises(ValueError, match="not 'nvfp4'"):
        bwgmma.load_model(folders["gpt2"], recipe="nvfp4")
    for words, because in [
        ("--token-ids 1,a", "list of integers"),
        ("--token-ids 1 --new-tokens 0", "--new-tokens"),
        ("--token-ids 1 --check", "needs an RTL backend"),
        ("--token-ids 1 --memory dram", "need an RTL backend"),
        ("--token-ids 1 --chat", "needs --prompt"),
    ]:
        command.refuses("generate", folders["gpt2"], *words.split(), because=because)


@pytest.fixture
def with_words(folders, tmp_path):
    """A tokenizer that puts a token before every text, unless a chat template has."""
    import tokenizers

    folder = copied(folders["biased"], tmp_path / "words", eos_token_id=None)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(75)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    template = "{{ bos_token }} {{ messages[0].content }}{% if add_generation_prompt %} w9{% endif %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w1", chat_template=template)
    tokenizer.save_pretrained(folder)
    return folder


def test_the_command_continues_a_prompt(with_words, command):
    model, words = bwgmma.load_model(with_words), ("generate", with_words, "--prompt", "w5 w6", "--new-tokens", 4)
    plain, chat = model.generate([1, 5, 6], 4), model.generate([1, 5, 6, 9], 4)
    report = command.json(*words)
    assert (report["tokens"], report["prompt_tokens"], report["ended"]) == (plain, 3, False)
    assert report["text"] == "".join(f" w{n}" for n in plain) and report["text"] in command(*words)
    assert command.json(*words, "--chat")["tokens"] == chat != plain

    (with_words / "generation_config.json").write_text(json.dumps({"eos_token_id": [74, plain[1]]}))
    assert command.json(*words)["tokens"] == plain[: plain.index(plain[1]) + 1]
    assert command.json(*words, "--past-end")["tokens"] == plain
    (with_words / "chat_template.jinja").write_text("{{ raise_exception('no users') }}")
    command.refuses(*words, "--chat", because="no users")
    (with_words / "chat_template.jinja").unlink()
    command.refuses(*words, "--chat", because="has no chat template")


def test_a_folder_needs_neither_torch_nor_the_extra(folders):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(sys.argv[2:])); import bwgmma; "
        "print(bwgmma.load_model(sys.argv[1]).generate([1, 2], 2)); "
        "from bwgmma.cli import main; main(['generate', sys.argv[1], '--prompt', 'a'])"
    )
    absent = ["torch", "transformers", "tokenizers", "huggingface_hub", "jinja2", "amaranth", "cocotb"]
    done = subprocess.run([sys.executable, "-c", code, folders["llama"], *absent], capture_output=True, text=True)
    assert json.loads(done.stdout) == bwgmma.load_model(folders["llama"]).generate([1, 2], 2)
    assert done.stderr == "bwgmma: error: a prompt in words needs tokenizers: pip install 'bwgmma[language]'\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_published_model_answers_as_in_transformers(command, name):
    prompt, tokenizer = "The capital of the United States of", transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(prompt).input_ids
    wanted = reference(name, ids)
    report = command.json("generate", name, "--prompt", prompt, "--new-tokens", 1)
    assert report["text"] == tokenizer.decode(wanted[-1].argmax()) == " America"
