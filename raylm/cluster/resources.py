"""Decides how many workers a run gets on a cluster and what each reserves, and waits until there is room for them.

Ray waits for ever for resources that do not exist, so a request that the cluster can never meet is rejected here.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from raylm.artifacts.job import Job
from raylm.cluster import internals
from raylm.cluster.internals import NodeType
from raylm.errors import UserError
from raylm.settings.config import ClusterSettings
from raylm.terminal import duration, plural

FIRST_NOTICE_SECONDS = 2.0  # A shorter wait for resources is not worth a message.
NOTICE_INTERVAL_SECONDS = 30.0
POLL_SECONDS = 1.0  # How soon a request to stop is noticed while waiting.
LATE_NODE_SECONDS = 2.0  # Nodes tend to come up together, so the last ones get a moment before training starts.
# If a cluster gives this label to its nodes without GPUs, only those prepare data. Ray Data knows the label's key.
DATA_NODE_LABEL = {"ray-subcluster": "raylm-data"}
_UNLIMITED_NODES = 10**6
_ROUNDING_SLACK = 1e-9  # Keeps a quotient such as 0.3 / 0.1 = 2.9999999999999996 from being rounded down to 2.


@dataclass(frozen=True)
class WorkerResources:
    """The number of workers that a run may have on one cluster, and what each of them gets."""

    min_workers: int
    max_workers: int
    per_worker: dict[str, float]  # Ray resources: "CPU", and "GPU" for a run on GPUs.
    threads: int  # The number of torch threads in each worker.
    is_private: bool  # Whether raylm started the cluster for this command alone.
    capacity: int  # How many such workers the cluster could hold at its largest.
    autoscales: bool = False
    capacity_now: int | None = None  # How many the nodes that are up hold. It is set only if `capacity` is a guess.

    @property
    def on_gpus(self) -> bool:
        return "GPU" in self.per_worker

    @property
    def device_type(self) -> str:
        return "cuda" if self.on_gpus else "cpu"

    @classmethod
    def for_connected_cluster(cls, settings: ClusterSettings, *, is_private: bool) -> WorkerResources:
        present = [NodeType(node["Resources"], max_count=1) for node in ray.nodes() if node["Alive"]]
        possible = [] if is_private else internals.autoscaler_node_types()
        return cls.for_nodes(settings, present=present, possible=possible, is_private=is_private)

    @classmethod
    def for_nodes(
        cls, settings: ClusterSettings, *, present: list[NodeType], possible: list[NodeType], is_private: bool
    ) -> WorkerResources:
        """Fit the settings to a cluster, or raise a `UserError` if they can never be met.

        `present` holds the nodes that are up. `possible` holds all that an autoscaler may start, and is empty if no
        autoscaler is known.
        """
        has_unknown_limits = settings.autoscales and not possible and not is_private
        autoscales = bool(possible) or has_unknown_limits
        known_nodes = [node for node in possible or present if node.max_count]
        nodes = [*known_nodes, _assumed_nodes(settings, present)] if has_unknown_limits else known_nodes
        hint = "" if autoscales or is_private else " If it autoscales, as under KubeRay, add cluster.autoscales=true."

        has_gpus = any(node.resources.get("GPU") for node in nodes)
        if settings.device == "cuda" and not has_gpus:
            raise UserError(
                f"cluster.device=cuda, but this cluster has no GPU and can start none. Use cluster.device=cpu.{hint}"
            )
        on_gpus = has_gpus and settings.device != "cpu"

        if isinstance(settings.workers, tuple):
            min_workers, max_workers = settings.workers
        elif settings.workers == "auto":
            min_workers = max_workers = _default_gpu_workers(present, nodes) if on_gpus else 1
        else:
            # With cluster.workers=0, a sweep's trial trains in its own process, which counts as one worker.
            min_workers = max_workers = max(1, settings.workers)

        # A run on CPUs is not sized for GPU nodes that the autoscaler would have to rent for it.
        cpu_nodes = [node for node in known_nodes if not (possible and node.resources.get("GPU"))]
        threads = settings.threads or (1 if on_gpus else _most_threads(cpu_nodes, max_workers))

        per_worker: dict[str, float] = {"CPU": threads}
        cores = sum(node.resources.get("CPU", 0) for node in present) or 1
        if is_private and threads * max_workers > cores:
            # On the user's own machine, workers may share a core. Rounding down to hundredths lets them all fit.
            hundredths = math.floor(100 * min(1, cores / max_workers))
            per_worker["CPU"] = max(1, hundredths) / 100
        if on_gpus:
            if settings.gpus_per_worker < 1 and max_workers > 1:
                raise UserError("Workers of one run cannot share a GPU. Use cluster.gpus_per_worker=1 or one worker.")
            per_worker["GPU"] = settings.gpus_per_worker

        capacity = _capacity(nodes, per_worker)
        if capacity < min_workers:
            holds = "can grow to hold" if autoscales else "holds"
            raise UserError(
                f"cluster.workers={min_workers} can never start: each worker needs {_describe(per_worker)}, "
                f"and this cluster {holds} {capacity}. Lower cluster.workers, or enlarge it.{hint}"
            )

        return cls(
            min_workers=min_workers,
            max_workers=max_workers,
            per_worker=per_worker,
            threads=threads,
            is_private=is_private,
            capacity=capacity,
            autoscales=autoscales,
            capacity_now=_capacity(present, per_worker) if has_unknown_limits else None,
        )

    def runs_at_once(self, requested: int | None) -> int:
        """Return how many runs of a sweep may train side by side, which is at least one.

        If the autoscaler's limits are unknown, the cluster is asked to grow only as far as the user has requested.
        """
        if requested:
            return max(1, min(requested, self.capacity // self.max_workers))
        capacity = self.capacity if self.capacity_now is None else self.capacity_now
        return max(1, capacity // self.max_workers)

    def without_idle_workers(self, job: Job, notify: Callable[[str], None]) -> WorkerResources:
        """Leave out the workers that would get no part of a batch, and say which setting would give them one."""
        limit = job.config.worker_limit(job.depends_on_micro_batches)
        if self.max_workers <= limit.workers:
            return self
        notify(f"This run takes only {limit.workers} of {self.max_workers} workers, because {limit.reason}.")
        return replace(self, min_workers=min(self.min_workers, limit.workers), max_workers=limit.workers)

    def wait_for_room(self, notify: Callable[[str], None], stop: threading.Event) -> int:
        """Wait until at least `min_workers` can start, and return how many can. Return 0 if `stop` is set first."""
        began = time.monotonic()
        next_notice = began + FIRST_NOTICE_SECONDS
        with Reservations(self.max_workers, self.per_worker) as reservations:
            while True:
                granted = reservations.count_granted(timeout=POLL_SECONDS)
                if granted >= self.min_workers:
                    return reservations.count_granted(timeout=LATE_NODE_SECONDS)
                if stop.is_set():
                    return 0

                now = time.monotonic()
                if now > next_notice:
                    next_notice = now + NOTICE_INTERVAL_SECONDS
                    notify(self._waiting_notice(granted, waited=now - began))

    def _waiting_notice(self, granted: int, waited: float) -> str:
        awaited = "the autoscaler to make room" if self.autoscales else "room"
        return (
            f"Waiting for {awaited} for {plural(self.min_workers, 'worker')} of {_describe(self.per_worker)}: "
            f"there is room for {granted} after {duration(waited)}."
        )


class Reservations:
    """Asks Ray for one placement group for each worker, and gives them all back when the `with` block ends.

    The autoscaler sees the groups that are pending as demand. Each group that is granted proves that one more worker
    could start.
    """

    def __init__(self, workers: int, per_worker: dict[str, float]) -> None:
        self.groups = [placement_group([per_worker]) for _ in range(workers)]
        self.ready = [group.ready() for group in self.groups]

    def count_granted(self, timeout: float = 0.0) -> int:
        """Wait up to `timeout` seconds for all the groups, and return how many have been granted."""
        if not self.ready:
            return 0
        granted, _ = ray.wait(self.ready, num_returns=len(self.ready), timeout=timeout)
        return len(granted)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for group in self.groups:
            remove_placement_group(group)


def data_node_selector() -> dict[str, str] | None:
    """Return the label selector for the tasks that prepare data, or None if they may run on any node.

    Ray's autoscaler only prefers nodes without GPUs for such tasks. When it can start no more of those, it rents GPUs.
    """
    is_labelled = any(node["Alive"] and DATA_NODE_LABEL.items() <= node["Labels"].items() for node in ray.nodes())
    return dict(DATA_NODE_LABEL) if is_labelled else None


def _assumed_nodes(settings: ClusterSettings, present: list[NodeType]) -> NodeType:
    """Stand in for an autoscaler of which nothing is known, by assuming that it can start any number of workers."""
    has_gpus = settings.device == "cuda" or any(node.resources.get("GPU") for node in present)
    return NodeType({"CPU": settings.threads or 1, "GPU": int(has_gpus)}, _UNLIMITED_NODES)


def _most_threads(nodes: list[NodeType], workers: int) -> int:
    """Return the most threads that each worker can have while all of them fit. No worker can span two nodes."""
    most_cores = int(max((node.resources.get("CPU", 0) for node in nodes), default=0))
    fitting = [threads for threads in range(1, most_cores + 1) if _capacity(nodes, {"CPU": threads}) >= workers]
    return max(fitting, default=1)


def _default_gpu_workers(present: list[NodeType], nodes: list[NodeType]) -> int:
    """Return one worker for each GPU that is up or, if none is, for each GPU of the largest node that may come."""
    gpus_present = sum(node.resources.get("GPU", 0) for node in present)
    gpus_of_largest_node = max(node.resources.get("GPU", 0) for node in nodes)
    return max(1, int(gpus_present or gpus_of_largest_node))


def _capacity(nodes: list[NodeType], per_worker: dict[str, float]) -> int:
    return sum(node.max_count * _workers_on_node(node.resources, per_worker) for node in nodes)


def _workers_on_node(node: dict[str, float], per_worker: dict[str, float]) -> int:
    by_cpus = int(node.get("CPU", 0) / per_worker["CPU"] + _ROUNDING_SLACK)
    if "GPU" not in per_worker:
        return by_cpus
    # A worker's fraction of a GPU cannot be spread over two GPUs, so each GPU is counted alone.
    workers_per_gpu = int(1 / per_worker["GPU"] + _ROUNDING_SLACK)
    return min(by_cpus, int(node.get("GPU", 0)) * workers_per_gpu)


def _describe(resources: dict[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
