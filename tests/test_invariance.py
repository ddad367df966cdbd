"""Workers, sharding, restarts and micro-batches change nothing but rounding, with dropout and other noise on."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import raylm
from raylm.errors import UserError
from raylm.models.dropout import attend_with_dropout, dropout, seeds_by_layer
from raylm.models.family import Batch
from raylm.models.layers import attend
from raylm.settings import recipe
from raylm.settings.families import FAMILIES as SETTINGS
from raylm.training import batch_probe
from raylm.training.distributed import ProcessGroup
from raylm.training.parallelize import Parallel
from raylm.training.step import TrainStep
from tests.support import FAMILIES, MODELS, ROOT, assert_same_weights, random_ids, random_model, results

SHORT = {"train.precision": "fp64", "train.steps": 4, "train.eval_every": 0, "train.micro_batch_size": None}
RECIPES = sorted(file.stem for file in (ROOT / "raylm/recipes").glob("*.yaml"))

OWN_FAMILIES = """
import torch
from torch import nn
from raylm.models.gpt import GPT
from raylm.models.settings import GPTSettings

class Plain(nn.Module):
    def __init__(self, vocab_size, dropout=0.0, centred=False):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, 16)
        self.dropout = nn.Dropout(dropout)
        self.centred = centred
        self.head = nn.Linear(16, vocab_size)
        nn.init.zeros_(self.head.weight)

    def forward(self, ids):
        x = self.dropout(self.embedding(ids))
        return self.head(x - x.mean(0) if self.centred and self.training else x)

class Inherited(GPT):
    def __init__(self, settings, vocabulary, seq_len):
        super().__init__(GPTSettings(width=16, heads=2, layers=1, dropout=0.1), vocabulary, seq_len)

class Looped(Inherited):
    def run(self, block, x, *inputs):
        return block(block(x, *inputs), *inputs)
"""


def own(name):
    Path("own.py").write_text(OWN_FAMILIES)
    return f"own.py:{name}"


def assert_same_run(one, other):
    assert_same_weights(one.final, other.final, 1e-8)
    for ours, theirs in zip(results(one), results(other), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_workers_restarts_and_micro_batches_change_only_rounding(workshop, family):
    changes = SHORT | {"train.log_layer_norms": True}
    run = workshop.train(family, changes, workers=2, stop_at=1)
    workshop.train(family, changes | {"train.micro_batch_size": 3}, run=run, stop_at=2)
    parallel = "ddp" if SETTINGS[family].unshardable_because else "fsdp"
    workshop.train(family, changes | {"train.micro_batch_size": 2, "train.parallel": parallel}, workers=3, run=run)
    assert_same_run(run, workshop.train(family, changes))


@pytest.mark.parametrize("name", RECIPES)
def test_no_recipe_depends_on_how_its_batch_is_cut(workshop, name):
    """The model is shrunk and gets dropout if it can. The recipe's other model and optimizer settings stay."""
    config = recipe.load(name)
    family = config.model.family
    shrunk = {key: value for key, value in MODELS[family].items() if key not in ("style", "rotation_steps")}
    if getattr(config.model, "bigram_rows", None):
        shrunk["bigram_rows"] = 64
    changes = SHORT | {"model": config.model.model_dump() | shrunk, "optim": config.optim.model_dump()}
    changes |= {"optim.warmup": 0, "optim.warmup_from_zero": False, "train.steps": 2, "train.batch_size": 3}

    norms = []
    for size in (None, 2):
        job = workshop.job(family, changes | {"train.micro_batch_size": size})
        train_step = TrainStep(
            Parallel(job.blueprint.build(), job.config, ProcessGroup()), job.depends_on_micro_batches
        )
        sequences = list(random_ids(3, 10, 20).numpy())
        norms.append([train_step.step(train_step.load(sequences, step), step, 1.0).mean_grad_norm for step in range(3)])
    assert norms[1] == pytest.approx(norms[0], rel=1e-9)


