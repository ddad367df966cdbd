"""Runs a function on one node of each kind, or on a group of Ray Train workers. `raylm check` uses both."""

import tempfile
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
import ray.train
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raylm.cluster import worker
from raylm.cluster.mailbox import start_mailbox
from raylm.cluster.resources import WorkerResources
from raylm.cluster.supervisor import describe_cause
from raylm.cluster.trainer import build_trainer, refusal_to_start
from raylm.errors import RaylmError
from raylm.storage import Place
from raylm.terminal import plural, say

if TYPE_CHECKING:
    from raylm.training.distributed import ProcessGroup

GPU_MODEL_PREFIX = "accelerator_type:"  # Ray gives a node a resource such as "accelerator_type:H100".


def on_each_kind_of_node(function: Callable[[str | None, int], Any], resources: WorkerResources) -> dict[str, Any]:
    """Return `function(device_type, threads)` by kind of node, or a `RaylmError` for a node on which it failed.

    The device type is None on a node that has no room for a worker. Such a node may still prepare data.
    """
    if not resources.is_private:
        resources.wait_for_room(say, threading.Event())  # An autoscaler starts the workers' nodes now.

    results = {}
    for kind, node in _one_node_of_each_kind().items():
        holds_worker = all(node["Resources"].get(name, 0) >= need for name, need in resources.per_worker.items())
        reserved = resources.per_worker if holds_worker else {}
        task: Any = ray.remote(_call)
        task = task.options(
            num_cpus=reserved.get("CPU", 0),
            num_gpus=reserved.get("GPU", 0),
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
            max_retries=0,
        )
        device_type = resources.device_type if holds_worker else None
        try:
            results[kind] = ray.get(task.remote(function, device_type, resources.threads))
        except ray.exceptions.RayError as error:
            results[kind] = RaylmError(describe_cause(error))
    return results


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _one_node_of_each_kind() -> dict[str, dict[str, Any]]:
    """Nodes are of one kind if they have the same number of CPUs, and the same number and model of GPUs."""
    nodes: dict[str, dict[str, Any]] = {}
    for node in ray.nodes():
        if not node["Alive"]:
            continue
        resources = node["Resources"]
        kind = plural(int(resources.get("CPU", 0)), "CPU")
        if resources.get("GPU"):
            models = [name.removeprefix(GPU_MODEL_PREFIX) for name in resources if name.startswith(GPU_MODEL_PREFIX)]
            kind += ", " + plural(int(resources["GPU"]), " ".join([*models, "GPU"]))
        nodes.setdefault(kind, node)
    return nodes


def on_process_group(
    function: Callable[[int, "ProcessGroup"], Any], resources: WorkerResources, folder: Place, timeout: float
) -> Any:
    """Call `function(threads, process_group)` on workers that start as a run's do, and return rank 0's result."""
    workers = resources.max_workers if resources.is_private else resources.wait_for_room(say, threading.Event())
    mailbox = start_mailbox()
    work = partial(_run_rank, partial(function, resources.threads), mailbox, timeout)
    try:
        with tempfile.TemporaryDirectory(prefix="raylm-") as local_folder:
            trainer = build_trainer(
                work,
                resources,
                workers=min(workers, resources.capacity),
                run_folder=folder,
                local_folder=local_folder,
                timeout=timeout,
            )
            trainer.fit()
        (result,) = ray.get(mailbox.take.remote())
        return result
    except (ray.train.TrainingFailedError, ray.exceptions.RayError) as error:
        raise refusal_to_start(error) or RaylmError(f"The workers failed: {describe_cause(error)}") from None
    finally:
        ray.kill(mailbox)


def _run_rank(
    function: Callable[["ProcessGroup"], Any], mailbox: Any, timeout: float, rendezvous_file: str | None
) -> None:
    process_group = worker.own_process_group()
    worker.connect_ranks(process_group, rendezvous_file, timeout)
    result = function(process_group)
    if process_group.is_rank_zero:
        ray.get(mailbox.post.remote(result))
