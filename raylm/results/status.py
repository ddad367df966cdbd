"""`raylm status`: what each run, sweep and comparison is doing.

It only reads, and only small files and the end of each log, so it is quick and cannot disturb a run.
"""

import math
import os
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from raylm.artifacts import checkpoints, comparison_folder
from raylm.artifacts.comparison_folder import ComparisonFolder
from raylm.artifacts.leaks import LEAK_KEY, describe_leak
from raylm.artifacts.run import RECORD, Run
from raylm.artifacts.sweep_folder import SweepFolder, Trial
from raylm.errors import UserError
from raylm.results import run_folders
from raylm.results.log_tail import LogTail, Record
from raylm.results.run_folders import DAMAGE, RunFolder
from raylm.storage import Place

UNREADABLE = "unreadable"
NEED_A_NOTE = ("crashed", "diverged", UNREADABLE)  # The statuses whose reason is always shown.
STARTING = "It is starting."
STOPPED_EARLY = "The sweep stopped it early, since other trials scored better."
_TIMES_THAT_RECUR = ("steps", "data", "evaluation", "saving")  # The time left does not count on further restarts.


@dataclass(frozen=True)
class StatusRow:
    """The names of these fields are the keys in JSON. What is not known is None."""

    path: str
    kind: str  # "run", "sweep", "comparison" or "trial".
    status: str  # One of `attempt.Status`, or `UNREADABLE`.
    step: int | None = None
    steps: int | None = None
    loss: float | None = None  # The latest training loss.
    val_loss: float | None = None  # On the whole split once the run has completed, and on a part before that.
    tokens_per_s: float | None = None
    train_seconds: float | None = None
    seconds_left: float | None = None  # Only while it is running.
    updated: str | None = None  # When the log was last written, in ISO format.
    reason: str = ""
    warnings: list[str] = field(default_factory=list)
    leak: str | None = None  # What the model sees that it must not. Its losses are then not valid.
    trials_done: int | None = None  # Only a sweep and a comparison have these two.
    trials: int | None = None


def read_status(folders: Sequence[RunFolder]) -> list[StatusRow]:
    """Return a row for each folder. A sweep's row is followed by one for each trial that has started."""
    is_local = all(folder.place.is_local for folder in folders)
    return [row for rows in run_folders.map_quickly(_rows_of, folders, is_local) for row in rows]


def _rows_of(folder: RunFolder) -> list[StatusRow]:
    if folder.kind == "run":
        return [run_status(Run(folder.place))]
    try:
        return _sweep_rows(folder.place) if folder.kind == "sweep" else _comparison_rows(folder.place)
    except DAMAGE as error:
        sweep_row = StatusRow(str(folder.place), folder.kind, UNREADABLE, reason=run_folders.describe_damage(error))
        return [sweep_row, *(replace(run_status(run), kind="trial") for run in runs_in(folder.place))]


def runs_in(sweep: Place) -> list[Run]:
    """Return a sweep's runs without the help of its sweep.json."""
    subfolders = [sweep / name for name in run_folders.list_folder(sweep).folders]
    return [Run(place) for place in subfolders if (place / RECORD).exists()]


def run_status(run: Run, trial: Trial | comparison_folder.Trial | None = None) -> StatusRow:
    """Return a run's row. If the run is a sweep's `trial`, that knows better why it ended."""
    try:
        row = _run_row(run)
    except DAMAGE as error:
        row = StatusRow(run.path, "run", UNREADABLE, reason=run_folders.describe_damage(error))
    if trial is None:
        return row

    row = replace(row, kind="trial")
    if row.status in ("stopped", "crashed") and trial.status == "stopped":
        return replace(row, status="stopped", reason=STOPPED_EARLY)
    if row.status in ("stopped", "crashed") and trial.status == "failed":
        return replace(row, status="crashed", reason=trial.reason)
    return row


def _run_row(run: Run) -> StatusRow:
    state = run.state()
    record = run.record()
    if record is None and state.status == "running":
        return StatusRow(run.path, "run", "running", reason=STARTING)
    if record is None:
        raise UserError(f"{run.place / RECORD} is missing, or raylm did not write it.")

    tail = LogTail(run.metrics_file)
    latest = tail.last_with("step")
    row = StatusRow(
        path=run.path,
        kind="run",
        status=state.status,
        step=int(latest.get("step", 0)),
        steps=state.steps or _length_from_log(record["identity"], latest),
        loss=_number(tail.last_with("train/loss"), "train/loss"),
        val_loss=_number(tail.last_with("val/loss"), "val/loss"),
        tokens_per_s=_number(latest, "perf/tokens_per_s"),
        train_seconds=_number(latest, "perf/train_seconds"),
        updated=_modified(run.metrics_file) or state.started,
        reason=state.reason,
    )
    if state.status == "completed":
        return _with_report(row, run.report)

    # A run that is asked to stop saves a checkpoint at once, which may be later than its last record.
    step = max(row.step or 0, _last_checkpoint_step(run))
    seconds_left = None
    if state.status == "running" and row.steps and row.train_seconds:
        earliest = tail.first_with("perf/train_seconds")
        seconds_left = _seconds_per_step(earliest, latest) * max(0, row.steps - step)
    leak = run.leak
    warnings = [describe_leak(leak)] if leak else []
    return replace(row, step=step, seconds_left=seconds_left, leak=leak, warnings=warnings)


