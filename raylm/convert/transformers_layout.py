"""Translating settings and weights to and from transformers' stock classes, without importing transformers.

raylm                      transformers            direction
gpt, model.style=gpt2      GPT2LMHeadModel         both
gpt, model.style=llama     LlamaForCausalLM        both
  with model.qkv_bias      Qwen2ForCausalLM        both
  with model.qk_norm       Qwen3ForCausalLM        both
gpt, model.style=modern    NanoChatForCausalLM     export
moe                        DeepseekV3ForCausalLM   export
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from raylm.convert.transformers_config import LLAMA3_KEYS
from raylm.errors import UserError
from raylm.models.gpt import GPT, mlp_width
from raylm.models.moe import MoE, uses_yarn
from raylm.settings.families import GPTSettings

Weights = dict[str, Tensor]
ConfigAndWeights = tuple[dict[str, Any], Weights]  # The content of config.json and of model.safetensors.

MOE_NORM_EPS = 1e-6  # The `moe` family has no setting for it.

# Each table maps parts of our parameter names to theirs. They are replaced in this order, and "^" means the start.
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
    "attention.q.": "self_attn.q_proj.",
    "attention.k.": "self_attn.k_proj.",
    "attention.v.": "self_attn.v_proj.",
    "attention.out.": "self_attn.o_proj.",
    "attention.q_norm.": "self_attn.q_norm.",
    "attention.k_norm.": "self_attn.k_norm.",
    "gate.": "gate_proj.",
    "up.": "up_proj.",
    "down.": "down_proj.",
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


def renamed(name: str, replacements: Mapping[str, str]) -> str:
    """Their name for one of our parameters. A part matches only at the start of the name or after a dot."""
    for ours, theirs in replacements.items():
        pattern = r"(?<![^.])" + ours.replace(".", r"\.")
        name = re.sub(pattern, theirs, name)
    return name


def _kv_heads(settings: GPTSettings) -> int:
    return settings.kv_heads or settings.heads


def _split_qkv(fused: Tensor, settings: GPTSettings) -> tuple[Tensor, ...]:
    """Split the weight or bias of our fused projection into those for queries, keys and values."""
    kv_width = _kv_heads(settings) * settings.channels_per_head
    return fused.split([settings.heads * settings.channels_per_head, kv_width, kv_width])


def _rotary_order(heads: int, head_size: int, style: str) -> Tensor:
    """The permutation that takes the output channels of our query or key projection to theirs.

    Our RoPE rotates neighbouring channels (2i, 2i + 1) together, and Llama's rotates (i, i + head_size / 2). NanoChat's
    rotates Llama's pairs in the opposite direction, which is the same as swapping the two channels of each pair.
    """
    pairs = torch.arange(heads * head_size).view(heads, head_size // 2, 2)
    if style == "modern":
        pairs = pairs.flip(2)
    return pairs.transpose(1, 2).flatten()


def _is_qk_norm(our_name: str) -> bool:
    """Such a weight has an entry for each channel of a head, so it is permuted like those channels."""
    return ".q_norm." in our_name or ".k_norm." in our_name


def _is_conv1d(gpt2_name: str) -> bool:
    """GPT-2's c_attn, c_proj and c_fc are `Conv1D` layers, whose weight is the transpose of an `nn.Linear`'s."""
    return ".c_" in gpt2_name


def _transpose_conv1d(gpt2_name: str, tensor: Tensor) -> Tensor:
    return tensor.T if _is_conv1d(gpt2_name) and tensor.ndim == 2 else tensor


def from_gpt(model: GPT) -> ConfigAndWeights:
    settings = model.settings
    for key in ("value_embeddings", "residual_weights", "token_shift", "bigram_rows"):
        if getattr(settings, key):
            raise UserError(f"transformers has no class with model.{key}. Load this model with raylm.load instead.")
    if settings.logit_cap and settings.style != "modern":
        raise UserError(f"transformers' class for model.style={settings.style} has no model.logit_cap.")
    common = {"vocab_size": len(model.output_matrix), "tie_word_embeddings": model.head is None}
    if settings.style == "gpt2":
        return common | _gpt2_config(model), _gpt2_weights(model)
    return common | _rotary_config(model), _rotary_weights(model)


def _gpt2_weights(model: GPT) -> Weights:
    weights = {}
    for our_name, tensor in model.state_dict().items():
        if ".qkv." in our_name:
            tensor = _repeat_kv_heads(tensor, model.settings)
        name = renamed(our_name, _GPT2)
        weights[name] = _transpose_conv1d(name, tensor)

        # GPT-2's linear layers and norms always have a bias, so a model without one gets zeros.
        needs_bias = _is_conv1d(name) or ".ln_" in name
        if needs_bias and not model.settings.bias:
            weights[name.removesuffix("weight") + "bias"] = tensor.new_zeros(len(tensor))
    return weights


def _repeat_kv_heads(fused: Tensor, settings: GPTSettings) -> Tensor:
    """GPT-2 has no grouped-query attention, but a copy of each key and value head for each query head is equivalent."""
    parts = []
    for part in _split_qkv(fused, settings):
        heads = part.unflatten(0, (-1, settings.channels_per_head))
        parts.append(heads.repeat_interleave(settings.heads // len(heads), dim=0))
    return torch.cat(parts).flatten(0, 1)


def _gpt2_config(model: GPT) -> dict[str, Any]:
    settings = model.settings
    return {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_embd": settings.width,
        "n_layer": settings.layers,
        "n_head": settings.heads,
        "n_inner": mlp_width(settings),
        "n_positions": model.context,
        "n_ctx": model.context,  # llama.cpp's converter reads this key.
        "layer_norm_epsilon": settings.norm_eps,
        "activation_function": "gelu" if settings.gelu == "exact" else "gelu_new",
        "embd_pdrop": settings.dropout,
        "attn_pdrop": settings.dropout,
        "resid_pdrop": settings.dropout,
    }


def _rotary_weights(model: GPT) -> Weights:
    """The weights for Llama or NanoChat, which have separate projections for queries, keys and values."""
    settings = model.settings
    query_order = _rotary_order(settings.heads, settings.channels_per_head, settings.style)
    key_order = _rotary_order(_kv_heads(settings), settings.channels_per_head, settings.style)
    weights = {}
    for name, tensor in model.state_dict().items():
        if ".qkv." in name:
            query, key, value = _split_qkv(tensor, settings)
            weights[name.replace("qkv", "q")] = query[query_order]
            weights[name.replace("qkv", "k")] = key[key_order]
            weights[name.replace("qkv", "v")] = value
        elif _is_qk_norm(name):
            weights[name] = tensor[_rotary_order(1, settings.channels_per_head, settings.style)]
        else:
            weights[name] = tensor
    replacements = _LLAMA if settings.style == "llama" else _NANOCHAT
    return {renamed(name, replacements): tensor for name, tensor in weights.items()}


def _rotary_class(settings: GPTSettings) -> str:
    """The name of the class in transformers, without "ForCausalLM". In lower case, it is the `model_type`."""
    if settings.style == "modern":
        return "NanoChat"
    has_only_qkv_bias = settings.qkv_bias and not settings.bias
    if has_only_qkv_bias and settings.qk_norm:
        raise UserError("transformers has no class with both model.qkv_bias and model.qk_norm. Use raylm.load instead.")
    if has_only_qkv_bias:
        return "Qwen2"
    if settings.qk_norm:
        return "Qwen3"
    if settings.width % settings.heads:
        raise UserError("transformers' Llama needs a model.width that model.heads divides. Use raylm.load instead.")
    return "Llama"


def _rope_config(base: float, scaling: dict[str, Any] | None) -> dict[str, Any]:
    """Transformers 5 reads the first key. Transformers 4, vLLM and llama.cpp's converter read the other two."""
    return {
        "rope_parameters": (scaling or {"rope_type": "default"}) | {"rope_theta": base},
        "rope_theta": base,
        "rope_scaling": scaling,
    }


