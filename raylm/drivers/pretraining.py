"""`raylm pretrain`: check the settings, prepare the data, lock the run folder, train, and print the result."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import yaml

from raylm import terminal
from raylm.artifacts.cache_users import note_user
from raylm.artifacts.job import Job
from raylm.artifacts.run import Run
from raylm.cluster.session import Cluster
from raylm.data.build.early_check import check_examples
from raylm.drivers.jobs import JobBuilder
from raylm.drivers.monitor import Monitor, data_facts, result_facts
from raylm.drivers.stopping import locked_until_stopped
from raylm.drivers.trackers.tracking import check_installed, tracking
from raylm.errors import Diverged, RaylmError, Stopped
from raylm.settings.config import Config
from raylm.settings.section import flatten
from raylm.storage import storage_root
from raylm.storage.lock import Fence
from raylm.terminal import command, facts, say, warn
from raylm.training.events import Listener
from raylm.training.tasks.suite import check_tasks

# Runs the training loop, here or on Ray workers. It returns True at the run's end, and False after a stop request.
Train = Callable[[Job, Listener, threading.Event], bool]

MAX_LISTED_DIFFERENCES = 4  # A run that differs in more is not one that the user meant to resume.


def pretrain(config: Config, name: str) -> Run:
    """Start the run that these settings describe, or resume it. `name` is the recipe's."""
    check_installed(config)
    check_tasks(config.eval)
    if config.train.init_from:  # Finding that model may download it.
        check_examples(config.data)
    builder = JobBuilder.of(config)
    builder.check()
    facts({"Output": config.run.dir or storage_root() / "runs"})

    with Cluster(config.cluster) as cluster:
        cluster.check()
        dataset = builder.prepare(cluster.map, name)
        job = builder.job(name, dataset)
        facts(data_facts(dataset))

        run = job.run
        run.check(job.identity)
        note_user(run.place, [dataset.place, *([job.origin.place] if job.origin else [])])
        if run.is_completed:
            say(f"The run {run.path} is finished; there is nothing to train.")
            if config.train.profile:
                warn("train.profile has no step to trace in a finished run. Choose another run.dir.")
            if config.run.trackers:
                warn("run.trackers has nothing to log in a finished run.")
            _warn_of_unscored_tasks(job)
        else:
            stop = threading.Event()
            with locked_until_stopped(run.place, stop) as fence, Monitor() as monitor:
                _announce(job)
                train_to_end(job, fence, partial(_connect_and_train, cluster), monitor, stop)

    facts(result_facts(run, dataset), terminal.result_console)
    return run


def _warn_of_unscored_tasks(job: Job) -> None:
    """A finished run scores nothing more, and its summary shows the scores that it ended with."""
    stored = flatten(yaml.safe_load(job.run.config_file.read()))
    settings = job.config.eval
    if settings.tasks and (stored.get("eval.tasks"), stored.get("eval.limit")) != (settings.tasks, settings.limit):
        limit = [f"eval.limit={settings.limit}"] if settings.limit else []
        evaluate = command("evaluate", job.run.final, f"eval.tasks={json.dumps(settings.tasks)}", *limit)
        warn(f"eval.tasks are not scored in a finished run. Score them with: {evaluate}")


def _connect_and_train(cluster: Cluster, job: Job, listener: Listener, stop: threading.Event) -> bool:
    """Ray starts only once the folder is a run, so an interruption leaves nothing that the command would refuse."""
    if stop.is_set():
        return False
    cluster.connect(log_to=job.run.place)
    return cluster.train(job, listener, stop)


def train_to_end(job: Job, fence: Fence, train: Train, listener: Listener, stop: threading.Event) -> None:
    """Train to the run's last step, or raise `Stopped` or `Diverged`. `fence` is that of the run folder's lock."""
    job = replace(job, fence=fence, started_at=time.time())
    job.run.open(job)
    # The attempt's end is recorded first, since a tracker may take long to close.
    with tracking(job, listener) as tracked_listener, job.run.attempt.recording_end(fence):
        _train(job, train, tracked_listener, stop)


def _train(job: Job, train: Train, listener: Listener, stop: threading.Event) -> None:
    try:
        finished = train(job, listener, stop)
    except Diverged as error:
        with suppress(RaylmError):  # A storage error must not hide the divergence.
            job.run.report_file.write_json({"status": "diverged", "reason": str(error)})
        raise
    if not finished:
        checkpoints = [checkpoint for checkpoint in job.run.checkpoints.all() if checkpoint.manifest()]
        where = f"at step {checkpoints[-1].step:,}, with a checkpoint" if checkpoints else "before the first step"
        raise Stopped(f"Stopped {where}. The same command resumes {job.run.path}.")


def _announce(job: Job) -> None:
    """Say whether the run is new. If it is, say how it differs from an earlier one that the user may have meant."""
    if job.run.record():
        say(f"Resuming the run {job.run.path}")
        return
    say(f"Starting the run {job.run.path}")

    nearest = job.run.nearest_sibling(job.identity)
    if nearest is None:
        return
    sibling, changes = nearest
    if len(changes) <= MAX_LISTED_DIFFERENCES:
        say(f"Against the nearest earlier run, {sibling.place.name}: {'; '.join(changes) or 'nothing differs'}.")
