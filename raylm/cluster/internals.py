"""Everything that raylm needs from Ray and cannot get through its public interface.

Look here first when Ray is upgraded. Each function says why it is needed, so that it can go once Ray offers a
public way.
"""

import atexit
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray
import yaml
from ray._private import ray_constants, state
from ray._private.node import Node

from raylm.cluster import reaper
from raylm.errors import RaylmError

_DEFAULT_MAX_WORKERS = 2  # What Ray's cluster launcher assumes if a cluster file has no `max_workers`.
_GCS_TIMEOUT_SECONDS = 30


class NodeType(NamedTuple):
    """A kind of node, and how many such nodes the cluster has or may start."""

    resources: dict[str, float]
    max_count: int


@contextmanager
def loopback_without_dashboard() -> Iterator[None]:
    """Make a `ray.init` inside this block listen on loopback only and start no dashboard process.

    Even with `include_dashboard=False`, Ray starts that process, and it probes the metadata addresses of AWS, GCP and
    Azure. Ray has an environment variable for loopback, but reads it only on import, which may have happened already.
    """
    start_api_server = Node.start_api_server
    allows_other_nodes = ray_constants.ENABLE_RAY_CLUSTER
    Node.start_api_server = lambda *arguments, **options: None  # type: ignore[method-assign]
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        Node.start_api_server = start_api_server  # type: ignore[method-assign]
        ray_constants.ENABLE_RAY_CLUSTER = allows_other_nodes


@contextmanager
def reaping_agents_if_killed() -> Iterator[None]:
    """End the private cluster's two agent processes at once if this process is killed inside the block.

    The rest of the cluster dies with this process. The agents would stay for another minute, trying to report the
    raylet's death to a cluster that is gone. Ray has no setting for that timeout.
    """
    command = [sys.executable, "-P", reaper.__file__, ray.get_runtime_context().get_session_name()]
    # The reaper has its own session, so a signal to this terminal's process group does not reach it.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            yield
        finally:
            process.kill()


def drop_placement_group_cleaner(trainer: Any) -> None:
    """Keep a trainer from starting the actor that frees its resources if its controller dies.

    That actor needs the dashboard. Without one, it only slows the start and logs a warning every second.
    """
    default_callbacks = trainer._create_default_callbacks

    def callbacks_without_cleaner() -> list[Any]:
        return [callback for callback in default_callbacks() if "Cleaner" not in type(callback).__name__]

    trainer._create_default_callbacks = callbacks_without_cleaner


def skip_controller_teardown() -> Any:
    """Return a callback that makes Ray Train's controller exit without running C++ destructors.

    Those destructors can deadlock after training has ended, and the process then stays for ever. Ray's public
    `UserCallback` has no hook that is sure to be called.

    The controller also stops writing its list of checkpoints, which raylm writes instead. Ray's would name pruned
    checkpoints, and an outage of the store while it is written would end the workers.
    """
    from ray.train.v2._internal.execution.callback import ControllerCallback
    from ray.train.v2._internal.execution.checkpoint.checkpoint_manager import CheckpointManager

    class SkipTeardown(ControllerCallback):
        def after_controller_start(self, train_run_context: Any) -> None:
            atexit.register(os._exit, 0)
            CheckpointManager._write_state_to_storage = lambda self: None  # type: ignore[method-assign]

    return SkipTeardown()


def draining_nodes() -> set[str]:
    """Return the ids of the nodes that are about to be taken away, such as preempted spot instances.

    Ray's public `get_preemption_info` works only inside workers, and makes them all wait for each other.
    """
    return set(state.state.get_draining_nodes())


def autoscaler_node_types() -> list[NodeType]:
    """Return the nodes that the autoscaler may start, and the head.

    No interface gives these limits, but the autoscaler is a process on the head whose command line names the cluster
    file. The list is empty on a cluster of fixed size, and on any machine but the head.
    """
    cluster_file = _find_cluster_file()
    if cluster_file is None:
        return []

    config = yaml.safe_load(cluster_file.read_bytes())
    cluster_limit = config.get("max_workers", _DEFAULT_MAX_WORKERS)
    node_types = []
    for name, node_type in config["available_node_types"].items():
        if name == config["head_node_type"]:
            max_count = 1
        else:
            max_count = min(cluster_limit, node_type.get("max_workers", cluster_limit))
        node_types.append(NodeType(node_type.get("resources", {}), max_count))
    return node_types


def _find_cluster_file() -> Path | None:
    """Return the file that this cluster's autoscaler was started with, if it runs on this machine."""
    address = ray.get_runtime_context().gcs_address
    for process in psutil.process_iter(["cmdline"]):
        options = {}
        for argument in process.info["cmdline"] or []:
            name, _, value = argument.partition("=")
            options[name] = value
        if options.get("--gcs-address") == address and options.get("--autoscaling-config"):
            return Path(options["--autoscaling-config"]).expanduser()
    return None


def worker_node_addresses(head_address: str) -> dict[str, str]:
    """Return the IP address of each live node but the head, by node id.

    The public `ray.nodes` works only after `ray.init`, which would list the caller as a job for as long as it runs.
    """
    with _gcs_client(head_address) as client:
        nodes = client.get_all_node_info(timeout=_GCS_TIMEOUT_SECONDS).values()
    workers = [node for node in nodes if node.state == node.ALIVE and not node.is_head_node]
    return {node.node_id.hex(): node.node_manager_address for node in workers}


def drain_for_preemption(head_address: str, node_ids: list[str], deadline: datetime) -> None:
    """Tell Ray that these nodes will be gone at the deadline. Only the hidden command `ray drain-node` does that."""
    from ray.core.generated.autoscaler_pb2 import DrainNodeReason  # type: ignore[attr-defined]

    reason = DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION
    with _gcs_client(head_address) as client:
        for node_id in node_ids:
            is_accepted, why_not = client.drain_node(node_id, reason, "spot notice", int(deadline.timestamp() * 1000))
            if not is_accepted:
                raise RaylmError(f"Ray refused to drain the node {node_id}: {why_not}")


@contextmanager
def _gcs_client(head_address: str) -> Iterator[Any]:
    """Yield a client of the head's control service, and turn its failures into a `RaylmError`."""
    try:
        yield ray._raylet.GcsClient(address=head_address)  # type: ignore[attr-defined]
    except (ray.exceptions.RayError, OSError, ValueError) as error:
        raise RaylmError(f"The request to Ray's head at {head_address} failed: {error}") from None
