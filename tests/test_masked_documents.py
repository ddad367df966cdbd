"""`model.mask_documents` against scoring each document alone, with the same weights and no mask."""

import numpy as np
import pytest
import torch

import raylm
from raylm.errors import UserError
from raylm.models.family import Batch, Cache
from raylm.ops import dispatch, wkv
from raylm.settings import gpus
from raylm.training import simulation
from tests.support import assert_same_weights, column, random_ids, random_model

END = 49
MASKED = {"model.mask_documents": True}
SPEEDRUN = {"value_embeddings": True, "residual_weights": True, "token_shift": True, "bigram_rows": 31}
VARIANTS = {
    "gpt2": ("gpt", {"style": "gpt2", "bias": True, "dropout": 0}),
    "llama": ("gpt", {"qk_norm": True, "dropout": 0}),
    "speedrun": ("gpt", {"style": "modern", "dropout": 0, **SPEEDRUN}),
    "moe": ("moe", {"balance_weight": 0}),
    "rwkv7": ("rwkv7", {}),
}
LENGTH = 70
# Where each sequence has an end id: at both ends, twice in a row, around the edges of WKV's chunks, and nowhere.
ENDS = [[0, 5, 6, 20, 69], [31, 32, 63], [40, 64], []]


def sequences():
    ids = random_ids(len(ENDS), LENGTH + 1, END)
    for row, ends in zip(ids, ENDS, strict=True):
        row[ends] = END
    return Batch(ids[:, :-1], ids[:, 1:])


def build(variant, **changes):
    family, settings = VARIANTS[variant]
    return random_model(family, seq_len=LENGTH, dtype=torch.float64, **settings | changes)


def each_document(batch):
    for inputs, targets, ends in zip(batch.inputs, batch.targets, ENDS, strict=True):
        for document, its_targets in zip(inputs.tensor_split(ends), targets.tensor_split(ends), strict=True):
            if len(document):
                yield Batch(document[None], its_targets[None])