def _rotary_config(model: GPT) -> dict[str, Any]:
    settings = model.settings
    class_name = _rotary_class(settings)
    scaling = None
    if settings.rope_factor:
        scaling = {"rope_type": "llama3"} | {theirs: getattr(settings, ours) for ours, theirs in LLAMA3_KEYS.items()}
    config: dict[str, Any] = {
        "architectures": [f"{class_name}ForCausalLM"],
        "model_type": class_name.lower(),
        "hidden_size": settings.width,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": _kv_heads(settings),
        "intermediate_size": mlp_width(settings),
        "max_position_embeddings": model.context,
        "rms_norm_eps": settings.norm_eps,
        "attention_bias": settings.bias,
        **_rope_config(settings.rope_base, scaling),
    }
    if settings.style == "modern":
        config["final_logit_softcapping"] = settings.logit_cap
    else:
        config |= {"head_dim": settings.channels_per_head, "hidden_act": "silu"}
    return config


def from_moe(model: MoE) -> ConfigAndWeights:
    settings = model.settings
    if settings.router_bias == "logit" and any(layer.router.bias.any() for layer in model.expert_layers):
        raise UserError("DeepseekV3 has no equivalent of model.router_bias=logit. Train with select or none to export.")
    if settings.experts < 2 or settings.width % 4 or settings.expert_width % 4:
        raise UserError("DeepseekV3 needs two model.experts or more, and widths that are multiples of 4.")
    return _deepseek_config(model), _deepseek_weights(model)


