"""Weights & Biases, with the real client offline."""

import json
import subprocess
from pathlib import Path

import pytest

import raylm
from raylm.drivers.tracker import tracking

pytestmark = pytest.mark.slow


def leet(*words):
    return json.loads(subprocess.run(["wandb", "leet", *words], capture_output=True, check=True).stdout)


def test_a_crash_and_a_resume_are_one_run_on_the_true_steps(workshop, monkeypatch):
    """User report 4."""
    from raylm.training.step import TrainStep

    changes = {"wandb.project": "tests", "train.steps": 20, "train.checkpoint_every": 10, "train.eval_every": 10}
    config, step = workshop.config(changes=changes | {"train.sample_every": 1}), TrainStep.step
    monkeypatch.setattr(
        TrainStep, "step", lambda self, updates, at, lr: step(self, updates, at, lr) if at < 15 else 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        raylm.pretrain(config)
    monkeypatch.setattr(TrainStep, "step", step)
    run = raylm.pretrain(config)

    assert [record["step"] for record in run.metrics] == list(range(1, 21))
    files = sorted(Path(run.path).glob("wandb/offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{run.record()['id']}.wandb"] * 2
    rows = leet("history", "--keys", "step,train/loss", str(files[1].parent))["rows"]
    logged = {row["step"]: row["train/loss"] for row in rows if row.get("train/loss") is not None}
    assert logged == pytest.approx({record["step"]: record["train/loss"] for record in run.metrics[10:]})
    assert "micro_batch_size" in json.dumps(leet("summary", str(files[1].parent))["config"])
    (table,) = files[1].parent.glob("files/media/table/*.json")
    assert [row[0] for row in json.loads(table.read_text())["data"]] == [10, 20]


def test_a_failing_tracker_does_not_end_the_run(workshop, monkeypatch, capsys):
    import wandb

    monkeypatch.setattr(wandb.Run, "log", lambda *arguments: 1 / 0)
    assert raylm.pretrain(workshop.config(changes={"wandb.project": "tests", "train.steps": 2})).is_completed
    assert capsys.readouterr().err.count("Going on without Weights & Biases") == 1


def test_without_a_login_it_logs_offline_and_asks_nothing(workshop, monkeypatch):
    import wandb

    wandb.teardown()
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    job, told = workshop.job(changes={"wandb.project": "tests"}), []
    job.run.open(job)
    with tracking(job, told.append):
        pass
    wandb.teardown()
    assert "wandb sync" in told[0].text and list(Path(job.run.path).glob("wandb/offline-run-*"))
