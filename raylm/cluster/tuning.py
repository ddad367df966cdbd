"""Ray Tune places a sweep's points and stops those that lag. What they are and how they ended is the ledger's."""

import os
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import ray
import ray.tune
from ray.tune.schedulers import ASHAScheduler, TrialScheduler
from ray.tune.search import Searcher
from ray.util.placement_group import PlacementGroup, remove_placement_group

from raylm.artifacts.job import Job
from raylm.artifacts.sweep_folder import SweepFolder, Trial
from raylm.cluster.resources import WorkerResources
from raylm.cluster.session import Cluster, train_here
from raylm.cluster.supervisor import supervise
from raylm.drivers.sweep.trial import PointRunner
from raylm.settings.space import SweepSettings

_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The new one prints a banner even when told to be silent.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
}
_FIELDS = ("status", "score", "steps", "parameters", "flops", "reason")


class _Point(ray.tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        jobs, metric, is_judged, crew = pickle.loads(config["work"])
        train = partial(supervise, crew=crew) if jobs[0].config.cluster.workers else train_here
        self.runner = PointRunner(jobs, metric, is_judged, train)

    def step(self) -> dict[str, Any]:
        return self.runner.next_news()

    def cleanup(self) -> None:
        self.runner.close()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """The next point takes over this process, which has torch imported already."""
        self.cleanup()
        self.setup(new_config)
        return True


@dataclass
class _Sweep:
    """What Tune's plug-ins share. Tune pickles them for a restore of its own, which the ledger replaces."""

    points: Iterator[list[tuple[Trial, Job]]]
    ledger: SweepFolder
    settings: SweepSettings
    crew: WorkerResources
    changed: Callable[[Trial], None]
    should_stop: Callable[[], bool]
    trials: dict[str, list[Trial]] = field(default_factory=dict)  # By Tune's id of their point.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return SimpleNamespace, ()

    def note(self, tune_id: str, news: dict[str, Any]) -> None:
        for trial in self.trials[tune_id]:
            if trial.name == news.get("trial") and trial.status == "unfinished":
                vars(trial).update({key: news[key] for key in _FIELDS if key in news})
                if "share" in news:
                    trial.judged.append((news["share"], news["score"]))
                if "status" in news:
                    self.changed(trial)

    def end(self, tune_id: str, status: Any, reason: str = "") -> None:
        for trial in self.trials[tune_id]:
            if trial.status == "unfinished":
                trial.status, trial.reason = status, reason
                self.changed(trial)


class _Points(Searcher):
    def __init__(self, sweep: _Sweep) -> None:
        super().__init__()
        self.sweep = sweep

    def suggest(self, trial_id: str) -> Any:
        sweep = self.sweep
        if sweep.should_stop() or not (work := next(sweep.points, None)):
            return Searcher.FINISHED
        trials = sweep.trials[trial_id] = [trial for trial, _ in work]
        is_judged = sweep.settings.early_stopping and trials[0] is sweep.ledger.points()[trials[0].point][0]
        return {"work": pickle.dumps(([job for _, job in work], sweep.ledger.metric, is_judged, sweep.crew))}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if error and not self.sweep.should_stop():
            self.sweep.end(trial_id, "failed", "Its process died, or ran out of memory.")

    def save(self, checkpoint_path: str) -> None:
        open(checkpoint_path, "wb").close()


class _Judge(ASHAScheduler):
    """ASHA over the share of a trial that is done, so that trials of different lengths compare."""

    def __init__(self, sweep: _Sweep) -> None:
        mode, settings = "min" if sweep.ledger.sign > 0 else "max", sweep.settings
        # In thousandths, and just under, so that rounding cannot put an evaluation before its rung.
        grace: Any = 1000 * settings.grace - 1e-6
        super().__init__("thousandths", "score", mode, 1000, grace, settings.reduction)
        self.sweep = sweep
        for trial in sweep.ledger.trials:  # What earlier starts saw.
            if trial.status == "unfinished":
                trial.judged = []
            earlier: Any = SimpleNamespace(trial_id=trial.name)
            self.on_trial_add(None, earlier)  # type: ignore[arg-type]
            for share, score in trial.judged:
                self._judge(earlier, share, score)

    def _judge(self, trial: Any, share: float, score: float) -> str:
        return super().on_trial_result(None, trial, {"thousandths": 1000 * share, "score": score})  # type: ignore[arg-type]

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        self.sweep.note(trial.trial_id, result)
        if "share" in result and self._judge(trial, result["share"], result["score"]) == TrialScheduler.STOP:
            self.sweep.end(trial.trial_id, "stopped")
            return TrialScheduler.STOP
        return TrialScheduler.CONTINUE


class _Undertaker(ray.tune.Callback):
    """A point whose process dies cannot release what its workers held, and the next would wait for it in vain."""

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        if group := trial.last_result.get("group"):
            remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group)))

    on_trial_recover = on_trial_error


class _WhenAsked(ray.tune.Stopper):
    def __init__(self, sweep: _Sweep) -> None:
        self.sweep = sweep

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.sweep.should_stop()


def tune(
    points: Iterator[list[tuple[Trial, Job]]],
    ledger: SweepFolder,
    settings: SweepSettings,
    cluster: Cluster,
    concurrency: int,
    changed: Callable[[Trial], None],
    should_stop: Callable[[], bool],
) -> None:
    crew, trains_inside = cluster.crew, cluster.settings.workers == 0
    sweep = _Sweep(points, ledger, settings, crew, changed, should_stop)
    # A point that only drives Ray Train takes no CPU from its workers, and stays on this node, which is no spot one.
    resources = crew.resources if trains_inside else {f"node:{ray.util.get_node_ip_address()}": 0.001}
    scratch = ledger.place / ".tune"
    with patch.dict(os.environ, _ENVIRONMENT):
        try:
            ray.tune.Tuner(
                ray.tune.with_resources(_Point, ray.tune.PlacementGroupFactory([resources])),
                tune_config=ray.tune.TuneConfig(
                    search_alg=_Points(sweep),
                    scheduler=_Judge(sweep),
                    num_samples=-1,
                    max_concurrent_trials=concurrency,
                    reuse_actors=True,
                    trial_dirname_creator=lambda trial: trial.trial_id,
                ),
                run_config=ray.tune.RunConfig(
                    name=scratch.name,
                    storage_path=ledger.place.path,
                    storage_filesystem=ledger.place.filesystem,
                    stop=_WhenAsked(sweep),
                    failure_config=ray.tune.FailureConfig(max_failures=cluster.settings.max_failures),
                    checkpoint_config=ray.tune.CheckpointConfig(checkpoint_at_end=False),
                    callbacks=[_Undertaker()],
                    verbose=0,
                ),
            ).fit()
        finally:
            scratch.remove()
