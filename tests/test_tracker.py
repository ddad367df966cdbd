"""The trackers, with their real clients, read back from local files by their own readers."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest

import raylm
from raylm.drivers.pretraining import train_to_end
from raylm.drivers.trackers import mlflow_store
from raylm.drivers.trackers import tracking as tracking_module
from raylm.drivers.trackers.tracking import tracking
from raylm.errors import Diverged, Stopped
from raylm.storage import Place
from raylm.storage.lock import Fence
from raylm.training.events import Recorded, Sampled, Started
from raylm.training.step import TrainStep
from tests.support import column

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

    def crash_after_15_steps(self, updates, step, *arguments, **options):
        if step == 15:
            raise ZeroDivisionError
        return real_step(self, updates, step, *arguments, **options)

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


@pytest.fixture(scope="session")
def mlflow_uri(tmp_path_factory):
    """Making a database takes seconds, so the tests share one."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def mlflow_runs(mlflow_uri, monkeypatch, tmp_path):
    """Returns MLflow's client, and the runs of this test's own experiment."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)

    def read():
        from mlflow import MlflowClient

        client = MlflowClient(mlflow_uri)
        return client, client.search_runs([client.get_experiment_by_name(tmp_path.name).experiment_id])

    return read


def tensorboard_events(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    shutil.rmtree("events", ignore_errors=True)
    for file in (run.place / "tensorboard").children():
        file.copy_to(Place.of("events") / file.name)
    return EventAccumulator("events", purge_orphaned_data=False).Reload()


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_tensorboard_and_mlflow_have_each_step_once(workshop, monkeypatch, mlflow_runs, request, store):
    """The trackers are switched on after step 3. The next attempt crashes after step 7, and step 7 is repeated."""
    folder = "run" if store == "disk" else request.getfixturevalue("s3")("tracked")
    changes = {"run.dir": folder, "train.checkpoint_every": 3, "train.sample_every": 1}
    workshop.train(changes=changes, stop_at=3)
    tracked = changes | {"run.trackers": ["tensorboard", "mlflow"]}
    real_step = TrainStep.step

    def crash_after_7_steps(self, updates, step, *arguments, **options):
        if step == 7:
            raise ZeroDivisionError
        return real_step(self, updates, step, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TrainStep, "step", crash_after_7_steps)
        raylm.pretrain(workshop.config(changes=tracked))
    assert [found.info.status for found in mlflow_runs()[1]] == ["FAILED"]
    run = raylm.pretrain(workshop.config(changes=tracked | {"train.keep_checkpoints": 7}))

    events = tensorboard_events(run)
    client, (mlflow_run,) = mlflow_runs()
    run_id = mlflow_run.info.run_id
    for name, steps in [("train/loss", list(range(1, 13))), ("val/loss", [4, 8, 12])]:
        for logged in (events.Scalars(name), client.get_metric_history(run_id, name)):
            assert [point.step for point in logged] == steps
            assert [point.value for point in logged] == pytest.approx(column(run, name))

    final_loss = pytest.approx(run.report["val"]["loss"])
    assert [(point.step, point.value) for point in events.Scalars("final/loss")] == [(12, final_loss)]
    assert [sample.step for sample in events.Tensors("samples/text_summary")] == [4, 8, 12]
    assert mlflow_run.data.metrics["final/loss"] == final_loss
    assert (mlflow_run.info.status, mlflow_run.data.params["optim.lr"]) == ("FINISHED", "0.003")
    assert len(client.list_artifacts(run_id, "samples")) == 3


def started(step):
    return Started(step, 12, 1, 1.0, 1.0, {}, 1, "cpu", "fp32")


def test_restarted_workers_repeat_nothing_and_text_stays_text(workshop, mlflow_runs):
    from tensorboard.plugin_util import markdown_to_safe_html

    job = workshop.job(changes={"run.trackers": ["tensorboard", "mlflow"]})
    job.run.open(job)
    (job.run.place / "tensorboard/notes.txt").write(b"mine")
    records = [Recorded({"step": step, "tokens": step, "val/c++/loss": 1.0, "none": None}) for step in (1, 2, 3)]
    sample = Sampled({"step": 3, "text": "\n# <b>a</b>\r```\n*b*"})
    with pytest.raises(Stopped), tracking(job, lambda event: None) as listener:
        for event in [started(0), *records[:2], started(1), *records[1:], sample]:
            listener(event)
        raise Stopped

    events = tensorboard_events(job.run)
    assert [point.step for point in events.Scalars("val/c++/loss")] == [1, 2, 3]
    page = markdown_to_safe_html(events.Tensors("samples/text_summary")[0].tensor_proto.string_val[0])
    assert "# &lt;b&gt;a&lt;/b&gt;\\r```\n*b*" in page
    assert Path("events/notes.txt").exists()

    client, (run,) = mlflow_runs()
    assert [point.step for point in client.get_metric_history(run.info.run_id, "val/c__/loss")] == [1, 2, 3]
    assert run.info.status == "KILLED"


def test_a_tracker_that_hangs_delays_no_step_and_is_given_up(workshop, monkeypatch, capsys):
    from raylm.drivers.trackers.tensorboard_tracker import TensorBoardTracker

    monkeypatch.setattr(TensorBoardTracker, "__init__", lambda *_: threading.Event().wait())
    monkeypatch.setattr(tracking_module, "QUIET_WAIT_SECONDS", 0)
    monkeypatch.setattr(tracking_module, "MAX_WAIT_SECONDS", 0)
    assert raylm.pretrain(workshop.config(changes={"run.trackers": "tensorboard", "train.steps": 2})).is_completed
    assert "TensorBoard does not answer" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["tensorboard", "mlflow"])
@pytest.mark.parametrize("words", [["pretrain", "gpt-tiny"], ["sweep", "gpt"]])
def test_a_missing_extra_is_refused_before_anything_is_written(cli, monkeypatch, name, words):
    monkeypatch.setitem(sys.modules, name, None)
    result = cli(*words, f"run.trackers={name}")
    assert result.status == 2
    assert f"raylm[{name}]" in result.err
    assert not list(Path().iterdir())


def test_mlflows_telemetry_is_off_before_it_is_imported(workshop, monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY", raising=False)
    seen = []

    def import_module(name):
        seen.append(os.environ["MLFLOW_DISABLE_TELEMETRY"])
        raise ImportError

    job = workshop.job(changes={"run.trackers": "mlflow"})
    with monkeypatch.context() as patch:
        patch.setattr(importlib, "import_module", import_module)
        with tracking(job, lambda event: None):
            assert seen == ["true"]

    from mlflow.environment_variables import MLFLOW_DISABLE_TELEMETRY

    assert MLFLOW_DISABLE_TELEMETRY.get()


@pytest.mark.parametrize(
    ("given", "passed_on"),
    [
        ("", "sqlite:///{here}/mlflow.db"),
        ("sqlite:///a@b/c.db", "sqlite:///{here}/a@b/c.db"),
        ("http://127.0.0.1:9", "http://127.0.0.1:9"),
        ("postgresql://me:secret@127.0.0.1:9/db", ""),
    ],
)
def test_trials_get_an_absolute_mlflow_uri_but_no_password(monkeypatch, given, passed_on):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", given)
    assert mlflow_store.environment_for_trials().get("MLFLOW_TRACKING_URI", "") == passed_on.format(here=Path.cwd())