def _length_from_log(identity: Record, latest: Record) -> int | None:
    """Return the steps of a run from the first release, which did not record them, by extrapolating its log."""
    if identity.get("train.steps"):
        return identity["train.steps"]
    if identity.get("train.tokens"):
        total, done = identity["train.tokens"], latest.get("tokens")
    else:
        total, done = identity.get("train.epochs", 1), latest.get("train/epochs")
    # The rounding is that of `TrainSettings.step_count`.
    return math.ceil(round(total * latest["step"] / done, 9)) if done else None


def _with_report(row: StatusRow, report: Record) -> StatusRow:
    if not report:
        raise UserError(f"{row.path} has completed, but its report.json is missing. The same command writes it again.")
    return replace(
        row,
        step=int(report["steps"]),
        steps=int(report["steps"]),
        val_loss=_number(report["val"], "loss") if report["val"] else row.val_loss,
        tokens_per_s=_number(report, "tokens_per_s"),
        warnings=report.get("warnings", []),
        leak=report.get(LEAK_KEY),
    )


def _number(record: Record, key: str) -> float | None:
    value = record.get(key)
    return float(value) if value is not None and math.isfinite(value) else None


def _seconds_per_step(earliest: Record, latest: Record) -> float:
    """Return the recent time per step, with evaluating and saving. A difference leaves out the slow first step."""

    def seconds(record: Record) -> float:
        total = sum(record.get(f"perf/seconds/{kind}", 0.0) for kind in _TIMES_THAT_RECUR)
        return total or record["perf/train_seconds"]  # The first release logged only the latter.

    if earliest["step"] == latest["step"]:
        return seconds(latest) / latest["step"]
    return (seconds(latest) - seconds(earliest)) / (latest["step"] - earliest["step"])


def _last_checkpoint_step(run: Run) -> int:
    folder = run.checkpoints.folder
    matches = [re.fullmatch(r"step-(\d+)", name) for name in run_folders.list_folder(folder).folders]
    steps = sorted((int(match[1]) for match in matches if match), reverse=True)
    return next((step for step in steps if (run.checkpoints.of(step).place / checkpoints.MANIFEST).exists()), 0)


def _modified(file: Place) -> str | None:
    if file.is_local:
        seconds = os.path.getmtime(file.path) if file.exists() else None
    else:
        nanoseconds = file.info().mtime_ns
        seconds = nanoseconds / 1e9 if nanoseconds else None
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _sweep_rows(place: Place) -> list[StatusRow]:
    sweep = SweepFolder.at(place)
    if sweep is None:
        raise UserError(f"{place} was deleted while it was being read.")
    state = sweep.state()

    folders = run_folders.list_folder(place).folders
    started = [trial for trial in sweep.trials if trial.name in folders]
    trial_rows = run_folders.map_quickly(lambda trial: run_status(sweep.run(trial), trial), started, place.is_local)
    rows_by_name = {trial.name: row for trial, row in zip(started, trial_rows, strict=True)}
    running = [row for row in trial_rows if row.status == "running"]
    ended = [trial for trial in sweep.trials if trial.status != "unfinished"]
    best = sweep.best()
    best_row = rows_by_name.get(best.name) if best else None

    trials = state.trials or (len(sweep.trials) if state.status == "completed" else None)
    seconds_left = None
    if trials and running:
        ended_rows = [rows_by_name[trial.name] for trial in ended if trial.name in rows_by_name]
        seconds_left = _sweep_seconds_left(running, ended_rows, waiting=max(0, trials - len(ended) - len(running)))
    sweep_row = StatusRow(
        path=str(place),
        kind="sweep",
        status=state.status,
        loss=best_row.loss if best_row else None,
        val_loss=best_row.val_loss if best_row else None,
        leak=best_row.leak if best_row else None,
        tokens_per_s=sum(row.tokens_per_s or 0.0 for row in running) or None,
        seconds_left=seconds_left,
        updated=max((row.updated for row in trial_rows if row.updated), default=state.started),
        reason=state.reason,
        trials_done=len(ended),
        trials=trials,
    )
    return [sweep_row, *trial_rows]


def _comparison_rows(place: Place) -> list[StatusRow]:
    """Only the trials of the latest command are listed. The folder may hold others, as of an edited model."""
    comparison = ComparisonFolder.at(place)
    if comparison is None:
        raise UserError(f"{place / comparison_folder.RECORD} is missing, or raylm did not write it.")
    state = comparison.state()

    folders = run_folders.list_folder(place).folders
    started = [trial for trial in comparison.trials if trial.name in folders]
    rows = run_folders.map_quickly(lambda trial: run_status(comparison.run(trial), trial), started, place.is_local)
    comparison_row = StatusRow(
        path=str(place),
        kind="comparison",
        status=state.status,
        tokens_per_s=sum(row.tokens_per_s or 0.0 for row in rows if row.status == "running") or None,
        updated=max((row.updated for row in rows if row.updated), default=state.started),
        reason=state.reason,
        trials_done=sum(trial.status != "unfinished" for trial in comparison.trials),
        trials=comparison.expected,
    )
    return [comparison_row, *rows]


def _sweep_seconds_left(running: list[StatusRow], ended: list[StatusRow], waiting: int) -> float | None:
    """Assume that each waiting trial takes as long as the others did on average, with as many side by side as now."""
    timed = [row for row in running if row.seconds_left is not None]
    if not timed:
        return None
    seconds_left = [row.seconds_left or 0.0 for row in timed]
    lengths = [(row.train_seconds or 0.0) + (row.seconds_left or 0.0) for row in [*timed, *ended]]
    return max(*seconds_left, (sum(seconds_left) + waiting * statistics.mean(lengths)) / len(running))
