"""Checks that a node's torch can use its GPU, and chooses the network interface on which its workers meet.

Ray counts GPUs through NVIDIA's management library. So it offers a GPU even where torch cannot use one.
"""

import os
import socket
from collections.abc import Callable
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raylm.errors import UserError

NODE_CHECK_SECONDS = 120.0  # A node that takes longer to import torch is checked again when its workers start.


def gpu_problem() -> str | None:
    """Return why torch cannot use a GPU in this process, or None if it can."""
    import torch

    if torch.cuda.is_available():
        return None
    if torch.version.cuda is None:
        cause = "That build has no CUDA. Install a CUDA build of torch there"
    else:
        cause = (
            f"That build needs an NVIDIA driver for CUDA {torch.version.cuda}, and a container must be given the GPU. "
            "Check both with `nvidia-smi` there"
        )
    return (
        f"Ray offers a GPU on the node {socket.gethostname()}, but torch {torch.__version__} cannot use it. "
        f"{cause}, or use cluster.device=cpu."
    )


def call_with_gpu(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that was given a GPU, and that would otherwise fall back to the CPU without a word."""
    if problem := gpu_problem():
        raise UserError(problem)
    return function(*arguments)


def check_gpu_nodes() -> None:
    """Raise a `UserError` if torch cannot use the GPUs of a node that is up."""
    # The task reserves nothing, so it does not wait for GPUs that another job holds. Ray may then hide the GPUs from
    # it, which this variable prevents. With `max_calls=1`, the process ends and frees the memory that torch took.
    keep_gpus_visible = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    task: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0, runtime_env=keep_gpus_visible)(gpu_problem)
    checks = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote()
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("GPU")
    ]
    if not checks:
        return

    answered, unanswered = ray.wait(checks, num_returns=len(checks), timeout=NODE_CHECK_SECONDS)
    for check in unanswered:
        ray.cancel(check, force=True)
    for check in answered:
        try:
            problem = ray.get(check)
        except ray.exceptions.RayTaskError as error:
            raise UserError(f"A GPU node cannot run raylm. Check its installation: {error.cause}") from None
        except ray.exceptions.RayError:  # The node has left, so no worker will start on it.
            continue
        if problem:
            raise UserError(problem)


def check_worker_gpus(worker_group: Any) -> None:
    """Raise a `UserError` if a worker of this Ray Train group was given a GPU that its torch cannot use."""
    if not worker_group.get_resources_per_worker().get("GPU"):
        return
    for problem in worker_group.execute(gpu_problem):
        if problem:
            raise UserError(problem)


def bind_gloo_to_ray_address() -> None:
    """Make gloo use the interface that has this node's Ray address, unless the user has chosen one.

    By default, gloo binds to the address of the host name. Ubuntu maps that to 127.0.1.1, which no other node reaches.
    """
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    interface = local_interfaces().get(ray.util.get_node_ip_address())
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def local_interfaces() -> dict[str, str]:
    """Return the name of the network interface for each IP address of this machine."""
    return {
        entry.address.partition("%")[0]: interface  # A link-local IPv6 address ends with "%" and its interface.
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }
