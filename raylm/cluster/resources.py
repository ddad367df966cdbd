"""How many workers a run gets on this cluster, and what each is given."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from raylm.cluster import internals
from raylm.cluster.internals import NodeType
from raylm.errors import UserError
from raylm.settings.config import ClusterSettings
from raylm.terminal import duration, plural

WAIT_NOTICE_SECONDS = 30.0
_UNSEEN_AUTOSCALER = " If it autoscales, as under KubeRay, add cluster.autoscales=true."


@dataclass(frozen=True)
class WorkerResources:
    least: int
    most: int
    resources: dict[str, float]  # Of one worker.
    threads: int
    is_private: bool
    capacity: int  # Such workers that the cluster could hold when grown in full.
    autoscales: bool = False

    @property
    def on_gpus(self) -> bool:
        return "GPU" in self.resources

    @classmethod
    def fitting(cls, settings: ClusterSettings, is_private: bool) -> WorkerResources:
        present = [NodeType(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]
        possible = [] if is_private else internals.autoscaler_node_types()
        if settings.autoscales and not possible:  # Nothing is known of its nodes, so nothing can be refused.
            possible = [NodeType({"CPU": settings.threads or 1, "GPU": int(settings.device == "cuda")}, 10**6)]
        return cls.for_nodes(settings, is_private, present, possible)

    @classmethod
    def for_nodes(
        cls, settings: ClusterSettings, is_private: bool, present: list[NodeType], possible: list[NodeType]
    ) -> WorkerResources:
        nodes = [node for node in possible or present if node.most]
        has_gpus = any(node.resources.get("GPU") for node in nodes)
        if settings.device == "cuda" and not has_gpus:
            raise UserError(
                "cluster.device=cuda, but this cluster has no GPU and can start none. Use cluster.device=cpu."
                + _UNSEEN_AUTOSCALER * (not possible and not is_private)
            )
        on_gpus = has_gpus and settings.device != "cpu"
        workers = settings.workers
        if workers == "auto":  # All GPUs that are there, or else one node's worth of those to come.
            gpus = [node.resources.get("GPU", 0) for node in present], [node.resources.get("GPU", 0) for node in nodes]
            workers = max(1, int(sum(gpus[0]) or max(gpus[1]))) if on_gpus else 1
        least, most = workers if isinstance(workers, tuple) else (max(1, workers),) * 2
        cores = min((cpus for node in nodes if (cpus := node.resources.get("CPU"))), default=1)
        threads = settings.threads or (1 if on_gpus else max(1, int(cores // most)))
        resources: dict[str, float] = {"CPU": threads}
        if is_private and threads * most > cores:  # On one's own machine, workers may share a core.
            resources["CPU"] = math.floor(100 * min(1, cores / most)) / 100
        if on_gpus:
            if settings.gpus_per_worker < 1 < most:
                raise UserError("Workers of one run cannot share a GPU. Use cluster.gpus_per_worker=1 or one worker.")
            resources["GPU"] = settings.gpus_per_worker
        capacity = sum(node.most * _fit(node.resources, resources) for node in nodes)
        if capacity < least:
            raise UserError(
                f"cluster.workers={least} can never start: each worker needs {_describe(resources)}, and this cluster "
                f"{'can grow to hold' if possible else 'holds'} {capacity}. Lower cluster.workers, or enlarge it."
                + _UNSEEN_AUTOSCALER
                * (not possible and not is_private)
            )
        return cls(least, most, resources, threads, is_private, capacity, bool(possible))

    def wait_for_room(self, say: Callable[[str], None], stop: threading.Event) -> int:
        """How many workers can start now, once that is at least `least`; 0 if asked to stop first."""
        began = time.monotonic()
        notice = began + 2
        with Vacancies(self.most, self.resources) as vacancies:
            while (free := vacancies.count(timeout=1.0)) < self.least:
                if stop.is_set():
                    return 0
                if (now := time.monotonic()) > notice:
                    notice = now + WAIT_NOTICE_SECONDS
                    say(
                        f"Waiting for {'the autoscaler to make ' * self.autoscales}room for "
                        f"{plural(self.least, 'worker')} of {_describe(self.resources)}: "
                        f"there is room for {free} after {duration(now - began)}."
                    )
            return vacancies.count(timeout=2.0)  # Nodes that come up together get a moment more.


class Vacancies:
    """Asks Ray for room for so many workers. The autoscaler sees the demand, and what is granted is free."""

    def __init__(self, workers: int, resources: dict[str, float]) -> None:
        self.groups = [placement_group([resources]) for _ in range(workers)]
        self.ready = [group.ready() for group in self.groups]

    def count(self, timeout: float = 0.0) -> int:
        return len(ray.wait(self.ready, num_returns=len(self.ready), timeout=timeout)[0]) if self.ready else 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for group in self.groups:
            remove_placement_group(group)


def _fit(node: dict[str, float], worker: dict[str, float]) -> int:
    # A share of a GPU cannot straddle two.
    gpus = int(node.get("GPU", 0)) * int(1 / worker["GPU"] + 1e-9) if "GPU" in worker else math.inf
    return int(min(gpus, node.get("CPU", 0) / worker["CPU"] + 1e-9))


def _describe(resources: dict[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
