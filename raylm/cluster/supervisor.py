"""Keeps a run going on Ray Train: starts its workers, passes on their events, and restarts them when needed.

Each group of workers is one attempt. An attempt ends when the run finishes, the user stops it, a worker dies, or the
cluster grows or shrinks. The next attempt resumes from the newest checkpoint, with as many workers as then fit.
"""

import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
import ray.train
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raylm.artifacts.job import Job
from raylm.cluster import internals
from raylm.cluster.mailbox import LoopEnded, WorkerArrived, WorkerFailed, start_mailbox
from raylm.cluster.resources import Reservations, WorkerResources
from raylm.cluster.trainer import build_trainer, refusal_to_start
from raylm.cluster.worker import fetch_shards, run_worker
from raylm.errors import RaylmError
from raylm.settings.config import seconds_in
from raylm.terminal import plural
from raylm.training.events import Listener, Notice, Saved, Started, Stepped, WorkersPlaced

STOP_POLL_SECONDS = 0.1  # How soon a request to stop is passed on to the workers.
CLUSTER_POLL_SECONDS = 1.0  # How often to ask Ray whether nodes have come or are about to go.
GROWTH_DELAY_SECONDS = 5.0  # Nodes tend to arrive together, and each change of size costs a restart.
CAUSE_CHARACTERS = 300  # Ray's errors hold whole tracebacks, and the end of one says the most.
_FIT_ENDED = None  # The last message in the mailbox. The driver posts it when `trainer.fit` is over.


@dataclass
class AttemptResult:
    """What is known about how one group of workers ended."""

    finished: bool = False  # The run reached its last step.
    exited_cleanly: bool = False  # The loop returned, or the workers were asked to stop. Neither is a failure.
    saved_checkpoint: bool = False
    fatal_error: Exception | None = None  # An error that a restart would only repeat.
    cause: str = ""  # Ray's account of why the workers ended.


def supervise(job: Job, on_event: Listener, stop: threading.Event, resources: WorkerResources) -> bool:
    """Train on Ray Train workers. Return True when the run has reached its end, or False if `stop` was set first."""
    resources = resources.without_idle_workers(job, notify=lambda text: on_event(Notice(text, is_warning=True)))
    max_failures = job.config.cluster.max_failures
    failures = 0  # Counted since the last checkpoint, so that a long run survives any number of rare failures.

    while not stop.is_set():
        if resources.is_private:
            workers = resources.max_workers
        else:
            workers = resources.wait_for_room(lambda text: on_event(Notice(text)), stop)
        if workers == 0:
            break

        # A list that names a missing checkpoint would keep Ray Train from starting. Writing it also waits out an outage
        # of the store, which Ray Train would not.
        if job.fence:
            job.fence.check()
        job.run.checkpoints.write_ray_index()
        attempt = _Attempt(job, resources, workers=min(workers, resources.capacity), on_event=on_event, stop=stop)
        result = attempt.run()
        if result.fatal_error:
            raise result.fatal_error
        if result.finished or job.run.is_completed:
            return True

        if result.saved_checkpoint:
            failures = 0
        if result.exited_cleanly:
            continue

        failures += 1
        if failures > max_failures:
            raise RaylmError(
                f"The workers died {plural(failures, 'time')} without reaching a new checkpoint "
                f"(cluster.max_failures={max_failures}). The same command tries again. The last cause: {result.cause}"
            )
        on_event(Notice(f"Restarting from the newest checkpoint: {result.cause}", is_warning=True))
    return False


