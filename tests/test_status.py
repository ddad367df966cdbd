"""`raylm status`."""

import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from rich.console import Console

import raylm
from raylm.artifacts.run import Run
from raylm.cli import watch
from raylm.storage import Place
from raylm.storage.lock import locked
from tests.support import ROOT, column

STORED = ROOT / "tests/stored/v1"


def by_name(rows):
    return {Path(row["path"]).name: row for row in rows}


def snapshot(folder):
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*")}


@pytest.fixture(scope="module")
def unfinished(workshop):
    """A run that has no record of its end, as if its process had been killed."""
    return workshop.train(changes={"train.log_every": 2}, stop_at=5)


def copy(run, name):
    return Run(Place.of(shutil.copytree(run.path, name)))


def test_each_way_to_end_has_its_status(workshop, cli, unfinished, monkeypatch):
    completed = copy(workshop.trained(), "runs/completed")
    copy(unfinished, "runs/deeper/killed")
    running = copy(unfinished, "runs/running")
    with suppress(raylm.Diverged):
        raylm.pretrain(workshop.config(changes={"run.dir": "runs/diverged", "optim.lr": 1e3, "train.steps": 99}))

    seen_while_running = []

    def look_and_stop(monitor, event):
        if getattr(event, "record", {}).get("step") == 3:
            seen_while_running.extend(raylm.status("runs/stopped"))
            raylm.stop("runs/stopped")

    monkeypatch.setattr("raylm.drivers.monitor.Monitor.__call__", look_and_stop)
    with pytest.raises(raylm.Stopped):
        raylm.pretrain(workshop.config(changes={"run.dir": "runs/stopped", "train.steps": 100_000}))
    (live,) = seen_while_running
    assert (live["status"], live["step"], live["steps"]) == ("running", 3, 100_000)

    before = snapshot("runs")
    with locked(running.place):
        before |= snapshot("runs")
        rows = by_name(json.loads(cli("status", "--json").out))
        table = cli("status").out
        assert snapshot("runs") == before

    assert {name: row["status"] for name, row in rows.items()} == {
        "completed": "completed",
        "killed": "crashed",
        "diverged": "diverged",
        "running": "running",
        "stopped": "stopped",
    }
    assert rows["completed"]["path"] == completed.path
    assert (rows["completed"]["step"], rows["completed"]["steps"]) == (12, 12)
    assert rows["completed"]["loss"] == column(completed)[-1]
    assert rows["completed"]["val_loss"] == completed.report["val"]["loss"]
    assert rows["killed"]["step"] == 5  # The log ends at step 4, but there is a later checkpoint.
    assert [name for name, row in rows.items() if row["seconds_left"]] == ["running"]
    assert "deeper/killed: Its process was killed" in table
    assert "12/12" in table


def test_the_time_left_follows_the_recent_steps_of_a_long_log(unfinished):
    run = copy(unfinished, "run")
    run.attempt.begin([], steps=30_000)
    lines = []
    for step in range(1, 20_001):
        seconds = {"perf/seconds/steps": 900 + step / 2, "perf/seconds/saving": step / 4, "perf/seconds/restarts": step}
        lines.append(json.dumps({"step": step, "train/loss": 1 / step, "perf/train_seconds": 1.0} | seconds))
    lines[18_000] = json.dumps(json.loads(lines[18_000]) | {"val/loss": 2.5})
    Path("run/metrics.jsonl").write_text("\n".join(lines) + '\n{"step": 20001, "train/lo')

    with locked(run.place):
        (row,) = raylm.status(run)

    assert (row["step"], row["loss"], row["val_loss"]) == (20_000, 1 / 20_000, 2.5)
    assert row["seconds_left"] == pytest.approx(10_000 * 0.75)


def test_what_the_first_release_stored():
    rows = by_name(raylm.status(STORED))
    assert [rows["gpt"][key] for key in ("status", "step", "steps")] == ["stopped", 4, 6]
    assert rows["gpt"]["loss"] == pytest.approx(3.39127)
    assert [rows["sweep"][key] for key in ("kind", "status", "trials_done")] == ["sweep", "completed", 1]
    assert [rows["trial-000"][key] for key in ("kind", "status", "step")] == ["trial", "completed", 6]


@pytest.mark.parametrize("length", [{"train.tokens": 2000}, {"train.epochs": 1.5}])
def test_a_length_that_was_not_recorded_follows_from_the_log(workshop, length):
    run = workshop.train(changes={"train.steps": None} | length, stop_at=2)
    steps = run.state().steps
    Path(run.path, "attempt.json").unlink()
    assert raylm.status(run)[0]["steps"] == steps > 2


