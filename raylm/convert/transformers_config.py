"""Reading a published model's config.json into `gpt` settings. This needs neither torch nor the weights."""

from collections.abc import Mapping
from typing import Any

from raylm.errors import UserError
from raylm.settings.families import GPTSettings

# Each table maps our settings to the keys of their config.json.
_GPT2_KEYS = {
    "width": "n_embd",
    "layers": "n_layer",
    "heads": "n_head",
    "context": "n_positions",
    "mlp_width": "n_inner",
    "norm_eps": "layer_norm_epsilon",
    "tied": "tie_word_embeddings",
}
_LLAMA_KEYS = {
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "mlp_width": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "context": "max_position_embeddings",
    "bias": "attention_bias",
    "tied": "tie_word_embeddings",
}
LLAMA3_KEYS = {
    "rope_factor": "factor",
    "rope_original_context": "original_max_position_embeddings",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
}

# The defaults of transformers' config classes, for a config.json that leaves them out.
_ROPE_BASE = 10000.0
_NORM_EPS = 1e-6
_QWEN_DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}


def gpt_settings(config: Mapping[str, Any]) -> GPTSettings:
    """Our settings for a GPT-2, Llama or Qwen model. An error gives the reason why there are none."""
    model_type = _require(config, "model_type", "gpt2", *_DEFAULTS)
    if config.get("quantization_config"):
        raise UserError("its weights are quantized")
    values = _gpt2_values(config) if model_type == "gpt2" else _llama_values(_DEFAULTS[model_type] | dict(config))
    return GPTSettings.checked(values, "model")


def _gpt2_values(config: Mapping[str, Any]) -> dict[str, Any]:
    _require(config, "scale_attn_weights", True)
    _require(config, "scale_attn_by_inverse_layer_idx", False)
    activation = _require(config, "activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu")
    values = {"style": "gpt2", "bias": True, "gelu": "exact" if activation == "gelu" else "tanh", "tied": True}
    return values | _translated(config, _GPT2_KEYS)


def _llama_values(config: Mapping[str, Any]) -> dict[str, Any]:
    _require(config, "hidden_act", "silu")
    _require(config, "mlp_bias", False)
    values = {"style": "llama", "tied": False, "norm_eps": _NORM_EPS}
    values |= _translated(config, _LLAMA_KEYS) | _rope_values(config)

    head_size = config.get("head_dim")
    if head_size and head_size * config["num_attention_heads"] != config["hidden_size"]:
        values["head_size"] = head_size

    if config["model_type"] != "llama" and _has_sliding_window(config):
        raise UserError("some of its layers attend through a sliding window, which raylm's gpt does not")
    if config["model_type"] == "qwen2":
        values |= {"qkv_bias": True, "bias": False}
    if config["model_type"] == "qwen3":
        values["qk_norm"] = True
    return values


def _rope_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """Transformers 5 writes `rope_parameters`. Version 4 wrote `rope_scaling`, which wins if both are there."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    _require({**config, **rope}, "partial_rotary_factor", 1.0, None)
    values = {"rope_base": rope.get("rope_theta", config.get("rope_theta", _ROPE_BASE))}

    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type == "default":
        return values
    if rope_type != "llama3":
        raise UserError(f"it scales its rotary positions by {rope_type}, and raylm's gpt has only llama3's way")
    rope = {"original_max_position_embeddings": config.get("max_position_embeddings")} | rope
    return values | {ours: rope[theirs] for ours, theirs in LLAMA3_KEYS.items()}


def _has_sliding_window(config: Mapping[str, Any]) -> bool:
    if config.get("layer_types"):
        return set(config["layer_types"]) != {"full_attention"}
    is_on = config.get("use_sliding_window") and config.get("sliding_window", True) is not None
    return bool(is_on) and config["max_window_layers"] < config["num_hidden_layers"]


def _translated(config: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    return {ours: config[theirs] for ours, theirs in keys.items() if theirs in config}


def _require(config: Mapping[str, Any], key: str, *allowed: Any) -> Any:
    """The value of `key`, which must be one of `allowed`. The first of those is the default."""
    value = config.get(key, allowed[0])
    if value not in allowed:
        raise UserError(f"its {key} is {value}, and raylm's gpt has only {' or '.join(map(str, allowed))}")
    return value