def objective_and_gradients(model, batches):
    objective = sum(model.train().objective(batch, {}).objective for batch in batches)
    return objective, torch.autograd.grad(objective, list(model.parameters()))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_gradients_are_those_of_each_document_alone(variant):
    masked, plain, batch = build(variant, mask_documents=True), build(variant), sequences()
    alone = torch.cat([plain(document.inputs)[0] for document in each_document(batch)])
    assert_same(masked(batch.inputs).flatten(0, 1), alone)
    assert not plain(batch.inputs).flatten(0, 1).allclose(alone, atol=1e-3)

    expected = objective_and_gradients(plain, each_document(batch))
    assert_same(objective_and_gradients(masked, [batch]), expected)
    masked.accelerate(compile=False, recompute=True)
    assert_same(objective_and_gradients(masked, [batch]), expected)
    with dispatch.twins_only():
        assert_same(objective_and_gradients(masked, [batch]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["speedrun", "moe", "rwkv7"])
def test_compiled_blocks_mask_too_and_other_boundaries_recompile_nothing(variant, monkeypatch):
    compile = torch.compile  # Tracing is what could go wrong. Generating kernels would take a minute more.
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend="aot_eager"))
    torch.compiler.reset()
    masked, batch = build(variant, mask_documents=True), sequences()
    masked.accelerate(compile=True, recompute=False)
    masked.train()(batch.inputs.flip(1))
    with torch.compiler.set_stance("fail_on_recompile"):
        logits = masked(batch.inputs)
    torch.compiler.reset()

    plain = build(variant)
    alone = torch.cat([plain(document.inputs)[0] for document in each_document(batch)]).view_as(logits)
    assert_same(logits, alone)
    assert_same(
        torch.autograd.grad(logits.square().mean(), list(masked.parameters())),
        torch.autograd.grad(alone.square().mean(), list(plain.parameters())),
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_cache_gives_the_full_pass_also_when_its_sequences_are_selected(variant):
    model, inputs, cache = build(variant, mask_documents=True), sequences().inputs, Cache()
    expected = model(inputs)
    pieces = [model(piece, cache) for piece in inputs[:, :34].tensor_split([5, 6, 7, 8, 30, 33], dim=1)]
    assert_same(torch.cat(pieces, 1), expected[:, :34])

    chosen = [2, 1, 1]
    for layer in cache.layers.values():
        layer.update({name: tensor[chosen] for name, tensor in layer.items()})
    assert_same(model(inputs[chosen, 34:], cache), expected[chosen, 34:])


@pytest.mark.parametrize("family", ["gpt", "moe", "rwkv7"])
def test_generation_forgets_what_came_before_an_end_id(family):
    model = random_model(family, dtype=torch.float64, mask_documents=True)
    sampling = model.sampling.model_copy(update={"max_tokens": 12, "stop_at_end": False, "temperature": 0})
    assert model.generate([3, 4, 5, END], sampling) == model.generate([], sampling)


def test_dropout_lets_nothing_through():
    model, inputs = build("speedrun", mask_documents=True, dropout=0.3).train(), sequences().inputs
    model.separate_sequences(np.arange(len(inputs)))
    changed = inputs.clone()
    changed[2, :40] = 7
    assert model(changed)[2, 40:].equal(model(inputs)[2, 40:])
    assert not model(inputs).allclose(model.eval()(inputs))

    hardly_any = build("speedrun", mask_documents=True, dropout=1e-12).train()
    hardly_any.separate_sequences(np.arange(len(inputs)))
    assert_same(hardly_any(inputs), model(inputs))


def test_a_start_token_opens_a_document():
    model = build("gpt2", mask_documents=True, start_id=48)
    (batch,) = model.updates([np.array([1, 2, END, 3, 4, END])], np.random.default_rng(0))
    assert_same(model(batch.inputs)[:, 2:], build("gpt2")(torch.tensor([[48, 3, 4]])))


def test_on_a_gpu_the_recurrence_leaves_the_kernel_that_cannot_reset():
    r, k, v, a, b = torch.randn(5, 1, 40, 1, wkv.HEAD_SIZE, generator=torch.Generator().manual_seed(0)) / 10
    inputs = (r.requires_grad_(), torch.full_like(r, -0.1), k, v, a, b)
    with dispatch.simulating("cuda"), torch.autocast("cpu", torch.bfloat16):
        y, state = wkv.wkv(*inputs, starts=torch.arange(40)[None] == 9)
        assert dispatch.used_paths() == ["wkv"]
    torch.testing.assert_close((y[:, 9:], state), wkv.wkv_plain(*(tensor[:, 9:] for tensor in inputs)))


@pytest.mark.parametrize("family", ["gpt", "moe", "rwkv7"])
def test_no_layer_reads_from_the_device(workshop, family):
    job = workshop.job(family, MASKED | {"train.precision": "bf16"})
    counts = simulation.count_step(job.config, job.blueprint, gpus.named("H100"), micro_batch_size=2, sequences=2)
    assert counts.host_reads == 1


@pytest.mark.parametrize(("recipe", "reason"), [("denoiser-tiny", "only one document"), ("srcn-tiny", "thresholds")])
def test_other_families_refuse_it(cli, recipe, reason):
    result = cli("pretrain", recipe, "model.mask_documents=true")
    assert result.status == 2 and reason in " ".join(result.err.split())


def test_turned_off_it_is_no_part_of_the_identity(workshop):
    assert workshop.job(changes={"model.mask_documents": False}).identity == workshop.job().identity
    assert workshop.job(changes=MASKED).identity == workshop.job().identity | MASKED


def test_fine_tuning_may_switch_it_and_a_branch_may_not(workshop):
    plain = workshop.trained()
    masked = workshop.train(changes=MASKED | {"train.init_from": plain.final, "train.steps": 1})
    model = raylm.load(masked.final)
    end_id = model.tokenizer.vocabulary.end_id
    torch.testing.assert_close(model.logits([3, 4, end_id, 5])[2:], model.logits([end_id, 5]))

    again = {"train.init_from": masked.final}
    assert workshop.job(changes=again).config.model.mask_documents
    assert not workshop.job(changes=again | {"model.mask_documents": False}).config.model.mask_documents
    with pytest.raises(UserError, match="mask_documents was unset"):
        workshop.job(changes=MASKED | {"train.resume_from": plain.path, "train.steps": 20})


def test_an_export_says_that_it_does_not_mask(workshop, cli):
    pytest.importorskip("transformers")
    run = workshop.train(changes=MASKED | {"train.steps": 2})
    result = cli("export", run.final, "exported")
    assert result.status == 0 and "one document at a time" in " ".join(result.err.split())


@pytest.mark.slow
@pytest.mark.xdist_group("fsdp")
@pytest.mark.parametrize("family", ["gpt", "moe", "rwkv7"])
def test_sharding_changes_only_rounding(workshop, family):
    changes = MASKED | {"train.precision": "fp64", "train.steps": 2, "train.eval_rows": 4}
    sharded = workshop.train(family, changes | {"train.parallel": "fsdp", "train.recompute": True}, workers=2)
    plain = workshop.train(family, changes)
    assert column(sharded, "val/loss") == pytest.approx(column(plain, "val/loss"), abs=1e-8)
    assert_same_weights(sharded.final, plain.final, 1e-6)
