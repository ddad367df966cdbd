"""What every family must do."""

import numpy as np
import pytest
import torch

import raylm
from raylm.models.family import Cache
from raylm.ops.wkv import wkv_plain
from raylm.training.distributed import ProcessGroup
from raylm.training.parallelize import Parallel
from raylm.training.step import TrainStep
from tests.support import FAMILIES, assert_same_weights, column, random_ids, random_model, results

CAUSAL = [family for family in FAMILIES if family != "denoiser"]
FP64 = {"train.precision": "fp64"}  # A spiking net amplifies rounding.
every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.mark.slow
@every_family
def test_it_learns(workshop, family):
    steps = {"denoiser": 250, "srcn": 25}.get(family, 50)
    changes = {"train.steps": steps, "train.batch_size": 16, "train.micro_batch_size": None, "train.eval_every": 0}
    val = workshop.train(family, changes | {"optim.lr": 0.01, "train.sample_every": 1}).report["val"]
    assert val["loss"] < val["unigram_loss"] - 0.25


@every_family
@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_resume_is_bit_exact(workshop, family, workers):
    unbroken = workshop.trained(family, workers=workers)
    run = workshop.train(family, workers=workers, run=workshop.train(family, workers=workers, stop_at=5))
    assert_same_weights(run.final, unbroken.final)
    assert_same_weights(run.best, unbroken.best)
    assert results(run) == results(unbroken)


@every_family
@pytest.mark.slow
def test_workers_agree_and_replicas_stay_equal(workshop, family):
    run = workshop.train(family, FP64, workers=2, stop_at=7)
    workshop.train(family, FP64, workers=3, run=run)
    alone = workshop.train(family, FP64)
    assert_same_weights(run.final, alone.final, 1e-8)
    for ours, theirs in zip(results(run), results(alone), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-8)


@every_family
def test_accumulation_does_not_change_the_gradient(workshop, family):
    changes = FP64 | {"optim.name": "sgd", "optim.clip": 0, "train.steps": 3}
    whole, parts = (workshop.train(family, changes | {"train.micro_batch_size": size}) for size in (7, 3))
    assert column(parts, "train/grad_norm") == pytest.approx(column(whole, "train/grad_norm"), rel=1e-10)
    assert_same_weights(parts.final, whole.final, 1e-12)


@pytest.mark.parametrize("family", CAUSAL)
def test_very_unequal_sequences_are_weighted_by_their_targets(workshop, family):
    """One sequence has no target at all."""
    rows = [np.arange(length) % 20 for length in (25, 2, 1, 3, 17, 2, 24, 5)]
    outcomes = []
    for size in (8, 2, 1):
        changes = FP64 | {"train.batch_size": 8, "train.micro_batch_size": size}
        job = workshop.job(family, changes)
        train_step = TrainStep(Parallel(job.blueprint.build(), job.config, ProcessGroup()))
        result = train_step.step(train_step.load(rows, 0), 0, 1.0)
        outcomes.append([float(result.sums["loss"]), float(result.sums["targets"]), *result.grad_norms])
    assert outcomes[0][1] == 71
    assert outcomes[1] == pytest.approx(outcomes[0]) and outcomes[2] == pytest.approx(outcomes[0])


@pytest.mark.slow
@every_family
def test_evaluation_and_sampling_change_no_training_state(workshop, family):
    run = workshop.train(family, {"train.eval_every": 2, "train.sample_every": 3, "train.eval_at_start": True})
    assert_same_weights(run.final, workshop.train(family, {"train.eval_every": 0}).final)
    assert len(run.samples_file.read().splitlines()) == 2


@pytest.mark.slow
@every_family
def test_recomputation_changes_nothing(workshop, family):
    changes = FP64 | {"train.steps": 4}
    plain, recomputed = (workshop.train(family, changes | {"train.recompute": on}) for on in (False, True))
    assert_same_weights(recomputed.final, plain.final, 1e-9)


@every_family
def test_recomputation_keeps_less(family):
    def bytes_kept(recompute):
        model, kept = random_model(family).train(), []
        model.accelerate(False, recompute)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t):
            model.features(random_ids(8, 24))
        return sum(kept)

    assert bytes_kept(True) < bytes_kept(False) / 2


@pytest.mark.slow
@every_family
@pytest.mark.parametrize("changes", [{"train.precision": "bf16"}, {"optim.name": "muon"}], ids=str)
def test_it_trains_in_mixed_precision_and_with_muon(workshop, family, changes):
    """The validation sequences are fixed, so a model that learned nothing would score the same twice."""
    steps = 3 if family == "srcn" else 8  # A step of srcn makes three updates.
    changes = changes | {"train.steps": steps, "train.micro_batch_size": None, "train.eval_every": 0}
    before, after = column(workshop.train(family, changes | {"train.eval_at_start": True}), "val/loss")
    assert after < before - 0.1