def test_a_running_sweep(unfinished):
    shutil.copytree(STORED / "sweep", "sweep")
    record = json.loads(Path("sweep/sweep.json").read_text())
    for number, status in enumerate(["stopped", "failed", "unfinished"], start=1):
        changes = {"name": f"trial-00{number}", "point": number, "status": status, "reason": "No memory."}
        record["trials"].append(record["trials"][0] | changes)
        running = copy(unfinished, f"sweep/trial-00{number}")
    Path("sweep/sweep.json").write_text(json.dumps(record))
    Run(Place.of("sweep")).attempt.begin([], trials=8)

    with locked(Place.of("sweep")), locked(running.place):
        sweep, *trials = raylm.status("sweep")

    assert (sweep["status"], sweep["trials_done"], sweep["trials"]) == ("running", 3, 8)
    assert [trial["status"] for trial in trials] == ["completed", "stopped", "crashed", "running"]
    assert "stopped it early" in trials[1]["reason"]
    assert trials[2]["reason"] == "No memory."
    assert sweep["seconds_left"] > trials[3]["seconds_left"] > 0


@pytest.mark.parametrize("name", ["run.json", "report.json", "attempt.json", "metrics.jsonl"])
@pytest.mark.parametrize("content", [b"", b'{"format": "raylm run"', b"[1]", b'{"step": "\xff"}', b'{"step": []}'])
def test_a_damaged_run_is_one_row(workshop, cli, name, content):
    for folder in ("runs/bad", "runs/good"):
        shutil.copytree(workshop.trained().path, folder, ignore=shutil.ignore_patterns("checkpoints", "best", "final"))
    Path("runs/bad", name).write_bytes(content)

    result = cli("status")

    bad, good = raylm.status()
    assert result.status == 0
    assert good["status"] == "completed"
    assert bad["status"] in (["unreadable"] if name in ("run.json", "report.json") else ["unreadable", "completed"])


def test_a_damaged_sweep_still_shows_its_trials():
    shutil.copytree(STORED / "sweep", "sweep")
    Path("sweep/sweep.json").write_text("{")
    assert [row["status"] for row in raylm.status(".")] == ["unreadable", "completed"]


def test_folders_without_runs(cli):
    assert json.loads(cli("status", "--json").out) == []
    assert "There is no run or sweep" in cli("status").err
    assert cli("status", "nowhere").status == 2
    Path("run.json").write_text("{}")  # Another program's.
    assert raylm.status(".") == []
    assert "is a file" in cli("status", "run.json").err

    with locked(Place.of("runs/new")):
        assert [row["status"] for row in raylm.status()] == ["running"]
    assert raylm.status() == []


def test_runs_in_an_object_store(workshop, s3):
    remote = Place.of(s3("status"))
    for name, run in (("a", workshop.trained().path), ("b/sweep", STORED / "sweep")):
        for file in Path(run).rglob("*.json*"):
            Place.of(file).copy_to(remote / name / file.relative_to(run).as_posix())

    rows = raylm.status(str(remote))

    local_rows = raylm.status(workshop.trained(), STORED / "sweep")
    differing = {"path": None, "updated": None}
    assert [row | differing for row in rows] == [row | differing for row in local_rows]
    assert rows[0]["path"] == str(remote / "a")


def test_watch_prints_each_change_and_ends_with_the_run(workshop, cli, unfinished, monkeypatch):
    copy(unfinished, "run")
    changes = iter([lambda: None, lambda: shutil.copy(workshop.trained().report_file.path, "run")])
    monkeypatch.setattr(watch.time, "sleep", lambda seconds: next(changes)())

    result = cli("status", "run", "--watch", "--json")

    assert result.status == 0
    assert [json.loads(line)[0]["status"] for line in result.out.splitlines()] == ["crashed", "completed"]


def test_a_small_screen_keeps_the_running_runs(unfinished):
    runs = [copy(unfinished, f"runs/run-{number}") for number in range(9)]
    with locked(runs[4].place):
        table = raylm.status()
    console = Console(width=200, record=True)
    console.print(table.for_terminal(height=7))

    text = console.export_text()
    assert "run-4" in text
    assert "Not shown: 6 rows" in text


def test_a_runs_name_stays_text(cli, unfinished):
    copy(unfinished, "runs/<b>[red]\x1b[2J")
    assert r"<b>[red]\x1b[2J" in cli("status").out
    assert r"&lt;b&gt;[red]\x1b[2J" in raylm.status()._repr_html_()


def test_status_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "raylm", "status", STORED]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "trial-000" in result.stdout
    assert imported.isdisjoint({"torch", "ray", "pyarrow", "pandas", "numpy"})
