"""The environment variables through which raylm configures Ray, and a way to set them for a while."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

EVERY_CLUSTER = {
    # Under `uv run`, Ray would otherwise upload the whole current folder.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Reporting a checkpoint blocks the workers until the controller's next poll, by default for up to 2 seconds.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # Ray Train would replace `print` in the workers, and each printed line would be logged twice.
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
}
# These keep the workers' all-reduces on loopback.
LOOPBACK_COLLECTIVES = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
PRIVATE_CLUSTER = {
    # Despite its name, this keeps Ray on loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # By default, workers run at a low priority and starve beside other busy programs.
    "RAY_worker_niceness": "0",
    # The only node cannot be preempted, and Ray Train's watcher would cost one more process at each start.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    **LOOPBACK_COLLECTIVES,
}


@contextmanager
def overriding(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables for the length of the block."""
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)


@contextmanager
def defaulting(variables: dict[str, str]) -> Iterator[None]:
    """Like `overriding`, but a variable that the user has set keeps its value."""
    unset = {name: value for name, value in variables.items() if name not in os.environ}
    with overriding(unset):
        yield
