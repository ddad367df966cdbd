"""Hands a comparison's trials to Ray Tune, and records how they end.

`CompareSearch` is the `Search` that `raylm.cluster.tuning` calls. It lives in the driver and needs no running cluster.
Each trial is one point, and is trained by the sweep's `PointRunner`.
"""

from collections.abc import Callable
from functools import partial

from raylm.artifacts.attempt import describe_error
from raylm.artifacts.comparison_folder import Status
from raylm.cluster.tuning import WAIT, Wait
from raylm.drivers.compare import trials
from raylm.drivers.compare.schedule import Schedule, Work
from raylm.drivers.pretraining import Train
from raylm.drivers.sweep.search import CRASH_REASON, BaseSearch
from raylm.drivers.sweep.trial import PointRunner, Result, write_error
from raylm.storage.place import as_storage_error


class CompareSearch(BaseSearch):
    def __init__(
        self,
        schedule: Schedule,
        *,
        train: Train,
        on_trial_end: Callable[[Work], None],
        on_warning: Callable[[Work, str], None],
        is_asked_to_stop: Callable[[], bool],
        variables: dict[str, str] | None = None,
    ) -> None:
        """`variables` are environment variables for the trials."""
        super().__init__(is_asked_to_stop)
        self.schedule = schedule
        self.folder = schedule.folder
        self.train = train
        self.on_trial_end = on_trial_end
        self.on_warning = on_warning
        self.variables = variables

        self.started: dict[str, Work] = {}  # By Tune's id of the point.
        self.running: dict[str, Work] = {}  # Those of them that have not ended.
        self.held_back: set[str] = set()  # The trials that the user has stopped singly. They wait for the next start.
        self.is_waiting = False  # Tune asks ten times a second, but nothing can change until a trial ends.

    def next_point(self, point_id: str) -> Callable[[], PointRunner] | Wait | None:
        while not self.should_stop() and not self.is_waiting:
            running = {work.trial.name for work in self.running.values()}
            work = self.schedule.next_to_start(running, self.held_back)
            if work is None:
                self.is_waiting = True
                break
            with self.stopping_on_error():
                start = self._prepare(work)
                if start:
                    self.started[point_id] = self.running[point_id] = work
                    return start
        return WAIT if self.running and not self.should_stop() else None

    def _prepare(self, work: Work) -> Callable[[], PointRunner] | None:
        try:
            job = trials.build_job(work, self.schedule)
        except Exception as error:  # Building a job runs the code of a user's own model.
            storage_error = as_storage_error(error)
            if storage_error:
                raise storage_error from error
            self._end(work, "failed", describe_error(error))
            return None
        trials.clear_outdated(work, self.folder)
        self.folder.save()
        return partial(
            PointRunner, [job], metric=trials.METRIC, train=self.train, may_stop_early=False, variables=self.variables
        )

    def on_result(self, point_id: str, result: Result) -> bool:
        """Record a result, and return whether its trial should go on."""
        work = self.started[point_id]
        self.note_storage_error(result)
        if "warning" in result:
            self.on_warning(work, result["warning"])
        if "status" in result:
            with self.stopping_on_error():
                self._end(work, result["status"], result.get("reason", ""))
        is_refused = work.cell.entrant.variant.candidate in self.schedule.leaks
        return not is_refused

    def on_done(self, point_id: str) -> None:
        self.running.pop(point_id, None)
        trial = self.started[point_id].trial
        if trial.status == "unfinished":
            self.held_back.add(trial.name)
        self.is_waiting = False

    def on_crash(self, point_id: str) -> None:
        work = self.started[point_id]
        # A process that dies while the comparison is stopping is not the trial's fault, so the next start resumes it.
        if work.trial.status == "unfinished" and not self.should_stop():
            write_error(self.folder.run(work.trial), f"{CRASH_REASON} The comparison's ray.log may say more.\n")
            with self.stopping_on_error():
                self._end(work, "failed", CRASH_REASON)
        self.on_done(point_id)

    def _end(self, work: Work, status: Status, reason: str) -> None:
        if status == "completed":
            trials.read_scores(work, self.folder)
        work.trial.status = status
        work.trial.reason = reason
        self.schedule.update()
        self.is_waiting = False
        self.folder.save()
        self.on_trial_end(work)
