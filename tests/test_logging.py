"""The figures that a run logs and reports mean what they say, and a doubtful run is pointed out."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import raylm
from raylm.data.dataset import Dataset
from raylm.data.loader import BatchLoader, sequences_of_step
from raylm.drivers.monitor import data_facts
from raylm.errors import UserError
from raylm.models.family import target_ranks
from raylm.settings.config import OptimSettings
from raylm.training import schedule
from raylm.training.keeping_best import reweigh_best_loss
from raylm.training.step import TrainStep
from tests.support import FAMILIES, assert_same_weights, column, random_ids, random_model, write_jsonl


def uneven_mixture(workshop):
    """The validation split of `digits` is many times that of `words`, and much easier."""
    digits = write_jsonl("digits.jsonl", ["0123456789" * 24] * 200)
    mixture = {"words": {"path": workshop.corpus}, "digits": {"path": digits, "weight": 9}}
    return {"data.path": None, "data.mixture": mixture, "train.eval_rows": 32, "optim.lr": 0.02}


def test_a_mixtures_logged_loss_estimates_its_reported_one(workshop):
    changes = uneven_mixture(workshop)
    run = workshop.train(changes=changes)
    last, val = run.metrics[-1], run.report["val"]
    assert last["val/words/loss"] > last["val/digits/loss"] + 1 and last["val/targets"] < val["targets"] / 3
    for key in ("loss", "unigram_loss", "accuracy", "bits_per_byte"):
        assert last[f"val/{key}"] == pytest.approx(val[key], rel=0.03)

    progress = run.checkpoints.all()[-1].progress()
    best_loss = progress.best_loss
    progress.best_loss = 99.0
    reweigh_best_loss(workshop.job(changes=changes | {"run.dir": run.path}), progress)
    assert progress.best_loss == pytest.approx(best_loss, rel=0.01)


def test_bits_per_byte_of_a_part_count_that_parts_bytes(workshop):
    """The split's first sequence has one byte to a token, and the rest has three."""
    Path("held.txt").write_text("the cat " * 4 + "語" * 300, encoding="utf-8")
    Path("more.txt").write_text("語" * 30, encoding="utf-8")
    changes = {"data.path": [workshop.corpus, "more.txt"], "data.validation_path": "held.txt", "train.steps": 1}
    run = workshop.train(changes=changes | {"train.eval_rows": 1})
    last, val = run.metrics[-1], run.report["val"]
    assert last["val/bits_per_byte"] == pytest.approx(last["val/loss"] / math.log(2))
    assert val["bits_per_byte"] == pytest.approx(val["loss"] / math.log(2) * 333 / 932)


def test_bits_per_byte_are_marked_where_text_was_lost(workshop, cli, monkeypatch):
    assert "lost_fraction" not in workshop.trained().report["val"]
    monkeypatch.setattr(Dataset, "lost_fraction", lambda self, split: 0.125)
    result = cli("pretrain", workshop.recipe_file(changes={"train.steps": 1}), "run.dir=out")
    for text in (result.out, result.err):
        assert "bits/byte (reads too low: the tokenizer lost 12.5% of the text)" in text
    assert json.loads(Path("out/report.json").read_text())["val"]["lost_fraction"] == 0.125
    assert json.loads(Path("out/metrics.jsonl").read_text())["val/lost_fraction"] == 0.125


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_whose_logits_all_tie_is_never_right(family, monkeypatch):
    model = random_model(family)
    logits = model.logits
    monkeypatch.setattr(model, "logits", lambda features: torch.zeros_like(logits(features)))
    with torch.no_grad():
        sums = model.evaluate(list(random_ids(2, 20).numpy()), [0, 1], torch.zeros(50, dtype=torch.float64))
    metrics = model.evaluation_metrics(sums)
    assert metrics["accuracy"] == metrics.get("top5_accuracy", 0) == 0


def test_a_target_ranks_after_its_ties():
    logits = torch.tensor([[3.0, 1, 2], [3, 3, 2], [1, 2, 2], [math.nan] * 3])
    assert target_ranks(logits, torch.tensor([0, 0, 0, 0])).tolist() == [1, 2, 3, 3]


@pytest.mark.parametrize("held_out", [0.1, 0])
def test_a_run_that_ends_worse_than_the_unigram_baseline_says_so(workshop, cli, held_out):
    changes = {"train.steps": 3, "optim.lr": 5, "data.validation_fraction": held_out}
    result = cli("pretrain", workshop.recipe_file(changes=changes), "run.dir=out")
    report = json.loads(Path("out/report.json").read_text())
    (warning,) = report["warnings"]
    assert result.status == 0 and report["status"] == "completed"
    assert "worse than" in warning and "unigram" in warning and f"Warning: {warning}" in result.err


def test_a_run_that_learns_has_no_warning(workshop):
    assert workshop.train(changes={"train.steps": 25, "optim.lr": 0.01, "train.eval_every": 0}).report["warnings"] == []


@given(
    name=st.sampled_from(["cosine", "linear", "constant", "wsd", "one-cycle", "one-cycle-linear"]),
    warmup=st.integers(0, 60) | st.sampled_from([0.05, 0.5, 0.9]),
    decay=st.sampled_from([0, 0.2, 0.7, 1]),
    from_zero=st.booleans(),
    steps=st.integers(1, 50),
)
def test_a_schedule_is_warned_of_just_when_it_misses_its_peak(name, warmup, decay, from_zero, steps):
    optim = OptimSettings(schedule=name, warmup=warmup, decay=decay, warmup_from_zero=from_zero, lr=1)
    peak = max(schedule.lr_scale(optim, step, steps) for step in range(steps))
    warnings = schedule.peak_warnings(optim, steps)
    if peak == 1:
        assert not warnings
    elif peak < schedule.NEAR_PEAK:
        assert f"peaks at {peak:.3g}," in warnings[0]


