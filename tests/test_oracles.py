"""The networks against independent implementations."""

import pytest
import torch

from raylm.convert import rwkv_layout, transformers_layout
from tests.support import random_ids, random_model


def in_transformers(config, weights):
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    return type(model).from_pretrained(None, config=model.config, state_dict=weights).eval()


@pytest.mark.parametrize("style", ["gpt2", "llama", "modern"])
@pytest.mark.parametrize(
    "changes",
    [{"kv_heads": None}, {"bias": True, "rope_base": 500.0, "tied": False}, {"tied": True, "gelu": "tanh"}],
    ids=str,
)
def test_gpt_logits_match_transformers(style, changes):
    cap = {"logit_cap": 2.0} if style == "modern" and "bias" in changes else {}
    model, ids = random_model(style=style, seq_len=64, **changes, **cap), random_ids(2, 64)
    theirs = in_transformers(*transformers_layout.from_gpt(model))
    torch.testing.assert_close(model(ids), theirs(ids).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_factor": 8.0, "rope_original_context": 100, "rope_low_freq_factor": 1.0, "rope_high_freq_factor": 4.0},
        {"qkv_bias": True, "head_size": 6},
        {"qk_norm": True, "bias": True},
    ],
    ids=["llama3", "qwen2", "qwen3"],
)
def test_options_of_the_llama_style_match_transformers(changes):
    model, ids = random_model(seq_len=128, **changes), random_ids(2, 128)
    theirs = in_transformers(*transformers_layout.from_gpt(model))
    torch.testing.assert_close(model(ids), theirs(ids).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"router_bias": "none", "q_rank": 10, "route_scale": 1.5, "shared_experts": 2, "value_head_size": 20},
        {"yarn_seq_len": 16, "yarn_factor": 4.0, "yarn_mscale": 0.8, "rotary_head_size": 16, "shared_experts": 0},
    ],
    ids=["select", "low-rank queries", "yarn"],
)
def test_moe_logits_and_gradients_match_deepseek(changes):
    model, ids = random_model("moe", seq_len=64, **changes), random_ids(2, 64)
    theirs = in_transformers(*transformers_layout.from_moe(model))
    ours, expected = model(ids), theirs(ids).logits
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-5)
    ours.square().mean().backward()
    expected.square().mean().backward()
    latent, their_latent = model.blocks[0].attention.kv_down, theirs.model.layers[0].self_attn.kv_a_proj_with_mqa
    torch.testing.assert_close(latent.weight.grad, their_latent.weight.grad, rtol=0, atol=1e-6)


@pytest.mark.parametrize("layers", [1, 3])
def test_rwkv7_logits_match_the_rwkv_package(layers, monkeypatch):
    for name, value in {"RWKV_V7_ON": "1", "RWKV_JIT_ON": "0", "RWKV_CUDA_ON": "0"}.items():
        monkeypatch.setenv(name, value)
    from rwkv.model import RWKV

    model, ids = random_model("rwkv7", layers=layers), random_ids(1, 70)
    torch.save(rwkv_layout.from_rwkv7(model), "model.pth")
    expected, _ = RWKV("model", "cpu fp32").forward(ids[0].tolist(), None, full_output=True)
    torch.testing.assert_close(model(ids)[0], expected, rtol=0, atol=2e-5)
