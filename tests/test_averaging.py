"""`optim.average` against a weighted sum over saved checkpoints, and against torch's own moving average."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import raylm
from raylm.drivers.sizing import Sizing
from raylm.models.gpt import GPT
from raylm.settings import gpus
from raylm.training import checkpointer, simulation
from raylm.training.averaging import WeightAverage
from tests.support import assert_same_weights, column, results, weights

DECAY = 0.8
STEPS = 6
SHORT = {"train.steps": STEPS, "train.eval_every": 3, "train.eval_rows": 4, "train.precision": "fp64"}
SHORT |= {"train.micro_batch_size": 7, "data.validation_fraction": 0.03, "data.test_fraction": 0.02}
AVERAGED = SHORT | {"optim.average": DECAY}
EVERY_STEP = {"train.checkpoint_every": 1, "train.keep_checkpoints": STEPS}


def assert_is_average(run, factors, origin=None, tolerance=1e-12):
    """`factors` has each step's weight in the average. A step that `run` did not train is taken from `origin`."""
    saved = {checkpoint.step: checkpoint.place for it in (origin, run) if it for checkpoint in it.checkpoints.all()}
    by_step = {step: weights(saved[step]) for step in factors}
    expected = {
        name: sum(factor * by_step[step][name] for step, factor in factors.items()) / sum(factors.values())
        for name in weights(run.final)
    }
    torch.testing.assert_close(weights(run.average), expected, rtol=0, atol=tolerance)


def decaying(steps, decay=DECAY):
    return {step: decay**age for age, step in enumerate(reversed(steps))}


# moe has frozen experts and routing biases. srcn makes several updates in a step, and sets a buffer after them.
@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt", "moe", "srcn"])
def test_it_is_the_weighted_mean_of_all_steps(workshop, family):
    assert_is_average(workshop.trained(family, AVERAGED | EVERY_STEP), decaying(range(1, STEPS + 1)))


def test_it_changes_nothing_else(workshop):
    averaged, plain = workshop.trained("moe", AVERAGED | EVERY_STEP), workshop.train("moe", SHORT)
    assert_same_weights(averaged.final, plain.final)
    assert_same_weights(averaged.best, plain.best)
    others = [{key: value for key, value in it.items() if not key.startswith("average/")} for it in results(averaged)]
    assert others == results(plain) and averaged.report["test"] == plain.report["test"]
    assert "average" not in plain.report and not Path(plain.average).exists()


def test_the_scores_are_those_of_the_model_folder(workshop):
    run = workshop.trained("gpt", AVERAGED | EVERY_STEP)
    scores = raylm.evaluate(run.average, "train.precision=fp64")
    assert run.report["average"]["val"]["loss"] == pytest.approx(scores["loss"], abs=1e-9)
    assert run.report["average"]["test"]["loss"] == pytest.approx(scores["test"]["loss"], abs=1e-9)
    assert scores["loss"] != pytest.approx(run.report["val"]["loss"], abs=1e-3)

    logged = column(run, "average/val/loss")
    assert len(logged) == 2 and logged[-1] != column(run, "val/loss")[-1]
    provenance = raylm.load(run.average).provenance
    assert (provenance["average"], provenance["step"], provenance["val_loss"]) == (DECAY, STEPS, logged[-1])


def test_in_bf16_it_stays_float32_and_leaves_out_a_skipped_step(workshop, monkeypatch):
    objective = GPT.objective
    factors = iter([float("nan"), 1, float("nan"), 1, 1, 1])

    def sometimes_diverging(*arguments):
        outcome = objective(*arguments)
        return outcome._replace(objective=outcome.objective * next(factors))

    monkeypatch.setattr(GPT, "objective", sometimes_diverging)
    run = workshop.train(changes=AVERAGED | EVERY_STEP | {"train.precision": "bf16", "train.max_skips": 1})
    assert run.report["skipped_updates"] == 2
    assert_is_average(run, decaying([2, 4, 5, 6]), tolerance=1e-6)


def test_a_stopped_run_has_its_average_and_resumes_it_exactly(workshop):
    expected = workshop.trained("gpt", AVERAGED | EVERY_STEP)
    run = workshop.train(changes=AVERAGED, stop_at=2)
    assert raylm.load(run.average).provenance["step"] == 2
    workshop.train(changes=AVERAGED, run=run)
    assert_same_weights(run.average, expected.average)
    assert results(run) == results(expected)

    shutil.rmtree(run.average)  # As after a crash that followed the last checkpoint.
    workshop.train(changes=AVERAGED, run=run)
    assert_same_weights(run.average, expected.average)


