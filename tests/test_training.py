"""The loop: equality across workers and resumes, what it records, and what it refuses."""

import json
import math
from pathlib import Path

import pytest
import torch

import raylm
from raylm.errors import Diverged, UserError
from raylm.models.gpt import GPT
from raylm.settings.config import OptimSettings
from raylm.training.events import Notice
from raylm.training.prefetch import prefetched
from raylm.training.schedule import lr_scale
from tests.support import assert_same_weights, checkpoint_tensors, column, results, sentences, weights, write_jsonl


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 3])
def test_the_number_of_workers_changes_only_rounding(workshop, workers):
    alone, several = workshop.trained(), workshop.trained(workers=workers)
    assert column(several) == pytest.approx(column(alone), abs=1e-5)
    assert several.report["val"] == pytest.approx(alone.report["val"], abs=1e-4)
    assert several.report["val"]["targets"] == alone.report["val"]["targets"]
    assert several.report["workers"] == workers


@pytest.mark.slow
def test_a_worker_without_a_micro_batch_adds_nothing(workshop):
    changes = {"train.micro_batch_size": 4, "optim.name": "sgd"}
    assert_same_weights(workshop.train(changes=changes, workers=3).final, workshop.train(changes=changes).final, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "stop_at"), [(1, 9), (1, 10), (3, 9)])
def test_a_resume_near_an_epochs_end_is_bit_exact(workshop, workers, stop_at):
    """100 rows, three epochs, stopped at row 90 and exactly at the epoch's end."""
    changes = {"data.max_tokens": 2401, "train.batch_size": 10, "train.steps": None, "train.epochs": 3}
    unbroken = workshop.trained(changes=changes, workers=workers)
    assert unbroken.report["steps"] == 30
    run = workshop.train(changes=changes, workers=workers, stop_at=stop_at)
    assert run.metrics[-1]["step"] == stop_at and not run.is_completed
    workshop.train(changes=changes, workers=workers, run=run)
    assert_same_weights(run.final, unbroken.final)
    assert results(run) == results(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt", "denoiser"])
def test_a_run_goes_on_at_other_worker_counts(workshop, family):
    changes = {"train.batch_size": 12}
    run = workshop.train(family, changes, workers=2, stop_at=3)
    workshop.train(family, changes, workers=3, stop_at=7, run=run)
    workshop.train(family, changes, run=run)
    assert column(run) == pytest.approx(column(workshop.train(family, changes)), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [7, 2])
def test_validation_counts_each_row_once_at_any_worker_count(workshop, rows):
    Path("held.txt").write_text("x" * (rows * 24 - 5))
    changes = {"data.validation_path": "held.txt", "train.steps": 1}
    reports = [workshop.train(changes=changes, workers=workers).report["val"] for workers in (1, 2, 3)]
    assert [report["targets"] for report in reports] == [rows * 24 - 5] * 3
    assert [report["loss"] for report in reports] == pytest.approx([reports[0]["loss"]] * 3, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 4])
def test_inputs_of_very_unequal_size_keep_the_workers_in_step(workshop, workers):
    paths = [write_jsonl(f"{count}.jsonl", sentences(count, seed=count)) for count in (1, 7, 500)]
    assert workshop.train(changes={"data.path": paths, "train.steps": 5}, workers=workers).report["steps"] == 5


def test_a_corpus_that_runs_out_starts_again_and_says_so(workshop):
    run = workshop.train(changes={"data.max_tokens": 400, "train.steps": None, "train.tokens": 2000})
    assert run.report["tokens"] == 12 * 7 * 24 and run.report["epochs"] > 5
    assert any(isinstance(event, Notice) and "Epoch 1 ended" in event.text for event in workshop.events)


