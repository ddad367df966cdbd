"""Keeping a run going: start its workers, pass on what they say, and start them again when the cluster changes."""

import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raylm.artifacts.job import Job
from raylm.cluster import internals
from raylm.cluster.mailbox import Arrived, Ended, Failed, Mailbox
from raylm.cluster.resources import Vacancies, WorkerResources
from raylm.errors import RaylmError
from raylm.terminal import plural
from raylm.training.events import Listener, Notice, Saved, Started, WorkersPlaced

GROWTH_SECONDS = 5.0  # Nodes tend to arrive together, and each change of size costs a restart.


def supervise(job: Job, tell: Listener, stop: threading.Event, crew: WorkerResources) -> bool:
    """Whether the run reached its end. It did not only if `stop` was set."""
    failures, allowed = 0, job.config.cluster.max_failures
    while not stop.is_set():
        workers = crew.most if crew.is_private else crew.wait_for_room(lambda text: tell(Notice(text)), stop)
        if not workers:
            break
        attempt = _Attempt(job, crew, min(workers, crew.capacity), tell, stop)
        attempt.watch()
        if attempt.failure:
            raise attempt.failure
        if attempt.finished or job.run.is_completed:
            return True
        if attempt.has_saved:
            failures = 0
        if attempt.finished is None and not attempt.asked_to_stop:
            failures += 1
            if failures > allowed:
                raise RaylmError(
                    f"The workers died {plural(failures, 'time')} without reaching a new checkpoint "
                    f"(cluster.max_failures={allowed}). The same command tries again. The last cause: {attempt.cause}"
                )
            tell(Notice(f"Restarting from the newest checkpoint: {attempt.cause}", is_warning=True))
    return False


class _Attempt:
    """One group of workers, from its start to its end."""

    def __init__(self, job: Job, crew: WorkerResources, workers: int, tell: Listener, stop: threading.Event) -> None:
        self.job, self.crew, self.workers, self.tell, self.stop = job, crew, workers, tell, stop
        self.finished: bool | None = None  # None: the workers never said.
        self.failure: Exception | None = None
        self.cause = ""
        self.has_saved = self.asked_to_stop = False
        self.nodes: set[str] = set()
        self.vacancies: Vacancies | None = None
        self.room_since: float | None = None
        self.closing = ExitStack()

    def watch(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        mailbox: Any = ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
        with self.closing:
            self.closing.callback(ray.kill, mailbox)
            fitting = self._fit_in_background(mailbox)
            fitting.add_done_callback(lambda _: mailbox.post.remote(None))
            letters, looked = mailbox.take.remote(), time.monotonic()
            while True:
                if ray.wait([letters], timeout=0.1)[0]:
                    for letter in ray.get(letters):
                        if letter is None:  # The last: `fit` is over.
                            self.cause = _cause(fitting.exception())
                            return
                        self._read(letter)
                    letters = mailbox.take.remote()
                if not self.asked_to_stop and (self.stop.is_set() or time.monotonic() - looked > 1):
                    looked = time.monotonic()
                    if self.stop.is_set() or self._cluster_has_changed():
                        self.asked_to_stop = True
                        mailbox.ask_to_stop.remote()

    def _fit_in_background(self, mailbox: Any) -> Future[Any]:
        """Off the main thread, `fit` leaves Ctrl-C to us; as a daemon, it lets a second one end the process."""
        from raylm.cluster.trainer import trainer_for

        folder = self.closing.enter_context(tempfile.TemporaryDirectory(prefix="raylm-"))
        meeting = f"{folder}/meeting" if self.crew.is_private else None
        trainer = trainer_for(self.job, self.crew, self.workers, mailbox, meeting)
        if self.crew.is_private:
            internals.drop_placement_group_cleaner(trainer)
        outcome: Future[Any] = Future()

        def fit() -> None:
            try:
                outcome.set_result(trainer.fit())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=fit, daemon=True).start()
        return outcome

    def _read(self, letter: Any) -> None:
        match letter:
            case Arrived(node, group):
                self.nodes.add(node)
                self.tell(WorkersPlaced(group))
            case Ended(finished):
                self.finished = finished
            case Failed(error):
                self.failure = self.failure or error
            case _:
                self.has_saved |= isinstance(letter, Saved)
                if isinstance(letter, Started) and not self.vacancies and not self.crew.is_private:
                    missing = self.crew.most - self.workers  # Asked for only now, or they would take our own places.
                    self.vacancies = self.closing.enter_context(Vacancies(missing, self.crew.resources))
                self.tell(letter)

    def _cluster_has_changed(self) -> bool:
        if self.crew.is_private:
            return False
        if self.nodes & internals.draining_nodes():
            self.tell(Notice("A node of this run is being taken away. Saving, then going on without it."))
            return True
        if self.vacancies and (free := self.vacancies.count()):
            self.room_since = self.room_since or time.monotonic()
            if self.workers + free == self.crew.most or time.monotonic() - self.room_since > GROWTH_SECONDS:
                self.tell(Notice(f"There is room for {plural(free, 'more worker')}. Saving, then growing."))
                return True
        return False


def _cause(error: BaseException | None) -> str:
    failures = list(getattr(error, "worker_failures", {}).values())
    deaths = [failure for failure in failures if "died" in str(failure) or "health check" in str(failure)]
    if deaths or isinstance(error, ray.exceptions.RayActorError):
        return "a worker or its node died, or ran out of memory."
    return " ".join(str(failures[0] if failures else error).split())[-300:]
