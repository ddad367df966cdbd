"""Turns a search space into trials, and the unfinished trials into jobs."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from raylm.artifacts.job import Job
from raylm.artifacts.run import DATA_KEY
from raylm.artifacts.sweep_folder import TASK_ITEMS_KEY, SweepFolder, Trial
from raylm.data.tasks import read_tasks
from raylm.drivers.jobs import JobBuilder
from raylm.drivers.sweep.datasets import Datasets
from raylm.drivers.sweep.trial import record_failure
from raylm.errors import UserError
from raylm.settings.config import Config
from raylm.settings.space import Point, Space, task_of
from raylm.storage.place import as_storage_error


class PendingPoint(NamedTuple):
    """The unfinished trials of one point, and a job for each."""

    trials: list[Trial]
    jobs: list[Job]


def sweep_identity(space: Space, datasets: Datasets) -> dict[str, Any]:
    """Return what a resumed sweep must keep: the settings that are not searched, the space and the data."""
    identity = {**settings_identity(space), DATA_KEY: datasets.first.identity}
    task = task_of(space.metric)
    if task:  # Scores on other items would not compare with those that the sweep has.
        identity[TASK_ITEMS_KEY] = read_tasks(space.base.eval).fingerprint(task)
    return identity


def settings_identity(space: Space) -> dict[str, Any]:
    """Return the part of a sweep's identity that is known before its data is prepared."""
    base_identity = JobBuilder.of(space.base).identity()
    fixed_settings = {key: value for key, value in base_identity.items() if key not in space.search}
    return {**fixed_settings, **space.definition()}


def trial_settings(config: Config) -> dict[str, Any]:
    """Return the settings in which a trial differs by default from a single run.

    Small trials get the most done side by side, with one thread each. The number of threads affects rounding, so it
    is saved in best.yaml, and training that recipe gives the same loss.
    """
    return {"cluster.threads": config.cluster.threads or 1}


def pending_points(
    space: Space, folder: SweepFolder, datasets: Datasets, on_trial_end: Callable[[Trial], None]
) -> Iterator[PendingPoint]:
    """Yield the points that have unfinished trials: first those that an earlier start left, then new ones.

    A new point is chosen only when it is asked for, so that Optuna can learn from the results up to then. A point whose
    values do not go together is not yielded; its trials end as "invalid", or as "failed" if the family raises.
    """
    points = folder.points()
    for number in range(max(space.size, len(points))):
        if number not in points:
            points[number] = _new_trials(space, folder, number)
            folder.trials += points[number]
            folder.save()

        trials = [trial for trial in points[number] if trial.status == "unfinished"]
        if not trials:
            continue

        try:
            jobs = [_build_job(space, folder, datasets, trial) for trial in trials]
        except Exception as error:  # Building a job runs the code of a user's own family.
            if as_storage_error(error):
                raise
            for trial in trials:
                if isinstance(error, UserError):
                    trial.status = "invalid"
                    trial.reason = str(error)
                else:
                    trial.status = "failed"
                    trial.reason = record_failure(folder.run(trial), error)
                on_trial_end(trial)
            continue
        for trial, job in zip(trials, jobs, strict=True):
            trial.lost_fraction = job.dataset.lost_fraction("validation")
        yield PendingPoint(trials, jobs)


def measure_lost_text(space: Space, folder: SweepFolder, datasets: Datasets) -> None:
    """Fill in `lost_fraction` for the trials that were scored before it was recorded."""
    for trial in folder.trials:
        if trial.lost_fraction is None and trial.score is not None:
            with suppress(UserError):  # Its values may no longer be valid.
                dataset = datasets.get_or_prepare(JobBuilder.of(space.config(trial.values)))
                trial.lost_fraction = dataset.lost_fraction("validation")


def _new_trials(space: Space, folder: SweepFolder, number: int) -> list[Trial]:
    values = _choose_point(space, folder, number)
    name = f"trial-{number:03}"
    if space.sweep.seeds == 1:
        return [Trial(name, point=number, values=values)]

    try:
        first_seed = space.config(values).train.seed  # The seed itself may be searched.
    except UserError:  # The point is invalid, but its trials still need names.
        first_seed = space.base.train.seed
    seeds = range(first_seed, first_seed + space.sweep.seeds)
    return [Trial(f"{name}-seed-{seed}", point=number, values=values, seed=seed) for seed in seeds]


def _choose_point(space: Space, folder: SweepFolder, number: int) -> Point:
    if space.sweep.method != "optuna":
        return space.point(number)
    from raylm.drivers.sweep.optuna_search import suggest  # Optuna is slow to import.

    return suggest(space, folder, number)


def _build_job(space: Space, folder: SweepFolder, datasets: Datasets, trial: Trial) -> Job:
    base = space.base
    settings = {**trial.values, **trial_settings(base), "run.dir": folder.run(trial).path}
    if trial.seed is not None:
        settings["train.seed"] = trial.seed
    if base.wandb.project:
        settings["wandb.group"] = base.wandb.group or folder.place.name
        settings["wandb.name"] = trial.name

    builder = JobBuilder.of(space.config(settings))
    return builder.job(trial.name, datasets.get_or_prepare(builder))