def test_the_log_and_the_report_hold_true_figures(workshop):
    run = workshop.trained()
    optim, report = workshop.config().optim, run.report
    assert column(run, "step") == list(range(1, 13))
    assert column(run, "train/lr") == [0.003 * lr_scale(optim, step, 12) for step in range(12)]
    assert column(run, "tokens") == [7 * 24 * step for step in range(1, 13)]
    seconds = column(run, "perf/train_seconds")
    assert column(run, "perf/tokens_per_s")[-1] == pytest.approx(7 * 24 / (seconds[-1] - seconds[-2]))
    assert report["train_seconds"] == seconds[-1] and report["status"] == "completed"
    assert report["parameters"] == sum(tensor.numel() for tensor in weights(run.final).values())
    assert report["val"]["perplexity"] == pytest.approx(math.exp(report["val"]["loss"]))
    assert report["best"]["val_loss"] == min(column(run, "val/loss"))


def token_stream(dataset, split, source=""):
    return torch.cat([torch.tensor(shard.tokens.astype(int)) for shard in dataset.mapped(split, source)])


def stream_logits(model, stream):
    """The logits for every token but the first, from consecutive sequences of 24 tokens."""
    sequences = [stream[start : start + 25] for start in range(0, len(stream) - 1, 24)]
    return torch.cat([model.logits(sequence[:-1].tolist()) for sequence in sequences])


def token_losses(model, stream):
    return torch.nn.functional.cross_entropy(stream_logits(model, stream), stream[1:], reduction="none")


def test_validation_agrees_with_a_sum_by_hand(workshop):
    job, run = workshop.job(), workshop.trained()
    model = raylm.load(run.final)
    stream = token_stream(job.dataset, "validation")
    training = token_stream(job.dataset, "train")
    logits = stream_logits(model, stream)
    counts = torch.bincount(training, minlength=logits.shape[1]) + 1.0
    loss = torch.nn.functional.cross_entropy(logits, stream[1:]).item()
    text = model.decode(stream.tolist()).replace("<|endoftext|>", "")
    assert run.report["val"] == pytest.approx(
        {
            "loss": loss,
            "perplexity": math.exp(loss),
            "accuracy": (logits.argmax(1) == stream[1:]).double().mean().item(),
            "unigram_loss": -(counts / counts.sum()).log()[stream[1:]].mean().item(),
            "bits_per_byte": loss * len(stream) / len(text) / math.log(2),
            "targets": len(stream) - 1,
        },
        rel=1e-5,
    )


def test_the_test_split_is_scored_on_the_best_weights(workshop, overfitting):
    held = write_jsonl("held.jsonl", sentences(9, seed=1))
    run = workshop.train(changes={"data.validation_path": held, "data.test_path": held})
    assert run.report["best"]["step"] == 4
    assert run.report["test"]["loss"] == pytest.approx(column(run, "val/loss")[0])
    assert run.report["val"]["loss"] > run.report["test"]["loss"]


def test_without_validation_the_final_weights_are_the_best(workshop):
    run = workshop.train(changes={"data.validation_fraction": 0, "train.steps": 2})
    assert run.report["val"] is None
    assert_same_weights(run.best, run.final)


