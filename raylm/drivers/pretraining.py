"""Seeing one run through, from its settings to its report."""

import threading
from collections.abc import Callable
from contextlib import suppress

from raylm import terminal
from raylm.artifacts.job import Job
from raylm.artifacts.run import Run
from raylm.cluster.session import Cluster
from raylm.drivers.jobs import JobBuilder
from raylm.drivers.monitor import Monitor, data_facts, result_facts
from raylm.drivers.stopping import stop_requests
from raylm.drivers.tracker import tracking
from raylm.errors import Diverged, RaylmError, Stopped
from raylm.settings.config import Config
from raylm.storage import storage_root
from raylm.storage.lock import locked
from raylm.terminal import facts, say
from raylm.training.events import Listener

Train = Callable[[Job, Listener, threading.Event], bool]


def pretrain(config: Config, name: str) -> Run:
    draft = JobBuilder.of(config)
    draft.check()
    facts({"Output": config.run.dir or storage_root() / "runs"})
    with Cluster(config.cluster) as cluster:
        cluster.check()
        job = draft.job(name, draft.prepare(cluster.map))
        facts(data_facts(job.dataset))
        run = job.run
        run.check(job.identity)
        if run.is_completed:
            say(f"The run {run.path} is finished; there is nothing to train.")
        else:
            with locked(run.place), Monitor() as monitor:
                _announce(job)
                cluster.connect(log_to=run.place)
                with stop_requests(run.place) as stop:
                    train_to_end(job, cluster.train, monitor, stop)
    facts(result_facts(run, job.dataset.vocabulary.is_text), terminal.result_console)
    return run


def train_to_end(job: Job, train: Train, tell: Listener, stop: threading.Event) -> None:
    """Train to the end, or raise why not. The caller holds the run's lock."""
    job.run.open(job)
    with tracking(job, tell) as listener:
        try:
            finished = train(job, listener, stop)
        except Diverged as error:
            with suppress(RaylmError):
                job.run.report_file.write_json({"status": "diverged", "reason": str(error)})
            raise
    if not finished:
        saved = job.run.checkpoints.all()
        where = f"at step {saved[-1].step:,}, with a checkpoint" if saved else "before the first step"
        raise Stopped(f"Stopped {where}. The same command resumes {job.run.path}.")


def _announce(job: Job) -> None:
    if job.run.record():
        say(f"Resuming the run {job.run.path}")
        return
    say(f"Starting the run {job.run.path}")
    if nearest := job.run.nearest_sibling(job.identity):
        other, changed = nearest
        listed = "; ".join(changed[:4]) + f"; and {len(changed) - 4} more" * (len(changed) > 4)
        say(f"Against the nearest earlier run, {other.place.name}: {listed or 'nothing differs'}.")