class _Attempt:
    """One group of workers, from its start to its end."""

    def __init__(
        self, job: Job, resources: WorkerResources, *, workers: int, on_event: Listener, stop: threading.Event
    ) -> None:
        self.job = job
        self.resources = resources
        self.workers = workers
        self.on_event = on_event
        self.stop = stop

        self.result = AttemptResult()
        self.node_ids: set[str] = set()  # The nodes that hold these workers.
        self.extra_room: Reservations | None = None  # For the workers that an elastic run could still add.
        self.extra_room_since: float | None = None
        self.fetching: dict[Any, Any] = {}  # For each granted reservation, the task that fills its node's cache.
        self.step = 0
        self.cluster_checked_at = time.monotonic()
        self.cleanup = ExitStack()

    def run(self) -> AttemptResult:
        with self.cleanup:
            mailbox = start_mailbox()
            self.cleanup.callback(ray.kill, mailbox)
            fit = self._fit_in_background(mailbox)
            fit.add_done_callback(lambda _: mailbox.post.remote(_FIT_ENDED))
            self._watch(mailbox)
            self.result.cause = describe_cause(fit.exception())
            self.result.fatal_error = self.result.fatal_error or refusal_to_start(fit.exception())
        return self.result

    def _fit_in_background(self, mailbox: Any) -> Future[Any]:
        """Call `trainer.fit` in a daemon thread.

        On the main thread, `fit` would take over Ctrl-C and abort the workers without a checkpoint. The thread is a
        daemon so that a second Ctrl-C can end the process.
        """
        folder = self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="raylm-"))
        trainer = build_trainer(
            partial(run_worker, _with_threads(self.job, self.resources.threads), mailbox),
            self.resources,
            workers=self.workers,
            run_folder=self.job.run.place,
            local_folder=folder,
            timeout=seconds_in(self.job.config.cluster.timeout),
        )
        future: Future[Any] = Future()

        def fit() -> None:
            try:
                future.set_result(trainer.fit())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=fit, daemon=True).start()
        return future

    def _watch(self, mailbox: Any) -> None:
        """Handle the workers' messages until `fit` is over, and ask the workers to stop when there is a reason."""
        asked_to_stop = False
        next_messages = mailbox.take.remote()
        while True:
            arrived, _ = ray.wait([next_messages], timeout=STOP_POLL_SECONDS)
            if arrived:
                for message in ray.get(next_messages):
                    if message is _FIT_ENDED:
                        return
                    self._handle(message)
                next_messages = mailbox.take.remote()

            if not asked_to_stop and (self.stop.is_set() or self._should_resize()):
                asked_to_stop = True
                self.result.exited_cleanly = True
                mailbox.ask_to_stop.remote()

    def _handle(self, message: Any) -> None:
        match message:
            case WorkerArrived(node_id, placement_group_id):
                self.node_ids.add(node_id)
                self.on_event(WorkersPlaced(placement_group_id))
            case LoopEnded(finished):
                self.result.finished = finished
                self.result.exited_cleanly = True
            case WorkerFailed(error):
                self.result.fatal_error = self.result.fatal_error or error
            case Saved():
                self.result.saved_checkpoint = True
                self.on_event(message)
            case Started(step):
                self.step = step
                self._ask_for_extra_room()
                self.on_event(message)
            case Stepped(step):
                self.step = step
                self.on_event(message)
            case _:
                self.on_event(message)

    def _ask_for_extra_room(self) -> None:
        """Reserve room for the workers that are missing from `max_workers`.

        This waits until training has started, because an earlier reservation could take the workers' own places.
        """
        if self.resources.is_private or self.extra_room is not None:
            return
        missing = self.resources.max_workers - self.workers
        self.extra_room = self.cleanup.enter_context(Reservations(missing, self.resources.per_worker))

    def _should_resize(self) -> bool:
        """Return whether a change in the cluster calls for a restart, and tell the user if it does."""
        now = time.monotonic()
        if self.resources.is_private or now - self.cluster_checked_at <= CLUSTER_POLL_SECONDS:
            return False
        self.cluster_checked_at = now

        if not self.node_ids.isdisjoint(internals.draining_nodes()):
            self.on_event(Notice("A node of this run is being taken away. Saving, then going on without it."))
            return True

        extra_workers = self._count_ready_workers()
        if extra_workers == 0:
            return False
        if self.extra_room_since is None:
            self.extra_room_since = now
        has_room_for_all = self.workers + extra_workers == self.resources.max_workers
        if has_room_for_all or now - self.extra_room_since > GROWTH_DELAY_SECONDS:
            self.on_event(Notice(f"There is room for {plural(extra_workers, 'more worker')}. Saving, then growing."))
            return True
        return False

    def _count_ready_workers(self) -> int:
        """Count the reservations whose nodes have fetched the current shards, so that no worker will wait for them."""
        if self.extra_room is None or not self.extra_room.groups:
            return 0
        if self.job.dataset.place.is_local:
            return self.extra_room.count_granted()

        granted, _ = ray.wait(self.extra_room.ready, num_returns=len(self.extra_room.ready), timeout=0)
        for group, ready in zip(self.extra_room.groups, self.extra_room.ready, strict=True):
            if ready in granted and group.id not in self.fetching:
                in_group = PlacementGroupSchedulingStrategy(group)
                task = ray.remote(fetch_shards).options(num_cpus=0, max_retries=0, scheduling_strategy=in_group)
                self.fetching[group.id] = task.remote(self.job, self.step)
        tasks = list(self.fetching.values())
        return len(ray.wait(tasks, num_returns=len(tasks), timeout=0)[0]) if tasks else 0


def describe_cause(error: BaseException | None) -> str:
    """Put the error that `trainer.fit` raised into one line."""
    failures = list(error.worker_failures.values()) if isinstance(error, ray.train.WorkerGroupError) else []
    a_worker_died = any("died" in str(failure) or "health check" in str(failure) for failure in failures)
    if a_worker_died or isinstance(error, ray.exceptions.RayActorError):
        return "a worker or its node died, or ran out of memory."

    first_error = failures[0] if failures else error
    one_line = " ".join(str(first_error).split())
    return one_line[-CAUSE_CHARACTERS:]


def _with_threads(job: Job, threads: int) -> Job:
    cluster_settings = job.config.cluster.model_copy(update={"threads": threads})
    return replace(job, config=job.config.model_copy(update={"cluster": cluster_settings}))