@pytest.mark.parametrize("schedule", ["one-cycle", "one-cycle-linear"])
@pytest.mark.parametrize("fraction", [0.05, 0.123])
def test_one_cycle_is_torchs(schedule, fraction):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    shape = "linear" if "linear" in schedule else "cos"
    theirs = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1.0, 200, None, None, fraction, shape, False, div_factor=100, final_div_factor=0.1
    )
    for step in range(200):
        assert lr_scale(OptimSettings(schedule=schedule, warmup=fraction), step, 200) == pytest.approx(
            theirs.get_last_lr()[0]
        )
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "constant", "warmup": 2}, [0.5, 1, 1, 1, 1]),
        ({"schedule": "one-cycle-linear", "warmup": 0.2}, [1, 0.775, 0.55, 0.325, 0.1]),  # A warm-up of one step.
        ({"schedule": "linear", "warmup": 0, "final_lr_scale": 0}, [1, 0.8, 0.6, 0.4, 0.2]),
        ({"schedule": "cosine", "warmup": 3}, [1 / 3, 2 / 3, 1, 1, 0.55]),
        ({"schedule": "cosine", "warmup": 3, "warmup_from_zero": True, "final_lr_scale": 0}, [0, 1 / 3, 2 / 3, 1, 0.5]),
        ({"schedule": "wsd", "warmup": 0, "decay": 0.4, "final_lr_scale": 0}, [1, 1, 1, 1, 0.5]),
    ],
)
def test_schedules(settings, expected):
    assert [lr_scale(OptimSettings(**settings), step, 5) for step in range(5)] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_steps_are_those_of_a_plain_torch_loop(workshop, name):
    from raylm.data.loader import BatchLoader

    changes = {"optim.name": name, "optim.clip": 0.5, "model.dropout": 0, "train.steps": 4, "train.precision": "fp64"}
    job = workshop.job(changes=changes)
    model, feed = job.blueprint.build().double(), BatchLoader(job.dataset, job.config)
    decayed = [p for name, p in model.named_parameters() if p.ndim == 2 and "blocks" in name]
    others = [p for p in model.parameters() if p not in set(decayed)]
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.SGD(groups, momentum=0.9) if name == "sgd" else torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step in range(4):
        rows = torch.tensor([row.tolist() for row in feed.batch(step)])
        torch.nn.functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = 0.003 * lr_scale(job.config.optim, step, 4)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(
        weights(workshop.train(changes=changes).final), dict(model.state_dict()), rtol=0, atol=1e-9
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"optim.name": "muon"},
        {"optim.name": "adamw8bit", "model.mlp_width": 256},  # Smaller tensors would stay in 32 bits.
        {"train.precision": "bf16"},
        {"train.precision": "fp16"},
    ],
    ids=str,
)
def test_other_optimizers_and_precisions_learn_and_resume(workshop, changes):
    unbroken = workshop.train(changes=changes)
    run = workshop.train(changes=changes, run=workshop.train(changes=changes, stop_at=5))
    assert_same_weights(run.final, unbroken.final)
    assert column(run)[-1] < column(run)[0] - 0.3
    assert column(run) != column(workshop.trained())
    assert {tensor.dtype for tensor in weights(run.final).values()} == {torch.float32}
    assert run.report["precision"] == changes.get("train.precision", "fp32")
    if changes.get("optim.name") == "adamw8bit":
        state = checkpoint_tensors(run.checkpoints.of(12).place, "optimizer/blocks.0.mlp.up.weight/")
        assert torch.uint8 in {tensor.dtype for tensor in state.values()}


def test_fp16_finds_its_loss_scale_by_skipping(workshop, monkeypatch):
    from raylm.training import step

    monkeypatch.setattr(step.Counters.__init__, "__defaults__", (0, 0, 2.0**24, 0))
    run = workshop.train(changes={"train.precision": "fp16", "train.steps": 16})
    assert 0 < run.report["skipped_updates"] < 14
    assert run.checkpoints.of(16).progress().counters["loss_scale"] == 2.0 ** (24 - run.report["skipped_updates"])


def test_a_loss_that_is_not_finite_ends_the_run_before_its_update(workshop, monkeypatch):
    run = workshop.train(stop_at=5)
    features = GPT.features
    monkeypatch.setattr(GPT, "features", lambda *arguments: features(*arguments) * math.nan)
    with pytest.raises(Diverged, match="At step 6, the loss is not finite"):
        raylm.pretrain(workshop.config(changes={"run.dir": run.path}))
    assert run.report["status"] == "diverged" and run.checkpoints.all()[-1].step == 5
    monkeypatch.setattr(GPT, "features", features)
    assert_same_weights(workshop.train(run=run).final, workshop.trained().final)


def test_a_validation_loss_that_is_not_finite_is_an_error(workshop, monkeypatch):
    monkeypatch.setattr(GPT, "logits", lambda self, features: features @ self.output_matrix.T * math.nan)
    with pytest.raises(Diverged, match="validation loss"):
        workshop.train()


