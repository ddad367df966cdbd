"""Weights & Biases, with the real client in offline mode."""

import json
import subprocess
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest

import raylm
from raylm.drivers.pretraining import train_to_end
from raylm.drivers.tracker import tracking
from raylm.errors import Diverged, Stopped
from raylm.storage.lock import Fence
from raylm.training.step import TrainStep

pytestmark = pytest.mark.slow


def read_offline_log(*arguments):
    """Query an offline run with `wandb leet`, wandb's own reader for them."""
    process = subprocess.run(["wandb", "leet", *map(str, arguments)], capture_output=True, check=True)
    return json.loads(process.stdout)


def test_a_crash_and_a_resume_are_one_run_on_the_true_steps(workshop, monkeypatch):
    """A resume repeats steps 11 to 15. On wandb's own step axis, those would be dropped or shifted."""
    changes = {
        "wandb.project": "tests",
        "train.steps": 20,
        "train.checkpoint_every": 10,
        "train.eval_every": 10,
        "train.sample_every": 1,
    }
    config = workshop.config(changes=changes)
    real_step = TrainStep.step

    def crash_after_15_steps(self, updates, step, *arguments):
        if step == 15:
            raise ZeroDivisionError
        return real_step(self, updates, step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TrainStep, "step", crash_after_15_steps)
        raylm.pretrain(config)
    run = raylm.pretrain(config)
    assert [record["step"] for record in run.metrics] == list(range(1, 21))

    log_files = sorted(Path(run.path).glob("wandb/offline-run-*/*.wandb"))
    assert [file.name for file in log_files] == [f"run-{run.record()['id']}.wandb"] * 2
    resumed = log_files[1].parent

    rows = read_offline_log("history", "--keys", "step,train/loss", resumed)["rows"]
    logged = {row["step"]: row["train/loss"] for row in rows if row.get("train/loss") is not None}
    assert logged == pytest.approx({record["step"]: record["train/loss"] for record in run.metrics[10:]})
    assert "micro_batch_size" in json.dumps(read_offline_log("summary", resumed)["config"])

    (samples_table,) = resumed.glob("files/media/table/*.json")
    sampled_steps = [row[0] for row in json.loads(samples_table.read_text())["data"]]
    assert sampled_steps == [10, 20]


@pytest.mark.parametrize(("error", "exit_code"), [(None, 0), (Stopped, 0), (ZeroDivisionError, 1), (Diverged, 1)])
def test_only_a_run_that_crashes_or_diverges_is_shown_as_failed(error, exit_code, workshop, monkeypatch):
    import wandb

    real_finish = wandb.Run.finish
    exit_codes = []

    def finish(self, exit_code):
        exit_codes.append(exit_code)
        real_finish(self, exit_code=exit_code)

    def train(job, listener, stop):
        if error in (None, Stopped):
            return error is None
        raise error("at step 3")

    monkeypatch.setattr(wandb.Run, "finish", finish)
    job = workshop.job(changes={"wandb.project": "tests"})
    with pytest.raises(error) if error else nullcontext():
        train_to_end(job, Fence(job.run.place), train, lambda event: None, threading.Event())
    assert exit_codes == [exit_code]


def test_a_failing_tracker_does_not_end_the_run(workshop, monkeypatch, capsys):
    import wandb

    def fail(*arguments):
        raise ZeroDivisionError

    monkeypatch.setattr(wandb.Run, "log", fail)
    run = raylm.pretrain(workshop.config(changes={"wandb.project": "tests", "train.steps": 2}))
    assert run.is_completed
    assert capsys.readouterr().err.count("Going on without Weights & Biases") == 1


def test_without_a_login_it_logs_offline_and_asks_nothing(workshop, monkeypatch):
    import wandb

    wandb.teardown()  # wandb reads the environment again only after this.
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    job = workshop.job(changes={"wandb.project": "tests"})
    job.run.open(job)

    events = []
    with tracking(job, events.append):
        pass
    wandb.teardown()

    assert "wandb sync" in events[0].text
    assert list(Path(job.run.path).glob("wandb/offline-run-*"))
