"""All that raylm needs of Ray and cannot get through its public interface. Look here first when Ray is upgraded."""

import atexit
import logging
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import psutil
import ray
import yaml
from ray._private import ray_constants, state, worker
from ray._private.node import Node


class NodeType(NamedTuple):
    resources: dict[str, float]
    most: int


@contextmanager
def loopback_without_dashboard() -> Iterator[None]:
    """For `ray.init`. Even when switched off, the dashboard's process starts and probes clouds' metadata addresses."""
    with patch.object(Node, "start_api_server"), patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def agents_that_die_with_us() -> Iterator[None]:
    """If this process is killed, its cluster dies too, but for two agents that try to report that for a minute."""
    (raylet,) = worker.global_worker.node.all_processes[ray_constants.PROCESS_TYPE_RAYLET]
    children = [it.as_dict(["pid", "cmdline"]) for it in psutil.Process(raylet.process.pid).children()]
    agents = [it["pid"] for it in children if re.search(r"(Agent|agent\.py|agent/main\.py)\b", str(it["cmdline"]))]
    watcher = ["sh", "-c", 'read _; kill -KILL "$@"', "sh", *map(str, agents)]  # Its input ends when we do.
    with subprocess.Popen(watcher, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def diverted_logs(file: Path) -> Iterator[None]:
    """Send the records of all of Ray's loggers to a file instead of their handlers."""
    handler = logging.FileHandler(file, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    usual = logging.Logger.callHandlers

    def divert(logger: logging.Logger, record: logging.LogRecord) -> None:
        if logger.name.partition(".")[0] == "ray":
            handler.handle(record)
        else:
            usual(logger, record)

    try:
        with patch.object(logging.Logger, "callHandlers", divert):
            yield
    finally:
        handler.close()


def drop_placement_group_cleaner(trainer: Any) -> None:
    """Its actor needs the dashboard. Without one it only slows the start, and logs a warning each second."""
    usual = trainer._create_default_callbacks
    trainer._create_default_callbacks = lambda: [it for it in usual() if "Cleaner" not in type(it).__name__]


def controller_without_teardown() -> Any:
    """A callback for Ray Train's controller. When all is done, Ray's C++ destructors can deadlock and orphan it."""
    from ray.train.v2._internal.execution.callback import ControllerCallback

    class SkipTeardown(ControllerCallback):
        def after_controller_start(self, train_run_context: Any) -> None:
            atexit.register(os._exit, 0)

    return SkipTeardown()


def log_folder() -> str:
    return worker.global_worker.node.get_logs_dir_path()


def autoscaler_node_types() -> list[NodeType]:
    """What the autoscaler may start, the head included. Empty for a fixed cluster, or from anywhere but the head.

    No interface gives these limits. The autoscaler is a process on the head, whose command line names their file.
    """
    address = ray.get_runtime_context().gcs_address
    for process in psutil.process_iter(["cmdline"]):
        options = dict(word.partition("=")[::2] for word in process.info["cmdline"] or [])
        if options.get("--gcs-address") == address and (file := options.get("--autoscaling-config")):
            config = yaml.safe_load(Path(file).expanduser().read_bytes())
            most = config.get("max_workers", 2)
            return [
                NodeType(
                    kind.get("resources", {}),
                    min(most, kind.get("max_workers", most)) if name != config["head_node_type"] else 1,
                )
                for name, kind in config["available_node_types"].items()
            ]
    return []


def draining_nodes() -> set[str]:
    """Nodes that have had notice, as of a spot machine's preemption."""
    return set(state.state.get_draining_nodes())
