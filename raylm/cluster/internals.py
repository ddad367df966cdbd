"""All that raylm needs of Ray and cannot get through its public interface. Look here first when Ray is upgraded."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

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


def log_folder() -> str:
    return worker.global_worker.node.get_logs_dir_path()


def autoscaler_node_types() -> list[NodeType]:
    """What the autoscaler may start, the head included. Empty for a fixed cluster."""
    config = state.state.get_cluster_config()
    groups = config.node_group_configs if config else []
    return [NodeType(dict(group.resources), 10**6 if group.max_count < 0 else group.max_count) for group in groups]


def draining_nodes() -> set[str]:
    """Nodes that have had notice, as of a spot machine's preemption."""
    return set(state.state.get_draining_nodes())