def test_the_balance_loss_of_a_batch_is_that_of_each_sequence_alone():
    model = random_model("moe", dtype=torch.float64).train()
    ids = random_ids(3, 24)
    alone = sum(model.objective(Batch(row[None], row[None]), {}).sums["balance"] for row in ids)
    assert not torch.isclose(model.objective(Batch(ids, ids), {}).sums["balance"], alone, rtol=1e-4)
    model.separate_sequences(np.arange(3))
    assert torch.isclose(model.objective(Batch(ids, ids), {}).sums["balance"], alone, rtol=1e-12)


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_dropout_masks_have_their_rate_and_are_uncorrelated(p):
    first, second = seeds_by_layer(np.arange(16), 2, torch.device("cpu"))
    ones = torch.ones(16, 128, 128, dtype=torch.float64)
    kept = dropout(ones, p, True, first)
    assert kept.unique().tolist() == [0, 1 / (1 - p)]

    def standardised(values):
        return ((values == 0).double() - p) / (p * (1 - p)) ** 0.5

    mask = standardised(kept)
    others = [standardised(dropout(ones, p, True, second)), standardised(dropout(ones, p, True, first, site=1))]
    for other in [ones, *others, *(mask.roll(1, axis) for axis in range(3))]:
        assert abs((mask * other).mean()) < 4 / mask.numel() ** 0.5
    for axis in (1, 2):  # The number of dropped elements in a row or a column varies as a binomial does.
        assert mask.sum(axis).var() / 128 == pytest.approx(1, abs=0.15)
    assert torch.equal(dropout(ones, p, False, first), ones)


def test_attention_with_dropout_drops_the_weights_of_torchs_attention():
    """With the identity as its values, attention returns its weights."""
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(5, 16, 4, 16, generator=generator, dtype=torch.float64)
    k = torch.randn(5, 16, 2, 16, generator=generator, dtype=torch.float64)
    v = torch.eye(16, dtype=torch.float64)[None, :, None].expand_as(k)
    weights = attend(q, k, v)
    dropped = attend_with_dropout(q, k, v, 0.25, torch.arange(5))
    torch.testing.assert_close(dropped, weights * (dropped != 0) / 0.75)
    assert (dropped[weights > 0] == 0).double().mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    ("name", "changes", "depends"),
    [
        ("Plain", {}, False),
        ("Plain", {"model.rows": "documents"}, False),
        ("Plain", {"model.dropout": 0.1}, True),
        ("Plain", {"model.centred": True}, True),
        ("Inherited", {}, False),
        ("Looped", {}, True),
    ],
)
def test_a_trial_finds_the_own_families_that_depend_on_micro_batches(workshop, name, changes, depends):
    random_state = torch.get_rng_state()
    job = workshop.job(own(name), changes)
    assert job.depends_on_micro_batches == depends == ("train.micro_batch_size" in job.identity)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_family_too_large_to_try_gets_fixed_micro_batches(workshop, monkeypatch):
    monkeypatch.setattr(batch_probe, "MAX_PARAMETERS", 10)
    assert workshop.job(own("Plain")).depends_on_micro_batches


@pytest.mark.slow
def test_an_own_family_with_dropout_is_the_same_on_any_workers(workshop):
    family = own("Plain")
    changes = SHORT | {"model.dropout": 0.3, "train.batch_size": 11}
    run = workshop.train(family, changes, workers=2, stop_at=2)
    with pytest.raises(UserError, match=r"train\.micro_batch_size was 2 and is now 3"):
        workshop.train(family, changes | {"train.micro_batch_size": 3}, run=run)
    workshop.train(family, changes, workers=3, run=run)
    assert_same_run(run, workshop.train(family, changes))

    plan = raylm.plan(workshop.config(family, changes | {"cluster.workers": 8}))
    assert (plan.workers, plan.idle_workers, plan.micro_batch_size) == (6, 2, 2)


def test_such_a_familys_micro_batch_size_names_its_folder_and_the_command_resumes_it(workshop):
    family = own("Plain")
    changes = {"model.dropout": 0.3, "train.steps": 2, "run.dir": None}
    run = workshop.train(family, changes, stop_at=1)
    assert workshop.job(family, changes | {"train.micro_batch_size": 3}).run != run
    assert workshop.train(family, changes) == run and workshop.events[0].step == 1
    assert raylm.pretrain(workshop.config(family, changes | {"run.dir": run.path})) == run


@pytest.mark.parametrize("family", ["gpt", "moe"])
def test_a_run_of_the_first_release_keeps_its_micro_batches(workshop, family):
    """Its run.json lacks the key."""
    job = workshop.job(family)
    job.run.open(job)
    assert not workshop.job(family, {"run.dir": job.run.path}).depends_on_micro_batches
    record = job.run.record()
    del record["depends_on_micro_batches"]
    Path(job.run.path, "run.json").write_text(json.dumps(record))
    resumed = workshop.job(family, {"run.dir": job.run.path})
    assert resumed.depends_on_micro_batches and resumed.identity == job.identity
