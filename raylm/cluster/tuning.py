"""Runs the points of a search on Ray Tune.

Tune finds room for each point, runs it in an actor, and restarts an actor that dies. Which points there are, what
their results mean and when to stop is decided by the caller's `Search`. The classes below only pass Tune's calls on.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import ray
import ray.tune
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher
from ray.util.placement_group import PlacementGroup, remove_placement_group

from raylm.cluster import environment
from raylm.cluster.session import Cluster
from raylm.errors import RaylmError
from raylm.storage import Place, outages
from raylm.storage.place import as_storage_error

_TUNE_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # Tune's newer output prints a banner even when told to be silent.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # Each run keeps its own metrics log.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # The caller handles Ctrl-C, through `Search.should_stop`.
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # Most results hold no score.
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",  # Tune's own snapshots are never restored, so take as few as possible.
}
# Each node has one unit of a resource named after its address. Asking for a sliver of it pins an actor to that node.
_SLIVER_OF_A_NODE = 0.001


class Wait(Enum):
    WAIT = "There is no point now, but one may follow from those that are running."


WAIT = Wait.WAIT


class RunningPoint(Protocol):
    """The work for one point. It lives in a Tune actor."""

    def next_result(self) -> dict[str, Any]:
        """Return the next result within about a second, since Tune can stop a point only between results.

        Two keys have a meaning here. "done" is True in the last result. "placement_group" is the id of a placement
        group that the point holds, which is released if the actor dies.
        """

    def close(self) -> None:
        """Stop the work, and wait until it has released its resources."""


class Search(Protocol):
    """The decisions of a search. It lives in the driver, and Tune chooses the `point_id`s."""

    def next_point(self, point_id: str) -> Callable[[], RunningPoint] | Wait | None:
        """Return a picklable function that starts the next point, `WAIT` to be asked again, or None at the end."""

    def on_result(self, point_id: str, result: dict[str, Any]) -> bool:
        """Take a result from `RunningPoint.next_result`, and return whether the point should go on."""

    def on_done(self, point_id: str) -> None:
        """Take note that the point has given its last result, or has been told not to go on."""

    def on_crash(self, point_id: str) -> None:
        """Take note that the point's actor has died more often than `cluster.max_failures` allows."""

    def should_stop(self) -> bool:
        """Return whether to close all running points and start no others."""


def tune(search: Search, cluster: Cluster, *, concurrency: int, scratch: Place) -> None:
    """Run the search's points, `concurrency` at a time. `scratch` is a `Place.new_draft` for Tune's own files."""
    trainable = ray.tune.with_resources(_PointActor, ray.tune.PlacementGroupFactory([_actor_resources(cluster)]))
    link = _SearchLink(search)
    with environment.overriding(_TUNE_ENVIRONMENT):
        tune_config = ray.tune.TuneConfig(
            search_alg=_PointSupplier(link),
            scheduler=_ResultForwarder(link),
            num_samples=-1,  # No limit: the search says when it has no more points.
            max_concurrent_trials=concurrency,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        )
        run_config = ray.tune.RunConfig(
            name=scratch.name,
            storage_path=scratch.parent.path,
            storage_filesystem=scratch.filesystem,
            stop=_StopWhenAsked(link),
            failure_config=ray.tune.FailureConfig(max_failures=cluster.settings.max_failures),
            checkpoint_config=ray.tune.CheckpointConfig(checkpoint_at_end=False),
            callbacks=[_ReleaseOrphanedWorkers()],
            verbose=0,
        )
        try:
            ray.tune.Tuner(trainable, tune_config=tune_config, run_config=run_config).fit()
        except Exception as error:
            storage_error = as_storage_error(error)  # Tune's own files may be the ones that find the disk full.
            if storage_error is None:
                raise
            raise storage_error from error
        finally:
            with outages.without_waiting(), suppress(RaylmError):  # A later start removes what is left of a draft.
                scratch.remove()


def _actor_resources(cluster: Cluster) -> dict[str, float]:
    if cluster.settings.workers == 0:  # The actor does the training itself.
        return cluster.worker_resources.per_worker
    # The actor only supervises Ray Train workers, so it takes no CPU from them. It stays on the driver's node, because
    # the other nodes may be spot instances.
    return {f"node:{ray.util.get_node_ip_address()}": _SLIVER_OF_A_NODE}


class _PointActor(ray.tune.Trainable):
    """Runs one point after another in a process of the cluster."""

    def setup(self, config: dict[str, Any]) -> None:
        start_point = pickle.loads(config["start_point"])
        self.point: RunningPoint = start_point()

    def step(self) -> dict[str, Any]:
        return self.point.next_result()

    def cleanup(self) -> None:
        self.point.close()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Let the next point take over this process, which has already paid for importing torch."""
        self.cleanup()
        self.setup(new_config)
        return True


class _SearchLink:
    """Holds the search for Tune's plug-ins, and keeps it out of their pickles.

    Tune pickles its plug-ins so that it could restore them, which raylm never asks of it. A search may hold
    generators and threads, which cannot be pickled.
    """

    def __init__(self, search: Search) -> None:
        self.search = search

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return SimpleNamespace, ()


class _PointSupplier(Searcher):
    def __init__(self, link: _SearchLink) -> None:
        super().__init__()
        self.link = link

    def suggest(self, trial_id: str) -> Any:
        start_point = self.link.search.next_point(trial_id)
        if start_point is None:
            return Searcher.FINISHED
        if isinstance(start_point, Wait):
            return None
        return {"start_point": pickle.dumps(start_point)}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if error:
            self.link.search.on_crash(trial_id)
        else:
            self.link.search.on_done(trial_id)

    def save(self, checkpoint_path: str) -> None:
        """Write the file that Tune expects. There is no state to put into it."""
        Path(checkpoint_path).write_bytes(b"")


class _ResultForwarder(FIFOScheduler):
    def __init__(self, link: _SearchLink) -> None:
        super().__init__()
        self.link = link

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        should_continue = self.link.search.on_result(trial.trial_id, result)
        return TrialScheduler.CONTINUE if should_continue else TrialScheduler.STOP


class _StopWhenAsked(ray.tune.Stopper):
    def __init__(self, link: _SearchLink) -> None:
        self.link = link

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.link.search.should_stop()


class _ReleaseOrphanedWorkers(ray.tune.Callback):
    """Releases the placement group of a point whose actor died. The next point would wait for that room for ever."""

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        group_id = trial.last_result.get("placement_group")
        if group_id:
            remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))

    on_trial_recover = on_trial_error