def test_a_save_in_the_background_holds_the_average_of_its_own_step(workshop, monkeypatch):
    expected = workshop.trained("gpt", AVERAGED | EVERY_STEP)
    monkeypatch.setattr(checkpointer, "BACKGROUND_MIN_PARAMETERS", 0)
    assert_same_weights(workshop.train(changes=AVERAGED).average, expected.average)


@pytest.mark.slow
@pytest.mark.xdist_group("fsdp")
@pytest.mark.parametrize("family", ["gpt", "moe"])
def test_it_goes_from_fsdp_to_ddp_and_back(workshop, family):
    sharded = AVERAGED | {"train.parallel": "fsdp"}
    run = workshop.train(family, sharded, workers=3, stop_at=2)
    workshop.train(family, AVERAGED, workers=2, run=run, stop_at=4)
    workshop.train(family, sharded, workers=2, run=run)

    expected = workshop.trained(family, AVERAGED | EVERY_STEP)
    assert_same_weights(run.average, expected.average, 1e-6)
    assert_same_weights(run.final, expected.final, 1e-6)
    assert column(run, "average/val/loss") == pytest.approx(column(expected, "average/val/loss"), abs=1e-7)


def test_a_branch_goes_on_with_it_under_a_new_decay_or_drops_it_or_begins_one(workshop):
    origin = workshop.trained("gpt", AVERAGED | EVERY_STEP)

    def branch(of, step, **changes):
        return workshop.train(
            changes=SHORT | EVERY_STEP | {"train.resume_from": of.checkpoints.of(step).place.path} | changes
        )

    factors = {1: DECAY * 0.5**4, 2: 0.5**4} | decaying([3, 4, 5, 6], 0.5)
    assert_is_average(branch(origin, 2, **{"optim.average": 0.5}), factors, origin)

    without = branch(origin, 3)
    assert not Path(without.average).exists()
    assert_is_average(branch(without, 4, **{"optim.average": DECAY}), decaying([5, 6]))
    assert any("one begins here" in getattr(event, "text", "") for event in workshop.events)


def test_it_is_torchs_moving_average_from_zero_with_adams_correction():
    model = nn.Linear(3, 2, bias=False).double()
    nn.init.zeros_(model.weight)
    theirs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    theirs.update_parameters(model)
    ours = WeightAverage(model, DECAY)
    for step in range(1, 20):
        nn.init.normal_(model.weight, generator=torch.Generator().manual_seed(step))
        theirs.update_parameters(model)
        ours.update()
        torch.testing.assert_close(ours.tensors["weight"], theirs.module.weight / (1 - DECAY**step))


def test_tied_weights_counters_masks_and_replaced_buffers():
    model = nn.Module()
    model.first = model.second = nn.Parameter(torch.zeros(1))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.register_buffer("count", torch.tensor(0))
    model.register_buffer("level", torch.zeros(1))
    average = WeightAverage(model, decay=0.5)
    for value in (1.0, 4.0):
        model.first.data.fill_(value)
        model.count += 1
        model.level = torch.tensor([value])
        average.update()

    def values():
        return {name: tensor.tolist() for name, tensor in model.state_dict().items()}

    before = values()
    with pytest.raises(KeyError), average.applied():
        assert values() == {"first": [3], "second": [3], "mask": [0, -torch.inf], "count": 2, "level": [3]}
        raise KeyError
    assert values() == before


def test_plan_counts_its_memory_and_it_adds_no_host_read(workshop):
    on_two = {"cluster.workers": 2, "train.micro_batch_size": 2}
    plain, averaged = (workshop.job(changes=on_two | changes) for changes in ({}, {"optim.average": DECAY}))
    before, after = raylm.plan(plain.config), raylm.plan(averaged.config)
    size = 4 * before.parameters
    assert after.memory_bytes - before.memory_bytes == size
    assert after.peak_memory_bytes - before.peak_memory_bytes == size

    before, after = (Sizing(job.config, job.blueprint, None).peak_memory_bytes(2, "fsdp") for job in (plain, averaged))
    assert after - before == size // 2

    job = workshop.job("moe", {"optim.average": DECAY, "train.precision": "bf16"})
    counts = simulation.count_step(job.config, job.blueprint, gpus.named("H100"), micro_batch_size=2, sequences=2)
    assert counts.host_reads == 1