def test_running_out_of_memory_names_the_setting(workshop, monkeypatch):
    monkeypatch.setattr(GPT, "features", lambda *arguments: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(UserError, match=r"Lower train\.micro_batch_size from 2"):
        workshop.train()


def test_init_from_takes_weights_tokenizer_and_lineage(workshop):
    first = workshop.trained()
    corpus = write_jsonl("other.jsonl", [f"{text} Ж" for text in sentences(60, seed=5)])
    changes = {"train.init_from": first.path, "data.path": corpus, "train.eval_at_start": True, "model.dropout": 0}
    second = workshop.train(changes=changes, run=workshop.train(changes=changes, stop_at=2))
    assert second.metrics[0]["step"] == 0 and second.metrics[0]["val/loss"] < column(first)[0] - 0.3
    assert Path(second.final, "tokenizer.json").read_bytes() == Path(first.final, "tokenizer.json").read_bytes()
    provenance = raylm.load(second).provenance
    assert provenance["earlier_phase"] == json.loads(Path(first.best, "provenance.json").read_text())
    assert provenance["from_scratch"]
    with pytest.raises(UserError, match=r"model.heads=2, but the weights of .* have model.heads=4"):
        workshop.job(changes=changes | {"model.heads": 2})


def test_training_longer_from_before_the_decay_equals_a_longer_run(workshop):
    changes = {"optim.schedule": "wsd", "optim.decay": 0.25, "train.keep_checkpoints": 1}
    short = workshop.train(changes=changes)
    assert short.checkpoints.before_decay().step == 9
    changes |= {"train.steps": 20}
    longer = workshop.train(changes=changes | {"train.resume_from": short.path})
    assert longer.metrics[0]["step"] == 10
    assert_same_weights(longer.final, workshop.train(changes=changes).final)
    with pytest.raises(UserError, match=r"train\.batch_size was 7 and is now 8"):
        workshop.job(changes=changes | {"train.resume_from": short.path, "train.batch_size": 8})
    with pytest.raises(UserError, match="at step 9 already"):
        workshop.train(changes={"train.resume_from": short.path, "train.steps": 9})


def test_a_run_begun_with_init_from_can_be_trained_longer_with_resume_from(workshop):
    corpus = write_jsonl("other.jsonl", sentences(60, seed=5))
    changes = {"data.path": corpus, "optim.schedule": "wsd", "optim.decay": 0.25}
    begun = changes | {"train.init_from": workshop.trained().path}
    short = workshop.train(changes=begun)
    longer = workshop.train(changes=changes | {"train.steps": 20, "train.resume_from": short.path})
    assert longer.metrics[0]["step"] == 10
    assert_same_weights(longer.final, workshop.train(changes=begun | {"train.steps": 20}).final)


def test_a_mixture_reports_each_source(workshop):
    digits = write_jsonl("digits.jsonl", [f"{number} 0123456789" * 4 for number in range(60)])
    mixture = {"words": {"path": workshop.corpus, "weight": 3}, "digits": {"path": digits}}
    changes = {"data.path": None, "data.mixture": mixture, "train.batch_size": 8}
    run = workshop.train(changes=changes, run=workshop.train(changes=changes, stop_at=5))
    assert_same_weights(run.final, workshop.train(changes=changes).final)
    last, dataset = run.metrics[-1], workshop.job(changes=changes).dataset
    for source, drawn in (("words", 72), ("digits", 24)):
        assert last[f"train/{source}/epochs"] == drawn / ((dataset.totals("train", source)["tokens"] - 1) // 24)

    model = raylm.load(run.final)
    losses = {source: token_losses(model, token_stream(dataset, "validation", source)) for source in mixture}
    for source in mixture:
        assert last[f"val/{source}/loss"] == pytest.approx(losses[source].mean().item(), rel=1e-5)
    assert last["val/loss"] == pytest.approx(torch.cat(list(losses.values())).mean().item(), rel=1e-5)


def test_prefetching_keeps_the_order():
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        assert list(prefetched(pool, str, range(3, 7))) == ["3", "4", "5", "6"]
        assert list(prefetched(pool, str, range(0))) == []


@pytest.mark.slow
def test_compiled_and_plain_runs_take_each_others_checkpoints(workshop):
    changes = {"model.layers": 1, "train.batch_size": 8}
    run = workshop.train(changes=changes | {"train.compile": True}, workers=2, stop_at=4)
    workshop.train(changes=changes, stop_at=8, run=run)
    workshop.train(changes=changes | {"train.compile": True}, workers=2, run=run)
    assert_same_weights(run.final, workshop.train(changes=changes).final, 1e-4)
