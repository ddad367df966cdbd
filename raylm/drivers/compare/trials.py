"""Turns a trial of a comparison into a job, and reads its scores from its finished run."""

import itertools
import statistics
from dataclasses import replace
from typing import Any

from raylm.artifacts.checkpoints import Checkpoint
from raylm.artifacts.comparison_folder import ComparisonFolder, Trial
from raylm.artifacts.job import Job
from raylm.artifacts.run import Run
from raylm.data.tasks import Tasks
from raylm.drivers import continuing
from raylm.drivers.compare.entrants import Entrant
from raylm.drivers.compare.schedule import Schedule, Work
from raylm.drivers.sweep.trial import ERROR_FILE
from raylm.settings import recipe
from raylm.storage import digest
from raylm.terminal import plural

METRIC = "val/bits_per_byte"
UNTIMED_STEPS = 10  # The first steps of a timing trial compile the model and fill the caches.
TIMING_LR_SCALE = 0.01  # At this fraction of its rate, a timing trial cannot diverge.


def build_job(work: Work, schedule: Schedule) -> Job:
    """Return the trial's job. This also settles which trial it branches off, so the folder must be saved after it."""
    trial = work.trial
    entrant = work.cell.entrant
    folder = schedule.folder
    checkpoint = _settle_origin(work, schedule)

    settings = _settings_of(trial, entrant) | {"run.dir": folder.run(trial).path}
    if checkpoint:
        settings["train.resume_from"] = str(checkpoint.place)
    if entrant.config.wandb.project:
        settings["wandb.group"] = entrant.config.wandb.group or folder.place.name
        settings["wandb.name"] = trial.name

    # The entrant's builder is reused, because it holds the code that was tested. The user may be editing the file.
    builder = replace(entrant.builder, config=recipe.load(entrant.config, settings))
    if checkpoint:
        builder = replace(builder, origin=continuing.find_origin(builder.config))
    job = replace(builder.job(trial.name, entrant.dataset), is_tested_for_leaks=bool(builder.sources))

    if trial.role == "seed":
        return replace(job, final_splits=("test",))
    # The other trials never read the test split or the tasks, which therefore choose nothing.
    return replace(job, final_splits=(), tasks=Tasks())


def _settings_of(trial: Trial, entrant: Entrant) -> dict[str, Any]:
    config = entrant.config
    settings: dict[str, Any] = {
        "train.steps": trial.steps,
        "optim.lr": trial.lr,
        "train.seed": config.train.seed + trial.seed,
        "data.seed": config.data.seed + trial.seed,
    }
    if trial.role != "seed":
        settings |= {"eval.tasks": [], "eval.limit": None}
    if trial.role == "timing":
        settings |= {"train.log_every": 1, "optim.lr": trial.lr * TIMING_LR_SCALE, "optim.warmup": 0}
    return settings


def _settle_origin(work: Work, schedule: Schedule) -> Checkpoint | None:
    """Return the checkpoint of a shorter trial from which this one goes on, if there is one."""
    trial = work.trial
    folder = schedule.folder
    if folder.run(trial).record():
        # The origin is part of a run's identity, so a run that has begun keeps it.
        checkpoint = _before_decay(folder, trial.origin)
        if checkpoint or trial.origin is None:
            return checkpoint
        trial.name += "-again"  # The user has deleted its origin.

    for twin in schedule.shorter_twins(work):
        checkpoint = _before_decay(folder, twin.name) if twin.status == "completed" else None
        if checkpoint:
            trial.origin = twin.name
            return checkpoint
    trial.origin = None
    return None


def _before_decay(folder: ComparisonFolder, name: str | None) -> Checkpoint | None:
    checkpoint = Run(folder.place / name).checkpoints.before_decay() if name else None
    return checkpoint if checkpoint and not checkpoint.fault() else None


def reopen_for_new_tasks(schedule: Schedule) -> None:
    """Have the finished seeds scored on tasks that were added since. Without its report, a run trains no step again."""
    for trial, cell in schedule.work.values():
        items = _task_items(cell.entrant)
        if trial.role == "seed" and trial.status == "completed" and items not in (None, trial.task_items):
            trial.reopen()


def clear_outdated(work: Work, folder: ComparisonFolder) -> None:
    """Before a trial starts, remove the error of its last attempt, and any report with the scores of other tasks."""
    run = folder.run(work.trial)
    (run.place / ERROR_FILE).remove()
    items = _task_items(work.cell.entrant) if work.trial.role == "seed" else None
    if work.trial.task_items != items:
        run.report_file.remove()
        work.trial.task_items = items


def _task_items(entrant: Entrant) -> str | None:
    tasks = entrant.builder.tasks
    if not tasks:
        return None
    names = [*(file.name for file in tasks.files), *tasks.of_lm_eval]
    return digest({name: tasks.fingerprint(name) for name in names})


def read_scores(work: Work, folder: ComparisonFolder) -> None:
    """Fill in a trial that has completed. A candidate that averages its weights is scored by the average."""
    trial = work.trial
    config = work.cell.entrant.config
    run = folder.run(trial)
    report = run.report
    records = run.metrics

    if trial.role == "seed":
        scores = report["average"] if config.optim.average else report
        trial.score = scores["test"]["bits_per_byte"]
        trial.is_bound = bool(scores["test"].get("is_bound"))
        unigram_loss = scores["test"].get("unigram_loss")  # A user's family need not report it.
        trial.unigram_ratio = scores["test"]["loss"] / unigram_loss if unigram_loss else None
        trial.tasks = scores.get("tasks") or {}
    else:
        trial.score = records[-1].get(f"average/{METRIC}" if config.optim.average else METRIC)
        trial.is_bound = bool(records[-1].get("val/is_bound"))
    if trial.role == "timing":
        trial.seconds_per_step = statistics.median(_step_seconds(records)[UNTIMED_STEPS:])

    origin = Run(folder.place / trial.origin).checkpoints.before_decay() if trial.origin else None
    trial.seconds = report["train_seconds"]
    trial.own_seconds = trial.seconds - (origin.progress().train_seconds if origin else 0.0)
    trial.tokens = report["tokens"]
    trial.flops = report["flops"]
    trial.leak = run.leak
    trial.warnings = report.get("warnings", [])
    workers = plural(report["workers"], "worker")
    trial.hardware = f"{report['device']}, {workers} of {plural(config.cluster.threads or 1, 'thread')}"


def _step_seconds(records: list[dict[str, Any]]) -> list[float]:
    totals = [record["perf/train_seconds"] for record in records if "perf/train_seconds" in record]
    return [after - before for before, after in itertools.pairwise([0.0, *totals])]