@pytest.mark.slow
@every_family
def test_compiling_changes_only_rounding(workshop, family):
    changes = FP64 | {"train.steps": 4, "train.micro_batch_size": None}
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled, plain = (workshop.train(family, changes | {"train.compile": on}) for on in (True, False))
    assert column(compiled) == pytest.approx(column(plain), abs=1e-7)
    # torch's autograd cache can crash the process, so no graph may go into it or come out of it.
    assert not [event for event in torch._dynamo.utils.counters["aot_autograd"] if "cache" in event]


@pytest.mark.parametrize("family", CAUSAL)
def test_no_position_sees_a_later_token(family):
    model, ids = random_model(family, dtype=torch.float64), random_ids(2, 24)
    changed = torch.cat([ids[:, :13], (ids[:, 13:] + 1) % 50], 1)
    torch.testing.assert_close(model(changed)[:, :13], model(ids)[:, :13], rtol=0, atol=1e-12)
    assert not torch.allclose(model(changed)[:, 13:], model(ids)[:, 13:])


@pytest.mark.parametrize("family", CAUSAL)
@pytest.mark.parametrize("parts", [[1] * 37, [20, 17]], ids=["singly", "20+17"])
def test_cached_passes_equal_the_full_pass(family, parts):
    model, ids, cache = random_model(family, seq_len=37, dtype=torch.float64), random_ids(2, 37), Cache()
    torch.testing.assert_close(torch.cat([model(part, cache) for part in ids.split(parts, 1)], 1), model(ids))


@pytest.mark.parametrize("family", CAUSAL)
def test_generation_beyond_the_context_equals_full_passes(family):
    model, ids = random_model(family, seq_len=8, dtype=torch.float64), [3, 1, 4]
    sampling = raylm.Sampling(max_tokens=14, temperature=0, stop_at_end=False)
    generated = model.generate(ids, sampling)
    for _ in range(14):
        ids.append(int(model(torch.tensor([ids[-(model.context or 0) :]]))[0, -1].argmax()))
    assert generated == ids[3:]


@every_family
def test_a_saved_model_reloads_to_the_same_outputs(workshop, family, monkeypatch):
    from raylm.training.checkpointer import Checkpointer

    live, publish = [], Checkpointer.publish_final
    monkeypatch.setattr(
        Checkpointer, "publish_final", lambda self, at: (live.append(self.train_step.model), publish(self, at))
    )
    model, ids = raylm.load(workshop.train(family, {"train.steps": 4}).final), random_ids(2, 24, 20)
    assert torch.equal(model.module(ids), live[0].eval()(ids))
    assert model.generate("the", max_tokens=8).startswith("the")
    assert model.generate("the", max_tokens=8, seed=3) == model.generate("the", max_tokens=8, seed=3)


@pytest.mark.parametrize("family", ["gpt", "moe", "rwkv7"])
def test_the_flop_count_is_near_what_torch_counts(family, monkeypatch):
    from torch.utils.flop_counter import FlopCounterMode

    monkeypatch.setattr("raylm.models.rwkv7.wkv", wkv_plain)  # What chunking adds is not the model's.
    model = random_model(family, vocab_size=500, **({"rotation_steps": 0} if family == "moe" else {})).train()
    with FlopCounterMode(display=False) as counter:
        model(random_ids(4, 24)).sum().backward()
    assert model.flops_per_token() * 4 * 24 == pytest.approx(counter.get_total_flops(), rel=0.1)


@pytest.mark.parametrize(
    ("recipe", "changes", "parameters"),
    [
        ("gpt-gpt2", [], 123_980_544),
        ("gpt-llama", [], 123_587_328),
        ("moe-full", ["model.router_bias=logit"], 743_859_302),
        ("moe-full", [], 743_859_302 - 17 * 6),  # The bias of `select` has no gradient, so it is no parameter.
        ("moe-128m", ["model.router_bias=logit"], 127_973_940),
        ("denoiser-full", [], 13_337_280),
        ("rwkv7-3m", [], 3_273_344 - 128 * 128 - (128 + 2 * 128 * 32)),  # Less a text embedding and an unused mix.
        ("rwkv7-full", [], pytest.approx(103e6, abs=0.5e6)),
        ("srcn-full", [], pytest.approx(396e6, abs=0.5e6)),
    ],
)
def test_full_size_recipes_have_their_originals_size(recipe, changes, parameters):
    assert raylm.plan(recipe, *changes).parameters == parameters
