"""The bookkeeping of a running sweep: it hands out points, records their results, and stops the trials that lag.

`SweepSearch` is the `Search` that `raylm.cluster.tuning` calls. It lives in the driver and needs no running cluster.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from raylm.artifacts.sweep_folder import NO_METRIC, Status, SweepFolder, Trial
from raylm.cluster.asha import Asha
from raylm.drivers.pretraining import Train
from raylm.drivers.sweep.points import PendingPoint
from raylm.drivers.sweep.trial import TRIAL_FIELDS, PointRunner, Result, write_error
from raylm.errors import RaylmError, StorageError, UserError
from raylm.settings.space import SweepSettings
from raylm.terminal import warn

CRASH_REASON = "Its process died, or ran out of memory."


class BaseSearch:
    """How a sweep or a comparison stops: when the user asks, or after an error that is no fault of one trial."""

    def __init__(self, is_asked_to_stop: Callable[[], bool]) -> None:
        self.is_asked_to_stop = is_asked_to_stop
        self.error: RaylmError | None = None  # Why it cannot go on. The driver raises it once Tune has ended.

    def should_stop(self) -> bool:
        return self.error is not None or self.is_asked_to_stop()

    def on_done(self, point_id: str) -> None:
        """Only a search that keeps count of its running points needs this."""

    def note_storage_error(self, result: Result) -> None:
        if "storage_error" in result:
            self.error = self.error or StorageError(result["storage_error"])

    @contextmanager
    def stopping_on_error(self) -> Iterator[None]:
        """An error must not reach Tune, which would kill the running trials and bury it in one of its own."""
        try:
            yield
        except RaylmError as error:
            self.error = self.error or error


class SweepSearch(BaseSearch):
    def __init__(
        self,
        points: Iterator[PendingPoint],
        folder: SweepFolder,
        settings: SweepSettings,
        *,
        train: Train,
        on_trial_end: Callable[[Trial], None],
        is_asked_to_stop: Callable[[], bool],
        variables: dict[str, str] | None = None,
        may_be_misspelt: bool = False,
    ) -> None:
        """`variables` are environment variables for the trials.

        With `may_be_misspelt`, a trial that lacks the metric ends the sweep, unless another has a score.
        """
        super().__init__(is_asked_to_stop)
        self.points = points
        self.folder = folder
        self.settings = settings
        self.train = train
        self.on_trial_end = on_trial_end
        self.variables = variables
        self.may_be_misspelt = may_be_misspelt

        self.trials_by_point_id: dict[str, list[Trial]] = {}
        self.warnings: set[str] = set()
        # Lossy trials are compared only with each other, or their scores would stop the trials that lost nothing.
        self.ashas = {is_lossy: Asha(grace=settings.grace, reduction=settings.reduction) for is_lossy in (False, True)}
        for trial in folder.trials:
            for fraction_done, score in trial.judged:
                self._passes_asha(trial, fraction_done, score)

    def next_point(self, point_id: str) -> Callable[[], PointRunner] | None:
        point = None
        if not self.should_stop():
            with self.stopping_on_error():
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
            variables=self.variables,
        )

    def on_result(self, point_id: str, result: Result) -> bool:
        """Record a result, and return whether its point should go on."""
        self.note_storage_error(result)
        if "warning" in result and result["warning"] not in self.warnings:
            self.warnings.add(result["warning"])
            warn(f"{result['trial']}: {result['warning']}")

        unfinished = {trial.name: trial for trial in self._unfinished_trials(point_id)}
        if result.get("trial") not in unfinished:
            return True
        trial = unfinished[result["trial"]]

        for name in TRIAL_FIELDS:
            if name in result:
                setattr(trial, name, result[name])
        if "status" in result:
            self._on_end(trial)

        # A trial that resumes reports its earlier evaluations again.
        if result.get("fraction_done", 0) > max((fraction for fraction, _ in trial.judged), default=0):
            trial.judged.append((result["fraction_done"], result["score"]))
            if not self._passes_asha(trial, result["fraction_done"], result["score"]):
                self._end_point(point_id, "stopped")
                return False
        return True

    def on_crash(self, point_id: str) -> None:
        # A process that dies while the sweep is stopping is not the trial's fault, so the next start resumes it.
        if self.should_stop():
            return
        for trial in self._unfinished_trials(point_id)[:1]:  # The point's other trials have not begun.
            write_error(self.folder.run(trial), f"{CRASH_REASON} The sweep's ray.log may say more.\n")
        self._end_point(point_id, "failed", CRASH_REASON)

    def _on_end(self, trial: Trial) -> None:
        with self.stopping_on_error():
            self.on_trial_end(trial)
            lacks_metric = trial.reason.startswith(NO_METRIC)
            if lacks_metric and self.may_be_misspelt and all(other.score is None for other in self.folder.trials):
                raise UserError(f"{trial.reason} Correct `metric`, and go on with run.dir={self.folder.place}.")

    def _passes_asha(self, trial: Trial, fraction_done: float, score: float) -> bool:
        return self.ashas[trial.is_lossy].should_continue(trial.name, fraction_done, loss=self.folder.sign * score)

    def _unfinished_trials(self, point_id: str) -> list[Trial]:
        return [trial for trial in self.trials_by_point_id[point_id] if trial.status == "unfinished"]

    def _end_point(self, point_id: str, status: Status, reason: str = "") -> None:
        for trial in self._unfinished_trials(point_id):
            trial.status = status
            trial.reason = reason
            self._on_end(trial)