@pytest.mark.parametrize("command", ["plan", "pretrain"])
def test_a_warm_up_that_overlaps_the_decay_is_warned_of(workshop, cli, command):
    changes = {"train.steps": 6, "optim.schedule": "wsd", "optim.decay": 0.5, "optim.warmup": 5}
    result = cli(command, workshop.recipe_file(changes=changes))
    assert result.status == 0 and "never reaches optim.lr=0.003" in result.err and "overlaps the decay" in result.err
    assert "never reaches" not in cli(command, workshop.recipe_file(changes=changes | {"optim.warmup": 4})).err


def test_records_keep_each_intervals_peaks_across_resumes(workshop):
    every_step = workshop.trained().metrics
    changes = {"train.log_every": 6, "train.eval_every": 0}
    run = workshop.train(changes=changes, stop_at=3)
    workshop.train(changes=changes, run=run, stop_at=9)
    workshop.train(changes=changes, run=run)
    assert column(run, "step") == [1, 6, 12]
    for record, start in zip(run.metrics, [0, 1, 6], strict=True):
        for key in ("train/loss", "train/grad_norm"):
            value, step = max((it[key], it["step"]) for it in every_step[start : record["step"]])
            assert (record[f"{key}_max"], record[f"{key}_max_step"]) == (value, step)
    assert run.metrics[1]["train/loss_max_step"] <= 3  # So it came through the checkpoint.


def test_layer_norms_are_those_of_a_plain_backward_pass_and_change_nothing(workshop):
    changes = {"train.steps": 2, "model.dropout": 0}
    job = workshop.job(changes=changes | {"train.log_layer_norms": True})
    model = job.blueprint.build()
    rows = torch.tensor([row.tolist() for row in BatchLoader(job.dataset, job.config).batch(0)])
    F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()).backward()
    expected = {}
    for layer in ("embedding", "blocks.0", "blocks.1", "norm"):
        parameters = list(model.get_submodule(layer).parameters())
        expected[f"layers/{layer}/weight_norm"] = torch.nn.utils.get_total_norm(parameters).item()
        expected[f"layers/{layer}/grad_norm"] = torch.nn.utils.get_total_norm([it.grad for it in parameters]).item()

    run = workshop.train_job(job)
    logged = {key: value for key, value in run.metrics[0].items() if key.startswith("layers/")}
    assert logged == pytest.approx(expected, rel=1e-4)
    plain = workshop.train(changes=changes)
    assert_same_weights(run.final, plain.final)
    assert not any(key.startswith("layers/") for key in plain.metrics[0])


@pytest.mark.parametrize("window", [None, 2])
def test_the_sequences_of_a_step_are_those_that_it_trained_on(workshop, monkeypatch, window):
    monkeypatch.setattr("raylm.data.read.units.UNIT_BYTES", 1000)
    job = replace(workshop.job(changes=uneven_mixture(workshop) | {"data.cache_dir": "cache"}), shuffle_shards=window)
    trained = []
    load = TrainStep.load
    monkeypatch.setattr(TrainStep, "load", lambda self, rows, step: trained.append(rows) or load(self, rows, step))
    workshop.train_job(job, stop_at=3)

    for step, rows in enumerate(trained, start=1):
        shown = sequences_of_step(job.dataset, job.config, job.shuffle_shards, step)
        assert [sequence.ids for sequence in shown] == [row.tolist() for row in rows]
        assert all((sequence.source == "words") == (" " in sequence.text) for sequence in shown)
        assert {sequence.epoch for sequence in shown} == {1}
    for step in (0, 13):
        with pytest.raises(UserError, match="numbered from 1 to 12"):
            sequences_of_step(job.dataset, job.config, job.shuffle_shards, step)


def test_a_plan_reads_well_in_a_notebook(workshop):
    plan = raylm.plan(workshop.config(changes={"optim.warmup": 99}))
    for text in (plan._repr_html_(), str(plan)):
        assert f"{plan.parameters:,}" in text and "12 steps of 168 tokens" in text
    assert "undecayed" in plan._repr_html_() and "never reaches" in plan._repr_html_()


def test_counts_of_bytes_are_shown_as_sizes(workshop):
    dataset = workshop.job().dataset
    counts = {"bytes skipped": 1_234_567, "records skipped": 1234}
    noted = data_facts(Dataset(dataset.place, dataset.manifest | {"counts": counts}))["Noted"]
    assert noted == "bytes skipped: 1.23 MB; records skipped: 1,234"


def test_a_peak_that_was_timed_on_busy_cores_is_timed_again(workshop, monkeypatch):
    peaks = [1.0, 1e12]
    monkeypatch.setattr("raylm.training.hardware.peak_flops", lambda device, precision: peaks.pop(0))
    run = workshop.train(changes={"train.steps": 2})
    assert run.report["utilisation"] == pytest.approx(run.report["flops"] / run.report["train_seconds"] / 1e12)
    assert all(record["perf/utilisation"] < 1 for record in run.metrics)
