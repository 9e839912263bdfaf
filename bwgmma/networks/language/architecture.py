"""What config.json says about the computation. Keys that are left out have transformers' defaults."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bwgmma.api.attention import WIDEST_HEAD
from bwgmma.model.linear import BLOCK
from bwgmma.model.vector_constants import ACTIVATIONS, Function
from bwgmma.networks.language.keys import Keys

MAX_LAYERS = 1 << 10
_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
}
_WINDOWED = _LLAMA | {"sliding_window": 4096}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _WINDOWED | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": _WINDOWED
    | {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768}
    | {"use_sliding_window": False, "max_window_layers": 28},
    "gpt2": {"vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024}
    | {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
    | {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
}
GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
FUNCTIONS = {name: ACTIVATIONS[name] for name in ("relu", "silu", "gelu")} | {
    "swish": ACTIVATIONS["silu"],
    "gelu_python": ACTIVATIONS["gelu"],
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), ACTIVATIONS["gelu_tanh"]),
}
# Each of these asks for another computation, unless it is absent, empty or false.
NOT_IMPLEMENTED = (
    "add_cross_attention",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "auto_map",
    "clip_qkv",
    "compression_config",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "is_encoder_decoder",
    "no_rope_layers",
    "pruned_heads",
    "rope_interleaved",
    "use_bidirectional_attention",
    "use_mrope",
)
# And these unless they are absent or 1.
ONLY_ONE = ("is_causal", "partial_rotary_factor", "embedding_multiplier", "residual_multiplier", "logits_scaling")
LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
QUANT_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "torchao")


@dataclass(frozen=True)
class Architecture:
    family: str
    vocabulary: int
    width: int
    inner_width: int
    heads: int
    key_heads: int
    head_size: int
    positions: int
    epsilon: float
    activation: Function
    is_tied: bool
    windows: tuple[int | None, ...]  # For each layer, like the next.
    score_scales: tuple[float, ...]
    frequencies: np.ndarray | None = None  # RoPE's, in radians a token.
    qkv_bias: bool = True
    output_bias: bool = True
    mlp_bias: bool = True

    @property
    def layers(self) -> int:
        return len(self.windows)


def architecture_of(config: dict[str, Any]) -> Architecture:
    family = Keys(config).choice("model_type", DEFAULTS)
    keys = Keys(DEFAULTS[family] | config)
    for key in NOT_IMPLEMENTED:
        keys.allow(key, False, {}, [])
    for key in ONLY_ONE:
        keys.allow(key, 1)
    if "sliding_window" not in DEFAULTS[family]:
        keys.allow("sliding_window")
    _check_quantization(keys.inner("quantization_config"))
    found = _gpt2(keys) if family == "gpt2" else _llama(keys, family)
    if found.head_size > WIDEST_HEAD:
        raise ValueError(f"the head size is {found.head_size}, past the limit of {WIDEST_HEAD}")
    return found


def _gpt2(keys: Keys) -> Architecture:
    keys.values |= {own: keys.values[alias] for alias, own in GPT2_ALIASES.items() if alias in keys.values}
    for key in ("rope_scaling", "rope_parameters", "layer_types"):
        keys.allow(key)
    width, heads, layers = keys.size("n_embd"), keys.size("n_head"), keys.size("n_layer", most=MAX_LAYERS)
    if width % heads:
        raise ValueError(f"{keys.name('n_embd')} is {width}, which is no multiple of its n_head, {heads}")
    scale = (width // heads) ** -0.5 if keys.flag("scale_attn_weights") else 1.0
    falls = keys.flag("scale_attn_by_inverse_layer_idx")
    return Architecture(
        family="gpt2",
        vocabulary=keys.size("vocab_size"),
        width=width,
        inner_width=keys.size("n_inner", 4 * width),
        heads=heads,
        key_heads=heads,
        head_size=width // heads,
        positions=keys.size("n_positions"),
        epsilon=keys.positive("layer_norm_epsilon"),
        activation=FUNCTIONS[keys.choice("activation_function", FUNCTIONS)],
        is_tied=keys.flag("tie_word_embeddings"),
        windows=(None,) * layers,
        score_scales=tuple(scale / (layer + 1 if falls else 1) for layer in range(layers)),
    )


def _llama(keys: Keys, family: str) -> Architecture:
    width, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    key_heads = keys.size("num_key_value_heads", heads)
    head_size = keys.size("head_dim", width // heads, most=WIDEST_HEAD)
    if heads % key_heads:
        raise ValueError(f"{keys.name('num_key_value_heads')} is {key_heads}, which does not divide {heads} heads")
    if head_size % 2:
        raise ValueError(f"{keys.name('head_dim')} is {head_size}, but RoPE turns pairs")
    if family != "llama":
        keys.allow("mlp_bias", False)
        keys.allow("attention_bias", False, family == "qwen2")
    windows = _windows(keys, family, keys.size("num_hidden_layers", most=MAX_LAYERS))
    return Architecture(
        family=family,
        vocabulary=keys.size("vocab_size"),
        width=width,
        inner_width=keys.size("intermediate_size"),
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        positions=keys.size("max_position_embeddings"),
        epsilon=keys.positive("rms_norm_eps"),
        activation=FUNCTIONS[keys.choice("hidden_act", FUNCTIONS)],
        is_tied=keys.flag("tie_word_embeddings"),
        windows=windows,
        score_scales=(head_size**-0.5,) * len(windows),
        frequencies=_frequencies(keys, head_size),
        qkv_bias=family == "qwen2" or keys.flag("attention_bias"),
        output_bias=family == "llama" and keys.flag("attention_bias"),
        mlp_bias=keys.flag("mlp_bias"),
    )


def _windows(keys: Keys, family: str, layers: int) -> tuple[int | None, ...]:
    is_on = keys.get("sliding_window") is not None and (family != "qwen2" or keys.flag("use_sliding_window"))
    window = keys.size("sliding_window") if is_on else None
    if (kinds := keys.get("layer_types")) is None:
        first = keys.size("max_window_layers", least=0) if is_on and family == "qwen2" else 0
        return tuple(window if layer >= first else None for layer in range(layers))
    known = ["full_attention", *["sliding_attention"] * is_on]
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in known for kind in kinds):
        keys.refuse("layer_types", f"only {' or '.join(known)} for each of the {layers} layers")
    return tuple(None if kind == known[0] else window for kind in kinds)


def _frequencies(keys: Keys, head_size: int) -> np.ndarray:
    rope = keys.inner("rope_scaling" if keys.get("rope_scaling") else "rope_parameters")
    kind_key = "type" if "type" in rope.values and "rope_type" not in rope.values else "rope_type"
    kind = rope.choice(kind_key, ("default", "llama3")) if kind_key in rope.values else "default"
    rope.allow("partial_rotary_factor", 1)
    known = {"type", "rope_type", "rope_theta", "partial_rotary_factor", *LLAMA3_KEYS * (kind == "llama3")}
    for key in sorted(rope.values.keys() - known):
        rope.allow(key)
    theta = (rope if "rope_theta" in rope.values else keys).positive("rope_theta")
    plain = theta ** -(np.arange(0, head_size, 2) / head_size)
    if kind == "default":
        return plain
    factor, low, high = map(rope.positive, LLAMA3_KEYS[:3])
    if high <= low:
        raise ValueError(f"{rope.name('high_freq_factor')} must be above its low_freq_factor")
    trained_on = keys.size(LLAMA3_KEYS[3], rope.size(LLAMA3_KEYS[3], keys.size("max_position_embeddings")))
    kept = np.clip((trained_on * plain / (2 * np.pi) - low) / (high - low), 0, 1)
    return plain * (kept + (1 - kept) / factor)


def _check_quantization(keys: Keys) -> None:
    """The tensors say the rest."""
    if not keys.values:
        return
    keys.choice("quant_method", QUANT_METHODS)
    keys.allow("weight_block_size", [BLOCK, BLOCK])
    keys.allow("transform_config", {})
    keys.inner("sparsity_config").allow("format", "dense")