def _deepseek_weights(model: MoE) -> Weights:
    settings = model.settings
    weights = dict(model.state_dict())
    # DeepseekV3 always has a router bias and a shared expert. Where our model has none, zeros have the same effect.
    for layer in range(settings.dense_layers, settings.layers):
        mlp = f"blocks.{layer}.mlp"
        weights.setdefault(f"{mlp}.router.bias", torch.zeros(settings.experts))
        for projection in ("gate", "up", "down"):
            zeros = torch.zeros_like(weights[f"{mlp}.routed.0.{projection}.weight"])
            weights.setdefault(f"{mlp}.shared.{projection}.weight", zeros)

    replacements = dict(_DEEPSEEK)
    if settings.q_rank:
        replacements["attention.q."] = "self_attn.q_b_proj."  # It is then the second of two low-rank factors.
    return {renamed(name, replacements): tensor for name, tensor in weights.items()}


def _deepseek_config(model: MoE) -> dict[str, Any]:
    settings = model.settings
    scaling = None
    if uses_yarn(settings, model.seq_len):
        scaling = {
            "rope_type": "yarn",
            "factor": settings.yarn_factor,
            "original_max_position_embeddings": settings.yarn_seq_len,
            "beta_fast": settings.yarn_beta_fast,
            "beta_slow": settings.yarn_beta_slow,
            "mscale": settings.yarn_mscale,
            "mscale_all_dim": settings.yarn_mscale,
        }
    return {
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
        # Transformers assumes these four values. vLLM reads them, and has other defaults or none.
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
        "hidden_act": "silu",
        "q_lora_rank": settings.q_rank or None,
        "kv_lora_rank": settings.kv_rank,
        "qk_nope_head_dim": settings.plain_head_size,
        "qk_rope_head_dim": settings.rotary_head_size,
        "v_head_dim": settings.value_head_size,
        "max_position_embeddings": model.seq_len,
        "rms_norm_eps": MOE_NORM_EPS,
        "rope_interleave": True,
        **_rope_config(settings.rope_base, scaling),
    }


def resolve_tying(weights: Weights, settings: GPTSettings) -> tuple[Weights, GPTSettings]:
    """Treat tied weights as transformers does: either of the two serves for both, and two that differ stay untied."""
    head = weights.get("lm_head.weight")
    if not settings.tied or head is None:
        return weights, settings
    names = ("transformer.wte.weight", "wte.weight") if settings.style == "gpt2" else ("model.embed_tokens.weight",)
    embedding = next((weights[name] for name in names if name in weights), None)
    if embedding is None:
        return weights | {names[0]: head}, settings
    return weights, settings.model_copy(update={"tied": torch.equal(embedding, head)})


def to_gpt(weights: Weights, model: GPT) -> Weights:
    """A published model's weights, under the names of `model`, which may be on the meta device."""
    settings = model.settings
    ours = {}
    for name in model.state_dict():
        ours[name] = _read_gpt2(weights, name) if settings.style == "gpt2" else _read_llama(weights, name, settings)
    return ours


def _read_gpt2(weights: Weights, our_name: str) -> Tensor:
    name = renamed(our_name, _GPT2)
    if name not in weights:
        name = name.removeprefix("transformer.")  # A checkpoint of `GPT2Model` has no such prefix.
    return _transpose_conv1d(name, weights[name])


def _read_llama(weights: Weights, our_name: str, settings: GPTSettings) -> Tensor:
    if _is_qk_norm(our_name):
        return weights[renamed(our_name, _LLAMA)][_rotary_order(1, settings.channels_per_head, "llama").argsort()]
    if ".qkv." not in our_name:
        return weights[renamed(our_name, _LLAMA)]
    query, key, value = (weights[renamed(our_name.replace("qkv", part), _LLAMA)] for part in ("q", "k", "v"))
    # The argsort of a permutation is its inverse.
    query_order = _rotary_order(settings.heads, settings.channels_per_head, "llama").argsort()
    key_order = _rotary_order(_kv_heads(settings), settings.channels_per_head, "llama").argsort()
    return torch.cat([query[query_order], key[key_order], value])
