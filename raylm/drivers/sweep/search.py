"""The bookkeeping of a running sweep: it hands out points, records their results, and stops the trials that lag.

`SweepSearch` is the `Search` that `raylm.cluster.tuning` calls. It lives in the driver and needs no running cluster.
"""

from collections.abc import Callable, Iterator
from functools import partial

from raylm.artifacts.sweep_folder import Status, SweepFolder, Trial
from raylm.cluster.asha import Asha
from raylm.drivers.pretraining import Train
from raylm.drivers.sweep.points import PendingPoint
from raylm.drivers.sweep.trial import TRIAL_FIELDS, PointRunner, Result
from raylm.settings.space import SweepSettings


class SweepSearch:
    def __init__(
        self,
        points: Iterator[PendingPoint],
        folder: SweepFolder,
        settings: SweepSettings,
        *,
        train: Train,
        on_trial_end: Callable[[Trial], None],
        should_stop: Callable[[], bool],
    ) -> None:
        self.points = points
        self.folder = folder
        self.settings = settings
        self.train = train
        self.on_trial_end = on_trial_end
        self.should_stop = should_stop

        self.trials_by_point_id: dict[str, list[Trial]] = {}
        self.asha = Asha(grace=settings.grace, reduction=settings.reduction)
        self._replay_earlier_evaluations()

    def next_point(self, point_id: str) -> Callable[[], PointRunner] | None:
        if self.should_stop():
            return None
        point = next(self.points, None)
        if point is None:
            return None
        self.trials_by_point_id[point_id] = point.trials

        # ASHA decides on a point by its first seed alone. If that trial ended in an earlier start, it has decided.
        next_trial = point.trials[0]
        is_first_seed = next_trial is self.folder.points()[next_trial.point][0]
        return partial(
            PointRunner,
            point.jobs,
            metric=self.folder.metric,
            train=self.train,
            may_stop_early=self.settings.early_stopping and is_first_seed,
        )

    def on_result(self, point_id: str, result: Result) -> bool:
        """Record a result, and return whether its point should go on."""
        unfinished = {trial.name: trial for trial in self._unfinished_trials(point_id)}
        if result.get("trial") not in unfinished:
            return True
        trial = unfinished[result["trial"]]

        for name in TRIAL_FIELDS:
            if name in result:
                setattr(trial, name, result[name])
        if "status" in result:
            self.on_trial_end(trial)

        if "fraction_done" in result:
            trial.judged.append((result["fraction_done"], result["score"]))
            if not self._passes_asha(trial, result["fraction_done"], result["score"]):
                self._end_point(point_id, "stopped")
                return False
        return True

    def on_crash(self, point_id: str) -> None:
        # A process that dies while the sweep is stopping is not the trial's fault, so the next start resumes it.
        if not self.should_stop():
            self._end_point(point_id, "failed", reason="Its process died, or ran out of memory.")

    def _replay_earlier_evaluations(self) -> None:
        """Show ASHA the evaluations of the trials that ended in earlier starts, and forget those of the others."""
        for trial in self.folder.trials:
            if trial.status == "unfinished":
                trial.judged = []
            for fraction_done, score in trial.judged:
                self._passes_asha(trial, fraction_done, score)

    def _passes_asha(self, trial: Trial, fraction_done: float, score: float) -> bool:
        return self.asha.should_continue(trial.name, fraction_done, loss=self.folder.sign * score)

    def _unfinished_trials(self, point_id: str) -> list[Trial]:
        return [trial for trial in self.trials_by_point_id[point_id] if trial.status == "unfinished"]

    def _end_point(self, point_id: str, status: Status, reason: str = "") -> None:
        for trial in self._unfinished_trials(point_id):
            trial.status = status
            trial.reason = reason
            self.on_trial_end(trial)
