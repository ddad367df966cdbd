"""A stand-in for Ray Tune, with which a whole comparison runs in this process."""

import itertools
import pickle
from contextlib import contextmanager
from unittest.mock import patch

from raylm.cluster import tuning
from raylm.cluster.resources import WorkerResources
from raylm.cluster.session import Cluster


class InProcessTune:
    """Makes the calls that `tuning.tune` makes. It fills all places, and then trains the point that came first."""

    def __init__(self):
        self.started = []  # The job of each point, in order.
        self.waits = 0  # How often a place stayed empty.
        self.before_training = lambda search, job: None

    def __call__(self, search, cluster, *, concurrency, scratch):
        point_ids = itertools.count()
        placed = []
        while True:
            while len(placed) < concurrency:
                point_id = next(point_ids)
                start_point = search.next_point(point_id)
                if start_point in (None, tuning.WAIT):
                    self.waits += start_point is tuning.WAIT
                    break
                placed.append((point_id, pickle.loads(pickle.dumps(start_point))))
            if not placed or search.should_stop():
                return
            self._train(search, *placed.pop(0))

    def _train(self, search, point_id, start_point):
        (job,) = start_point.args[0]
        self.started.append(job)
        if self.before_training(search, job) == "crash":
            search.on_crash(point_id)
            return
        point = start_point()
        while not search.should_stop():
            result = point.next_result()
            if result.get("done") or not search.on_result(point_id, result):
                break
        point.close()
        search.on_done(point_id)


@contextmanager
def in_process_tune(capacity=2):
    resources = WorkerResources(1, 1, per_worker={}, threads=1, is_private=True, capacity=capacity)
    tune = InProcessTune()
    with (
        patch.object(Cluster, "connect", lambda self, log_to=None: None),
        patch.object(Cluster, "map", lambda self, function, items: map(function, items)),
        patch.object(Cluster, "worker_resources", resources),
        patch.object(tuning, "tune", tune),
    ):
        yield tune
