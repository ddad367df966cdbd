"""Where work runs: in this process, on a private Ray cluster, or on one that is joined. Ray starts when needed."""

from __future__ import annotations

import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from raylm.artifacts.job import Job
from raylm.errors import RaylmError, UserError
from raylm.settings.config import ClusterSettings
from raylm.storage import Place
from raylm.terminal import say
from raylm.training.events import Hooks, Listener

if TYPE_CHECKING:
    from raylm.cluster.resources import WorkerResources

LOG = "ray.log"
_ALWAYS = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Or `uv run` would have the whole folder uploaded.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # Each reported checkpoint waits for one poll.
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


class Cluster:
    def __init__(self, settings: ClusterSettings, needs_ray: bool = False) -> None:
        """`needs_ray` is for a sweep, whose trials Ray places even if each trains in its own process."""
        self.settings = settings
        self.uses_ray = needs_ray or settings.workers != 0
        self.address = settings.address or os.environ.get("RAY_ADDRESS")
        joins = self.address not in (None, "", "local") or (
            "ray" in sys.modules and sys.modules["ray"].is_initialized()
        )
        self.is_private = not joins
        self._closing = ExitStack()
        self._is_connected = False
        self._log_to: Place | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.close()

    def check(self) -> None:
        """Refuse at once what can never run here."""
        workers = self.settings.workers
        if self.uses_ray and not self.is_private:
            self.crew  # noqa: B018
        elif self.settings.device == "cuda":
            import torch

            from raylm.training.hardware import local_device

            local_device("cuda")
            least = workers[0] if isinstance(workers, tuple) else workers
            if isinstance(least, int) and least > (count := torch.cuda.device_count()):
                raise UserError(f"cluster.workers={least} needs as many GPUs, and this machine has {count}. Lower it.")

    @cached_property
    def crew(self) -> WorkerResources:
        self.connect()
        from raylm.cluster.resources import WorkerResources

        return WorkerResources.fitting(self.settings, self.is_private)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any], /) -> Iterable[Any]:
        if not self.uses_ray:
            return map(function, items)
        self.connect()
        from raylm.cluster.mapping import map_in_order

        return map_in_order(function, items)

    def spread(self, function: Callable[[int, int], Any]) -> list[Any]:
        """The results of `function(rank, workers)` from workers that need not talk to each other."""
        if not self.uses_ray:
            return [function(0, 1)]
        crew = self.crew
        from raylm.cluster.mapping import on_each_worker

        return on_each_worker(function, crew)

    def train(self, job: Job, tell: Listener, stop: threading.Event) -> bool:
        """Whether the run reached its end."""
        if self.settings.workers == 0:
            return train_here(job, tell, stop)
        crew = self.crew
        from raylm.cluster.supervisor import supervise

        return supervise(job, tell, stop, crew)

    def connect(self, log_to: Place | None = None) -> None:
        """Start or join Ray, if that is called for and not done. In the end, its chatter is put in `log_to`."""
        self._log_to = log_to or self._log_to
        if self._is_connected or not self.uses_ray:
            return
        self._is_connected = True
        self._closing.enter_context(_environment(_ALWAYS | (_PRIVATE if self.is_private else {})))
        import ray

        from raylm.cluster import internals

        if ray.is_initialized():  # The caller's own, who also ends it.
            return
        self._closing.enter_context(self._logging_to_file())
        say("Starting Ray on this machine." if self.is_private else f"Joining the Ray cluster at {self.address}.")
        self._closing.callback(ray.shutdown)
        options: dict[str, Any] = {"log_to_driver": False, "configure_logging": False}
        with _keeping_handler(signal.SIGTERM):
            if self.is_private:
                with internals.loopback_without_dashboard():
                    ray.init("local", include_dashboard=False, **options)
                self._closing.enter_context(internals.agents_that_die_with_us())
            else:
                self._join(options)
        logging.getLogger("ray").info("The workers' own logs are in %s on each node.", internals.log_folder())

    def _join(self, options: dict[str, Any]) -> None:
        import ray

        if "://" in str(self.address):
            raise UserError(f"cluster.address={self.address} is for clients. Use `ray job submit`, or host:port.")
        try:
            ray.init(self.address, **options)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise UserError(
                f"Cannot join the Ray cluster at {self.address}: {str(error).strip().splitlines()[0]} "
                "Check cluster.address (or RAY_ADDRESS) and the cluster's token."
            ) from None

    @contextmanager
    def _logging_to_file(self) -> Iterator[None]:
        """Ray's libraries set up their own loggers when imported, so the records are diverted at their source."""
        from raylm.cluster import internals

        with tempfile.TemporaryDirectory(prefix="raylm-") as folder:
            file = Path(folder, LOG)
            try:
                with internals.diverted_logs(file):
                    yield
            finally:
                if self._log_to:
                    with suppress(RaylmError):
                        (self._log_to / LOG).write(file.read_bytes())


def train_here(job: Job, tell: Listener, stop: threading.Event) -> bool:
    from raylm.training import hardware, loop
    from raylm.training.distributed import ProcessGroup

    return loop.train(job, ProcessGroup(hardware.local_device(job.config.cluster.device)), Hooks(tell, stop.is_set))


@contextmanager
def _environment(defaults: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def _keeping_handler(number: int) -> Iterator[None]:
    before = signal.getsignal(number)
    yield
    if threading.current_thread() is threading.main_thread():
        signal.signal(number, before)
