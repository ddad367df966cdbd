"""Settings and weights as transformers' stock classes have them, in both directions, without importing it."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from raylm.errors import UserError
from raylm.models.gpt import GPT, mlp_width
from raylm.models.moe import MoE, uses_yarn
from raylm.settings.families import GPTSettings

Weights = dict[str, Tensor]
Layout = tuple[dict[str, Any], Weights]  # config.json, and the tensors.

# Pieces of our names with theirs, in the order in which they are replaced.
_GPT2 = {
    "embedding.": "transformer.wte.",
    "positions.": "transformer.wpe.",
    "blocks.": "transformer.h.",
    "attention_norm.": "ln_1.",
    "mlp_norm.": "ln_2.",
    "attention.qkv.": "attn.c_attn.",
    "attention.out.": "attn.c_proj.",
    "mlp.up.": "mlp.c_fc.",
    "mlp.down.": "mlp.c_proj.",
    "^norm.": "transformer.ln_f.",
    "^head.": "lm_head.",
}
_LLAMA = {
    "embedding.": "model.embed_tokens.",
    "blocks.": "model.layers.",
    "attention_norm.": "input_layernorm.",
    "mlp_norm.": "post_attention_layernorm.",
    **{f"attention.{ours}.": f"self_attn.{ours[0]}_proj." for ours in ("q", "k", "v", "out")},
    **{f"{name}.": f"{name}_proj." for name in ("gate", "up", "down")},
    "^norm.": "model.norm.",
    "^head.": "lm_head.",
}
_NANOCHAT = {"mlp.up.": "mlp.fc1.", "mlp.down.": "mlp.fc2."} | _LLAMA
_DEEPSEEK = _LLAMA | {
    "attention.q_down.": "self_attn.q_a_proj.",
    "attention.q_norm.": "self_attn.q_a_layernorm.",
    "attention.kv_down.": "self_attn.kv_a_proj_with_mqa.",
    "attention.kv_norm.": "self_attn.kv_a_layernorm.",
    "attention.kv_up.": "self_attn.kv_b_proj.",
    "router.bias": "gate.e_score_correction_bias",
    "router.": "gate.",
    "routed.": "experts.",
    "shared.": "shared_experts.",
}


def renamed(name: str, pieces: Mapping[str, str]) -> str:
    for ours, theirs in pieces.items():
        name = re.sub(rf"(?<![^.]){ours.replace('.', '[.]')}", theirs, name)
    return name


def _rotary_order(heads: int, size: int, style: str) -> Tensor:
    """Our rotary pairs are neighbours. Llama pairs the halves of a head, and NanoChat turns those the other way."""
    pairs = torch.arange(heads * size).view(heads, size // 2, 2)
    return (pairs.flip(2) if style == "modern" else pairs).transpose(1, 2).flatten()


def _qkv_sizes(settings: GPTSettings) -> tuple[int, list[int]]:
    """The head size, and the number of heads for queries, keys and values."""
    return settings.width // settings.heads, [settings.heads, *[settings.kv_heads or settings.heads] * 2]


def from_gpt(model: GPT) -> Layout:
    settings = model.settings
    if settings.logit_cap and settings.style != "modern":
        raise UserError(f"transformers' class for model.style={settings.style} has no model.logit_cap.")
    config = {"vocab_size": len(model.output_matrix), "tie_word_embeddings": model.head is None}
    more, weights = (_from_gpt2 if settings.style == "gpt2" else _from_rotary)(model)
    return config | more, weights


def _from_gpt2(model: GPT) -> Layout:
    settings, weights = model.settings, {}
    size, heads = _qkv_sizes(settings)
    for name, tensor in model.state_dict().items():
        if ".qkv." in name:  # GPT-2 has no grouped heads, but repeating each gives the same function.
            parts = tensor.unflatten(0, (-1, size)).split(heads)
            tensor = torch.cat([part.repeat_interleave(settings.heads // len(part), 0) for part in parts]).flatten(0, 1)
        name = renamed(name, _GPT2)
        weights[name] = tensor.T if ".c_" in name and tensor.ndim == 2 else tensor
        if not settings.bias and (".c_" in name or ".ln_" in name):
            weights[name.removesuffix("weight") + "bias"] = tensor.new_zeros(len(tensor))
    config = {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_embd": settings.width,
        "n_layer": settings.layers,
        "n_head": settings.heads,
        "n_inner": mlp_width(settings),
        "n_positions": model.context,
        "layer_norm_epsilon": settings.norm_eps,
        "activation_function": "gelu" if settings.gelu == "exact" else "gelu_new",
        **dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], settings.dropout),
    }
    return config, weights


def _from_rotary(model: GPT) -> Layout:
    settings, weights = model.settings, {}
    is_llama, (size, heads) = settings.style == "llama", _qkv_sizes(settings)
    for name, tensor in model.state_dict().items():
        if ".qkv." not in name:
            weights[name] = tensor
            continue
        for letter, count, part in zip("qkv", heads, tensor.split([count * size for count in heads]), strict=True):
            weights[name.replace("qkv", letter)] = (
                part if letter == "v" else part[_rotary_order(count, size, settings.style)]
            )
    config = {
        "architectures": ["LlamaForCausalLM" if is_llama else "NanoChatForCausalLM"],
        "model_type": "llama" if is_llama else "nanochat",
        "hidden_size": settings.width,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": heads[1],
        "intermediate_size": mlp_width(settings),
        "max_position_embeddings": model.context,
        "rms_norm_eps": settings.norm_eps,
        "attention_bias": settings.bias,
        "rope_parameters": {"rope_type": "default", "rope_theta": settings.rope_base},
        "rope_theta": settings.rope_base,  # Where transformers 4, and tools that follow it, look.
    } | ({} if is_llama else {"final_logit_softcapping": settings.logit_cap})
    return config, {renamed(name, _LLAMA if is_llama else _NANOCHAT): tensor for name, tensor in weights.items()}


def from_moe(model: MoE) -> Layout:
    settings = model.settings
    if settings.router_bias == "logit" and any(layer.router.bias.any() for layer in model.expert_layers):
        raise UserError("DeepseekV3 has no equivalent of model.router_bias=logit. Train with select or none to export.")
    if settings.experts < 2 or settings.width % 4 or settings.expert_width % 4:
        raise UserError("DeepseekV3 needs two model.experts or more, and widths that are multiples of 4.")
    weights = dict(model.state_dict())
    for layer in range(settings.dense_layers, settings.layers):  # What we leave out, it wants as zeros.
        weights.setdefault(f"blocks.{layer}.mlp.router.bias", torch.zeros(settings.experts))
        for name in ("gate", "up", "down"):
            zeros = torch.zeros_like(weights[f"blocks.{layer}.mlp.routed.0.{name}.weight"])
            weights.setdefault(f"blocks.{layer}.mlp.shared.{name}.weight", zeros)
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": settings.rope_base}
    if uses_yarn(settings, model.seq_len):
        rope |= {
            "rope_type": "yarn",
            "factor": settings.yarn_factor,
            "original_max_position_embeddings": settings.yarn_seq_len,
            "beta_fast": settings.yarn_beta_fast,
            "beta_slow": settings.yarn_beta_slow,
            "mscale": settings.yarn_mscale,
            "mscale_all_dim": settings.yarn_mscale,
        }
    config = {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "vocab_size": model.vocabulary.size,
        "tie_word_embeddings": False,
        "hidden_size": settings.width,
        "num_hidden_layers": settings.layers,
        "first_k_dense_replace": settings.dense_layers,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": settings.heads,
        "intermediate_size": settings.mlp_width,
        "moe_intermediate_size": settings.expert_width,
        "n_routed_experts": settings.experts,
        "num_experts_per_tok": settings.experts_per_token,
        "n_shared_experts": max(1, settings.shared_experts),
        "routed_scaling_factor": settings.route_scale,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "q_lora_rank": settings.q_rank or None,
        "kv_lora_rank": settings.kv_rank,
        "qk_nope_head_dim": settings.plain_head_size,
        "qk_rope_head_dim": settings.rotary_head_size,
        "v_head_dim": settings.value_head_size,
        "max_position_embeddings": model.seq_len,
        "rms_norm_eps": 1e-6,
        "rope_interleave": True,
        "rope_parameters": rope,
    }
    pieces = _DEEPSEEK | ({"attention.q.": "self_attn.q_b_proj."} if settings.q_rank else {})
    return config, {renamed(name, pieces): tensor for name, tensor in weights.items()}


def gpt_settings(config: Mapping[str, Any]) -> GPTSettings:
    """For a published GPT-2 or Llama."""

    def require(key: str, *allowed: Any) -> Any:
        if (value := config.get(key, allowed[0])) not in allowed:
            raise UserError(f"its {key} is {value}, and raylm's gpt has only {' or '.join(map(str, allowed))}")
        return value

    if require("model_type", "gpt2", "llama") == "gpt2":
        require("scale_attn_weights", True)
        require("scale_attn_by_inverse_layer_idx", False)
        gelu = require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu")
        keys = {"width": "n_embd", "layers": "n_layer", "heads": "n_head", "context": "n_positions"}
        keys |= {"mlp_width": "n_inner", "norm_eps": "layer_norm_epsilon"}
        fixed = {"style": "gpt2", "bias": True, "gelu": "exact" if gelu == "gelu" else "tanh", "tied": True}
    else:
        require("hidden_act", "silu")
        require("mlp_bias", False)
        require("head_dim", config["hidden_size"] // config["num_attention_heads"], None)
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
            raise UserError(f"it scales its rotary positions ({kind}), which raylm's gpt does not")
        keys = {"width": "hidden_size", "layers": "num_hidden_layers", "heads": "num_attention_heads"}
        keys |= {"kv_heads": "num_key_value_heads", "mlp_width": "intermediate_size", "norm_eps": "rms_norm_eps"}
        keys |= {"context": "max_position_embeddings", "bias": "attention_bias"}
        base = rope.get("rope_theta", config.get("rope_theta", 10000.0))
        fixed = {"style": "llama", "rope_base": base, "tied": False, "norm_eps": 1e-6}
    keys["tied"] = "tie_word_embeddings"
    return GPTSettings.checked(fixed | {ours: config[theirs] for ours, theirs in keys.items() if theirs in config})


def to_gpt(weights: Weights, model: GPT) -> Weights:
    """A published model's weights under the names of `model`, which may be on the meta device."""
    settings, ours = model.settings, {}
    size, heads = _qkv_sizes(settings)
    for name in model.state_dict():
        if settings.style == "gpt2":
            theirs = renamed(name, _GPT2)
            tensor = weights[theirs if theirs in weights else theirs.removeprefix("transformer.")]
            ours[name] = tensor.T if ".c_" in theirs and tensor.ndim == 2 else tensor
        elif ".qkv." in name:
            q, k, v = (weights[renamed(name.replace("qkv", letter), _LLAMA)] for letter in "qkv")
            q_order, k_order = (_rotary_order(count, size, "llama").argsort() for count in heads[:2])
            ours[name] = torch.cat([q[q_order], k[k_order], v])
        else:
            ours[name] = weights[renamed(name, _LLAMA)]
    return {name: tensor.float() for name, tensor in ours.items()}
