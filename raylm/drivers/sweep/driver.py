"""Runs a whole sweep: prepares its data, opens or resumes its folder, runs its trials, and shows the best."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from raylm.artifacts.cache_users import note_user
from raylm.artifacts.sweep_folder import (
    SweepFolder,
    Trial,
)
from raylm.cluster.session import Cluster
from raylm.drivers.jobs import JobBuilder
from raylm.drivers.stopping import locked_until_stopped
from raylm.drivers.sweep import display
from raylm.drivers.sweep.as_begun import prepare_datasets
from raylm.drivers.sweep.datasets import Datasets
from raylm.drivers.sweep.metric_names import check_metric, is_known, names_in_sweep
from raylm.drivers.sweep.points import PendingPoint, measure_lost_text, pending_points, sweep_identity, trial_settings
from raylm.drivers.trackers import mlflow_store
from raylm.drivers.trackers.tracking import check_installed
from raylm.errors import Stopped
from raylm.settings import recipe
from raylm.settings.config import seconds_in
from raylm.settings.idle import warn_of_idle
from raylm.settings.space import Space
from raylm.storage import Place, digest, storage_root
from raylm.terminal import facts, plural, say
from raylm.training.tasks.suite import check_tasks

_DIGEST_CHARACTERS = 8  # How much of the identity's hash goes into a default folder name.


def sweep(space: Space) -> SweepFolder:
    """Run the trials that have not ended yet. Raise `Stopped` if asked to stop, or `RaylmError` if none completes."""
    base = recipe.load(space.base, trial_settings(space.base))
    warn_of_idle(base, given=[*space.changes, *space.search], searched=space.search)
    check_tasks(base.eval)
    if JobBuilder.of(base).sources:
        # Find mistakes in the user's own family now. `run.dir` is left out because it names a sweep, not a run.
        JobBuilder.of(recipe.load(base, {"run.dir": None})).check()
    check_metric(space)
    check_installed(base)
    if base.run.dir:
        SweepFolder.check(Place.of(base.run.dir))
    facts({"Output": base.run.dir or storage_root() / "runs"})

    with Cluster(base.cluster, needs_ray=True) as cluster:
        cluster.check()
        datasets = prepare_datasets(space, cluster.map)
        space = datasets.with_comparable_metric(space)
        check_metric(space, datasets.first)

        identity = sweep_identity(space, datasets)
        default_name = f"sweep-{space.name}-{digest(identity)[:_DIGEST_CHARACTERS]}"
        place = Place.of(base.run.dir or str(storage_root() / "runs" / default_name))
        SweepFolder.check(place)
        note_user(place, datasets.places)

        stop = threading.Event()
        with locked_until_stopped(place, stop) as fence:
            folder = SweepFolder.open(place, identity, metric=space.metric, sign=space.sign)
            folder.attempt.begin(datasets.paths, trials=max(space.size, len(folder.points())) * space.sweep.seeds)
            with folder.attempt.recording_end(fence), fence.guarding():
                display.announce_start(space, folder)
                measure_lost_text(space, folder, datasets)
                why_unfinished = _run_trials(space, folder, datasets, cluster, stop)
                if why_unfinished:
                    folder.attempt.end(fence, "stopped", why_unfinished)
                    say(why_unfinished)
                display.show_summary(folder)
    return folder


def _run_trials(
    space: Space, folder: SweepFolder, datasets: Datasets, cluster: Cluster, stop: threading.Event
) -> str | None:
    """Return None if all trials have ended, and otherwise the reason why not."""
    points = pending_points(space, folder, datasets, partial(_save_and_announce, folder))
    first_point = next(points, None)
    if first_point is None:  # Nothing is left to train, so Ray need not start.
        folder.save()
        return None

    if not stop.is_set():
        cluster.connect(log_to=folder.place)
    with _time_budget(space.sweep.time) as out_of_time:
        if not stop.is_set():
            all_points = itertools.chain([first_point], points)
            _tune(space, folder, all_points, cluster, lambda: stop.is_set() or out_of_time.is_set())

    if stop.is_set():
        raise Stopped(f"Stopped. The same command resumes {folder.place}.")
    if out_of_time.is_set():
        return f"The budget of {space.sweep.time} is spent. The same command would go on."
    unfinished = [trial.name for trial in folder.trials if trial.status == "unfinished"]
    return f"Asked to stop: {', '.join(unfinished)}. The same command would go on." if unfinished else None


def _tune(
    space: Space,
    folder: SweepFolder,
    points: Iterator[PendingPoint],
    cluster: Cluster,
    is_asked_to_stop: Callable[[], bool],
) -> None:
    # These two import Ray Tune.
    from raylm.cluster import tuning
    from raylm.drivers.sweep.search import SweepSearch

    resources = cluster.worker_resources
    concurrency = min(resources.runs_at_once(space.sweep.concurrency), space.size)
    say(f"Trying {plural(space.size, 'point')}, {concurrency} at a time.")
    if resources.capacity_now is not None and not space.sweep.concurrency and concurrency < space.size:
        say("raylm does not know how far this cluster can grow. Set sweep.concurrency to try more points at a time.")

    variables = mlflow_store.environment_for_trials() if "mlflow" in space.base.run.trackers else {}
    search = SweepSearch(
        points,
        folder,
        space.sweep,
        train=cluster.train_function(),
        on_trial_end=partial(_save_and_announce, folder),
        is_asked_to_stop=is_asked_to_stop,
        variables=variables,
        may_be_misspelt=not is_known(space.metric, names_in_sweep(space)),
    )
    try:
        with display.live_table(folder):
            tuning.tune(search, cluster, concurrency=concurrency, scratch=folder.place.new_draft())
    finally:
        folder.save()
    if search.error:
        raise search.error


@contextmanager
def _time_budget(budget: str | None) -> Iterator[threading.Event]:
    """Yield an event that is set once a time such as "2h" has passed. Without a budget, it is never set."""
    is_spent = threading.Event()
    if not budget:
        yield is_spent
        return

    timer = threading.Timer(seconds_in(budget), is_spent.set)
    timer.start()
    try:
        yield is_spent
    finally:
        timer.cancel()


def _save_and_announce(folder: SweepFolder, trial: Trial) -> None:
    folder.save()
    display.announce_end(folder, trial)
