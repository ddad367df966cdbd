"""Outputs and gradients against those of the four originals. Every size comes from a file's metadata."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from raylm.convert.transformers_layout import renamed
from raylm.models.blueprint import Blueprint
from raylm.models.family import Batch, Cache
from raylm.models.rows import PromptedRow
from raylm.ops.cross_entropy import head_loss
from raylm.ops.wkv import wkv, wkv_plain
from raylm.settings.config import Config
from raylm.settings.families import parse_model_settings
from raylm.settings.sampling import Filling
from raylm.training.distributed import ProcessGroup
from raylm.training.parallelize import Parallel
from raylm.training.step import TrainStep, Update
from raylm.vocabulary import Vocabulary
from tests.support import ROOT, SHARED

pytestmark = pytest.mark.vectors
FOLDER = ROOT / Path(os.environ.get("RAYLM_VECTORS") or SHARED / "vectors")


class Vectors(dict):
    def __init__(self, family):
        if not (path := FOLDER / f"{family}.safetensors").exists():
            pytest.skip(f"needs {path.name} in the folder that RAYLM_VECTORS names")
        with safe_open(path, "pt") as file:
            super().__init__({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
            self.meta = {key: json.loads(value) for key, value in file.metadata().items()}
        self.config = self.meta["config"]

    def under(self, prefix, names=None):
        """The tensors with this prefix, under our names."""
        found = {key.removeprefix(prefix): value for key, value in self.items() if key.startswith(prefix)}
        return {renamed(key, names or {}): value for key, value in found.items()}


def build(values, vocabulary, seq_len):
    return Blueprint(parse_model_settings(values), vocabulary, seq_len).build()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def close(found, expected, tolerance):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance, check_dtype=False)


def close_relative(found, expected, share=1e-4):
    if not isinstance(expected, dict):
        found, expected = {"": found}, {"": expected}
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        error = (torch.as_tensor(found[name]).reshape(tensor.shape) - tensor).abs().max()
        assert error <= share * tensor.abs().max(), name


MOE_KEYS = {
    "width": "dim", "layers": "n_layers", "dense_layers": "n_dense_layers", "heads": "n_heads",
    "mlp_width": "inter_dim", "expert_width": "moe_inter_dim", "experts": "n_routed_experts",
    "experts_per_token": "n_activated_experts", "shared_experts": "n_shared_experts", "route_scale": "route_scale",
    "q_rank": "q_lora_rank", "kv_rank": "kv_lora_rank", "plain_head_size": "qk_nope_head_dim",
    "rotary_head_size": "qk_rope_head_dim", "value_head_size": "v_head_dim", "rope_base": "rope_theta",
    "yarn_seq_len": "original_seq_len", "yarn_factor": "rope_factor", "yarn_mscale": "mscale",
    "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow",
}  # fmt: skip
MOE_NAMES = {
    "tok_embeddings.": "embedding.", "output.": "head.", "layers.": "blocks.", "attn.": "attention.",
    "attn_norm.": "attention_norm.", "ffn_norm.": "mlp_norm.", "ffn.": "mlp.", "gate.": "router.",
    "wq.": "q.", "wq_a.": "q_down.", "wq_b.": "q.", "wkv_a.": "kv_down.", "wkv_b.": "kv_up.", "wo.": "out.",
    "shared_experts.": "shared.", "experts.": "routed.", "fc1.": "gate.", "fc2.": "up.", "fc3.": "down.",
    "w1.": "gate.", "w3.": "up.", "w2.": "down.",
}  # fmt: skip


def moe(vectors, variant=None, **changes):
    config = vectors.config | vectors.meta["variants"].get(variant, {})
    values = {"family": "moe", "router_bias": "logit"} | {ours: config[theirs] for ours, theirs in MOE_KEYS.items()}
    model = build(values | changes, Vocabulary(config["vocab_size"], 0), config["max_seq_len"])
    weights = vectors.under("weight.", MOE_NAMES) | vectors.under(f"extra.{variant}.", MOE_NAMES)
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    return model


@pytest.mark.parametrize("mode", ["all", "active"])
def test_moe(mode):
    vectors = Vectors("moe")
    expected, batch = vectors.under(f"expect.{mode}."), Batch(vectors["input.tokens"], vectors["input.targets"])
    count = (batch.targets != -1).sum()
    for balance in ("normalized", "raw"):
        period = int(mode == "active")
        model = moe(vectors, balance=balance, balance_weight=vectors.meta["balance_coef"], rotation_steps=period)
        model.begin_step(vectors.meta["active_expert"])
        outcome = model.objective(batch, {})
        close(outcome.sums["balance"] / count, expected[f"balance_{balance}"].squeeze(), 1e-4)
    close(outcome.sums["loss"] / count, expected["lm_loss"].squeeze(), 1e-4)
    close(outcome.objective / count, expected["loss"].squeeze(), 1e-4)
    (outcome.objective / count).backward()
    close(gradients(model), vectors.under(f"grad.{mode}.", MOE_NAMES), 1e-5)
    features, routings = model.trunk(batch.inputs, only=model.active)
    close(model.logits(features), expected["logits"], 1e-4)
    close(torch.stack([routing.chosen.sort().values for routing in routings]), expected["routes"], 0)


@pytest.mark.parametrize("variant", ["nobias", "select", "yarn", "qlora"])
def test_moe_variants(variant):
    vectors = Vectors("moe")
    model = moe(vectors, variant, router_bias={"nobias": "none", "select": "select"}.get(variant, "logit"))
    close(model(vectors["input.tokens"]), vectors[f"expect.{variant}.logits"], 1e-4)


def test_denoiser():
    vectors = Vectors("denoiser")
    config, size = vectors.config, vectors.config["vocab_size"]
    # The original begins with pad, start, end, mask, unknown. Here pad, start and mask come last.
    theirs = torch.tensor([2, *range(4, size), 0, 1, 3])
    ours = theirs.argsort()
    names = {"position.": "positions.", "norm1.": "attention_norm.", "norm2.": "mlp_norm."}
    names |= {f"{name}.": f"mlp.{name}." for name in ("gate", "up", "down")}
    weights, expected = vectors.under("weight.", names), vectors.under("grad.", names)
    for tensors in (weights, expected):
        tensors["embedding.weight"] = tensors["embedding.weight"][theirs]
    values = {"family": "denoiser"} | {key: config[key] for key in ("width", "heads", "layers")}
    model = build(values, Vocabulary(size - 3, end_id=0, unknown_id=1), config["max_length"])
    model.load_state_dict(weights)

    ids, selected = ours[vectors["input.tokens"]], vectors["input.selected"]
    features, real = model.features(ids, noise=vectors["input.noise"]), ids != model.pad_id
    close(model.logits(features)[..., ours][real], vectors["expect.logits"][real], 1e-3)
    targets = ours[vectors["input.clean"]].where(selected, -1)
    loss = head_loss(features, model.embedding.weight, targets)[0] / selected.sum()
    close(loss, vectors["expect.loss"].squeeze(), 2e-4)
    loss.backward()
    close(gradients(model), expected, 2e-4)

    options, row = vectors.meta["sample"], ours[vectors["input.sample"].flatten()].tolist()
    for policy in ("confidence", "left_to_right", "adaptive"):
        sampling = Filling(passes=options["steps"], temperature=0, threshold=options["threshold"], policy=policy)
        trace = list(model.fill(row, sampling, torch.Generator(), may_end=options["allow_eos"]))
        assert trace == ours[vectors[f"expect.sample.{policy}"]].tolist()


def test_rwkv7():
    vectors = Vectors("rwkv7")
    config, names = vectors.config, {"audio_embed.": "emb."}
    weights = vectors.under("weight.", names)
    values = {"family": "rwkv7", "width": config["dim"], "layers": config["n_blocks"], "head_size": config["head_size"]}
    model = build(values | {"logit_penalty": 0}, Vocabulary(config["audio_vocab"], config["audio_vocab"] - 1), 8)
    fresh = vectors.under("expect.init.")
    close_relative({name: model.state_dict()[name] for name in fresh}, fresh)
    model.load_state_dict({name: weights[name] for name in model.state_dict()})

    ids, cache, counted = vectors["input.tokens"], Cache(), vectors["input.mask"].bool()
    close_relative(model(ids, cache), vectors["expect.logits"])
    for layer, state in cache.layers.items():
        ours = {"wkv": state["wkv"], "att_prev": state["time_input"], "ffn_prev": state["channel_input"]}
        close_relative(ours, vectors.under(f"expect.state.{layer}."))
    targets = vectors["input.targets"].where(counted, -1)
    loss = model.objective(Batch(ids, targets), {}).objective / counted.sum()
    close_relative(loss, vectors["expect.loss"])
    loss.backward()
    expected = {name: tensor for name, tensor in vectors.under("grad.", names).items() if name in weights}
    close_relative(gradients(model), expected)

    # With the identity as the head, features are logits. In float64, since the penalty is found as a difference.
    logits, identity = vectors["expect.logits"].double().requires_grad_(), torch.eye(config["audio_vocab"]).double()
    penalty = head_loss(logits, identity, targets, penalty=1e-4)[0] - head_loss(logits, identity, targets)[0]
    close_relative(penalty / counted.sum(), vectors["expect.penalty"])
    close_relative(torch.autograd.grad(penalty / counted.sum(), logits)[0], vectors["expect.penalty_grad"])


def test_rwkv7_second_stage():
    vectors = Vectors("rwkv7")
    config = vectors.config
    speech_ids, text_ids = config["audio_vocab"], config["text_vocab"]
    vocabulary = Vocabulary(speech_ids + text_ids, end_id=speech_ids - 1, is_text=False, prompt_only=text_ids)
    values = {"family": "rwkv7", "width": config["dim"], "layers": config["n_blocks"], "head_size": config["head_size"]}
    model = build(values | {"logit_penalty": 0}, vocabulary, 64)

    def with_one_table(tensors):
        table = torch.cat([tensors.pop("audio_embed.weight"), tensors.pop("text_embed.weight")])
        return tensors | {"emb.weight": table}

    weights = with_one_table(vectors.under("weight."))
    model.load_state_dict({name: weights[name] for name in model.state_dict()})

    given = vectors.under("input.tts.")
    rows = []
    for row in range(len(given["text"])):
        text = given["text"][row, : given["text_len"][row]] + speech_ids
        ids = torch.cat([text, given["audio"][row, : given["audio_len"][row]], torch.tensor([vocabulary.end_id])])
        rows.append(PromptedRow.of(ids.numpy(), is_scored=(torch.arange(len(ids)) >= len(text)).numpy()))
    (batch,) = model.updates(rows, None)
    is_scored = batch.targets != -1
    close_relative(model(batch.inputs)[is_scored], vectors["expect.tts.logits"])
    loss = model.objective(batch, {}).objective / is_scored.sum()
    close_relative(loss, vectors["expect.tts.loss"])
    loss.backward()
    expected = with_one_table(vectors.under("grad.tts."))
    close_relative({name: gradients(model)[name] for name in expected}, expected)


@pytest.mark.parametrize("recurrence", [wkv, wkv_plain])
def test_rwkv7_recurrence(recurrence):
    vectors = Vectors("rwkv7")
    inputs = {name: vectors[f"input.op.{name}"].requires_grad_() for name in "rwkvab"}
    y, state = recurrence(*(-tensor.exp() if name == "w" else tensor for name, tensor in inputs.items()))
    close_relative({"y": y, "state": state}, vectors.under("expect.op."))
    (y * vectors["input.op.dy"]).sum().backward()
    close_relative({name: tensor.grad for name, tensor in inputs.items()}, vectors.under("grad.op."))


SRCN_NAMES = {"encoder.embedding.": "embedding.", "encoder.proj.": "phases.", "layer.W_raw": "strengths"}
SRCN_NAMES |= {"vocab_head.": "head."}


def srcn():
    vectors = Vectors("srcn")
    config = vectors.config
    values = {key: config[key] for key in ("columns", "neurons", "partners", "substeps", "window")}
    values |= {"family": "srcn", "width": config["embed_dim"], "mlp_width": config["head_hidden"]}
    model = build(values, Vocabulary(config["vocab_size"], 2), config["tokens"])
    model.load_state_dict(vectors.under("weight.", SRCN_NAMES) | {"threshold": model.threshold})
    tokens = vectors["input.tokens"]
    return vectors, model, Batch(tokens[:, :-1], tokens[:, 1:].where(tokens[:, 1:] != 0, -1))


@pytest.mark.parametrize("case", ["", "clamp."])
def test_srcn(case):
    vectors, model, batch = srcn()
    state = {"threshold": vectors["input.threshold"]}
    if case:
        model.strengths.data *= vectors.config["clamp_scale"]
        state = vectors.under("input.clamp.state.")
        batch = Batch(batch.inputs[:, :2], batch.targets[:, :2], vectors.config["clamp_position"])
    features, raster, _ = model.window(batch.inputs, state, batch.position)
    outcome, count = model.objective(batch, state), (batch.targets != -1).sum()
    close_relative(model.logits(features), vectors[f"expect.{case}logits"])
    close_relative(outcome.objective / count, vectors[f"expect.{case}loss"])
    close_relative(outcome.state, vectors.under(f"expect.{case}state."))
    (outcome.objective / count).backward()
    expected = vectors.under(f"grad.{case}", SRCN_NAMES)
    close_relative(gradients(model), {name: it for name, it in expected.items() if not name.startswith("clamp.")})
    if not case:
        close(raster.transpose(0, 1), vectors["expect.raster"].float(), 0)
        close_relative(features, vectors["expect.features"])
        close_relative(outcome.sums["spike_rate"] / count, vectors["expect.spike_rate"])


def test_srcn_trained_in_windows():
    from raylm.settings import recipe

    vectors, model, batch = srcn()
    config = Config(optim=recipe.load("srcn-full").optim, train={"batch_size": len(batch.inputs)})
    train_step, before = TrainStep(Parallel(model, config, ProcessGroup())), vectors.under("weight.", SRCN_NAMES)
    train_step.state = {"threshold": vectors["input.threshold"]}
    updates, losses = [], []
    for window in model.updates(list(vectors["input.tokens"].numpy()), None):
        targets = window.targets.where(window.targets != 0, -1)
        updates.append(Update(int((targets != -1).sum()), [Batch(window.inputs, targets, window.position)]))
    model.after_update = lambda sums: losses.append(sums["loss"])
    result = train_step.step(updates, 0, 1.0)
    counts = torch.tensor([update.target_count for update in updates])
    close_relative(torch.stack(losses) / counts, vectors["expect.train.loss"])
    close_relative(torch.tensor(result.grad_norms), vectors["expect.train.grad_norm"])
    deltas = {name: parameter - before[name] for name, parameter in model.named_parameters()}
    close_relative(deltas, vectors.under("expect.train.delta.", SRCN_NAMES), 1e-2)
