"""Chooses where a command's work runs, and starts or joins Ray when it is first needed.

There are three places: this process (`cluster.workers=0`), a private cluster that raylm starts on this machine and
ends with the command, and an existing cluster that raylm joins. Ray and torch are imported inside functions here,
because a command that needs neither should not wait for them.
"""

from __future__ import annotations

import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from raylm.artifacts.job import Job
from raylm.artifacts.user_files import RAY_LOG
from raylm.cluster import environment
from raylm.data.mapper import DeviceChoice
from raylm.errors import RaylmError, UserError
from raylm.settings.config import ClusterSettings, seconds_in
from raylm.storage import Place, outages
from raylm.terminal import say
from raylm.training.events import Hooks, Listener

if TYPE_CHECKING:
    from raylm.cluster.resources import WorkerResources
    from raylm.training.distributed import ProcessGroup

NVIDIA_DEVICE_FILE = "/dev/nvidiactl"  # NVIDIA's driver for Linux creates this.


class Cluster:
    """A command's connection to Ray. Use it in a `with` block, whose end also ends a private cluster."""

    def __init__(self, settings: ClusterSettings, needs_ray: bool = False) -> None:
        """A sweep sets `needs_ray`, because Ray places its trials even if they have no Ray Train workers."""
        self.settings = settings
        self.uses_ray = needs_ray or settings.workers != 0
        self.address = settings.address or os.environ.get("RAY_ADDRESS")
        self.is_private = self.address in (None, "", "local") and not _is_ray_running()
        self._cleanup = ExitStack()
        self._is_connected = False
        self._log_folder: Place | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def check(self) -> None:
        """Raise a `UserError` if the settings ask for workers or GPUs that can never be had here."""
        if self.uses_ray and not self.is_private:
            self._check_gpu_nodes()
        elif self.settings.device == "cuda":
            _check_local_gpus(self.settings)
        elif self.uses_ray and self.settings.device == "auto" and _has_gpu_that_torch_cannot_use():
            self._check_gpu_nodes()

    def _check_gpu_nodes(self) -> None:
        if self.worker_resources.on_gpus:  # Computing the resources rejects a request that can never be met.
            from raylm.cluster import preflight

            preflight.check_gpu_nodes()

    def _requiring_gpu(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """If workers get a GPU, make a function that picks its own device fail where torch cannot use that GPU."""
        if not self.worker_resources.on_gpus:
            return function
        from raylm.cluster import preflight

        return partial(preflight.call_with_gpu, function)

    @cached_property
    def worker_resources(self) -> WorkerResources:
        self.connect()
        from raylm.cluster.resources import WorkerResources

        return WorkerResources.for_connected_cluster(self.settings, is_private=self.is_private)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any], /) -> Iterable[Any]:
        """Work like the built-in `map`, but in parallel if Ray is in use."""
        on_gpu = function.on_gpu if isinstance(function, DeviceChoice) and self.settings.device != "cpu" else None
        # One item gains nothing from a cluster on this machine, which takes seconds to start.
        if not self.uses_ray or (self.is_private and len(items) == 1):
            return map(on_gpu or function, items)
        self.connect()
        from raylm.cluster.mapping import map_in_order

        if on_gpu and self.worker_resources.on_gpus:
            return map_in_order(self._requiring_gpu(on_gpu), items, gpus=self.worker_resources.capacity)
        return map_in_order(function, items)

    def spread(self, function: Callable[[int, int], Any]) -> list[Any]:
        """Return `function(rank, world_size)` from each worker. The workers have no process group."""
        if not self.uses_ray:
            return [function(0, 1)]
        resources = self.worker_resources
        from raylm.cluster.mapping import call_on_each_worker

        return call_on_each_worker(self._requiring_gpu(function), resources)

    def on_each_kind_of_node(self, function: Callable[[str | None, int | None], Any]) -> dict[str, Any]:
        """See `raylm.cluster.probing`. Without Ray, the only node is this one, and its kind is ""."""
        if not self.uses_ray:
            return {"": function(_expected_local_device(self.settings), self.settings.threads)}
        resources = self.worker_resources
        from raylm.cluster import probing

        return probing.on_each_kind_of_node(function, resources)

    def on_process_group(self, function: Callable[[int | None, ProcessGroup], Any], folder: Place) -> Any:
        """See `raylm.cluster.probing`. Without Ray, this process forms a group of one."""
        timeout = seconds_in(self.settings.timeout)
        if not self.uses_ray:
            with _group_of_one(self.settings, timeout) as process_group:
                return function(self.settings.threads, process_group)
        resources = self.worker_resources
        from raylm.cluster import probing

        return probing.on_process_group(function, resources, folder, timeout)

    def train(self, job: Job, on_event: Listener, stop: threading.Event) -> bool:
        """Train until the run ends or `stop` is set, and return whether it reached its end."""
        return self.train_function()(job, on_event, stop)

    def train_function(self) -> Callable[[Job, Listener, threading.Event], bool]:
        """Return `train` as a function that can be pickled and called in another process of this cluster."""
        if self.settings.workers == 0:
            return self._requiring_gpu(train_here) if self.uses_ray else train_here
        resources = self.worker_resources
        from raylm.cluster.supervisor import supervise

        return partial(supervise, resources=resources)

    def connect(self, log_to: Place | None = None) -> None:
        """Start or join Ray, unless that is not needed or already done.

        When the `with` block ends, Ray's log records are saved as ray.log in the folder `log_to`.
        """
        self._log_folder = log_to or self._log_folder
        if self._is_connected or not self.uses_ray:
            return
        self._is_connected = True

        # Ray reads some of these variables when it is imported.
        self._cleanup.enter_context(environment.defaulting(environment.EVERY_CLUSTER))
        if self.is_private:
            self._cleanup.enter_context(environment.defaulting(environment.PRIVATE_CLUSTER))
        import ray

        if ray.is_initialized():  # The caller started Ray, and so also handles its logs and its shutdown.
            return

        from raylm.cluster import logs

        self._cleanup.enter_context(self._collecting_logs())
        self._cleanup.callback(ray.shutdown)
        options: dict[str, Any] = {"log_to_driver": False, "logging_format": logs.LOG_FORMAT}
        with _keeping_sigterm_handler():
            if self.is_private:
                self._start_private_cluster(options)
            else:
                self._join_cluster(options)
        logs.log_where_worker_logs_are()

    def _start_private_cluster(self, options: dict[str, Any]) -> None:
        import ray

        from raylm.cluster import internals

        say("Starting Ray on this machine.")
        with internals.loopback_without_dashboard(), _starting_processes_that_ignore_hangups():
            ray.init("local", include_dashboard=False, **options)
        self._cleanup.enter_context(internals.reaping_agents_if_killed())

    def _join_cluster(self, options: dict[str, Any]) -> None:
        import ray

        say(f"Joining the Ray cluster at {self.address}.")
        if "://" in str(self.address):
            source = "cluster.address" if self.settings.address else "RAY_ADDRESS"
            raise UserError(f"{source}={self.address} is for clients. Use `ray job submit`, or host:port.")
        try:
            ray.init(self.address, **options)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            first_line = str(error).strip().splitlines()[0]
            raise UserError(
                f"Cannot join the Ray cluster at {self.address}: {first_line} "
                "Check cluster.address (or RAY_ADDRESS) and the cluster's token."
            ) from None

    @contextmanager
    def _collecting_logs(self) -> Iterator[None]:
        """Collect Ray's log records in a temporary file, and copy it to the log folder at the end.

        That folder may be in an object store, and is not known yet if Ray starts in order to prepare the data.
        """
        from raylm.cluster import logs

        with tempfile.TemporaryDirectory(prefix="raylm-") as folder:
            file = Path(folder, RAY_LOG)
            try:
                with logs.logging_to(file):
                    yield
            finally:
                # Saving the log must neither delay the command's end nor hide how the run ended.
                with outages.without_waiting(), suppress(RaylmError):
                    if self._log_folder and self._log_folder.exists():  # The user may have moved it away.
                        (self._log_folder / RAY_LOG).write(file.read_bytes())


def train_here(job: Job, on_event: Listener, stop: threading.Event) -> bool:
    """Run the training loop in this process, without Ray, and return whether the run reached its end."""
    from raylm.training import hardware, loop
    from raylm.training.distributed import ProcessGroup

    device = hardware.local_device(job.config.cluster.device)
    return loop.train(job, ProcessGroup(device), Hooks(on_event, stop.is_set))


def _expected_local_device(settings: ClusterSettings) -> str:
    """Return the type of device that the user means: "cuda" if the machine has a GPU, even if torch cannot use it."""
    from raylm.training.hardware import local_device

    if settings.device != "auto":
        return settings.device
    has_visible_gpu = os.path.exists(NVIDIA_DEVICE_FILE) and "CUDA_VISIBLE_DEVICES" not in os.environ
    return "cuda" if has_visible_gpu else local_device("auto").type


@contextmanager
def _group_of_one(settings: ClusterSettings, timeout: float) -> Iterator[ProcessGroup]:
    import torch.distributed as dist

    from raylm.training.distributed import ProcessGroup
    from raylm.training.hardware import local_device

    if dist.is_initialized():
        raise UserError("This process is in a torch process group already. Run the check in a process of its own.")
    process_group = ProcessGroup(local_device(settings.device))
    with (
        tempfile.TemporaryDirectory(prefix="raylm-") as folder,
        environment.defaulting(environment.LOOPBACK_COLLECTIVES),
    ):
        try:
            process_group.connect(f"{folder}/rendezvous", timeout)
        except RuntimeError as error:
            raise RaylmError(f"torch cannot form a process group: {error}") from None
        try:
            yield process_group
        finally:
            dist.destroy_process_group()


def _is_ray_running() -> bool:
    """Return whether this process is connected to Ray already, without importing Ray to find out."""
    ray = sys.modules.get("ray")
    return ray is not None and ray.is_initialized()


def _has_gpu_that_torch_cannot_use() -> bool:
    if not os.path.exists(NVIDIA_DEVICE_FILE):
        return False
    import torch

    return not torch.cuda.is_available()


def _check_local_gpus(settings: ClusterSettings) -> None:
    import torch

    from raylm.training.hardware import local_device

    local_device("cuda")  # This raises if there is no GPU at all.
    min_workers = settings.workers[0] if isinstance(settings.workers, tuple) else settings.workers
    gpus = torch.cuda.device_count()
    if isinstance(min_workers, int) and min_workers > gpus:
        raise UserError(f"cluster.workers={min_workers} needs as many GPUs, and this machine has {gpus}. Lower it.")


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """`ray.init` installs a handler that exits at once. If that one is called, this ends the command as Ctrl-C does."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _starting_processes_that_ignore_hangups() -> Iterator[None]:
    """Block SIGHUP in the processes that are started here, as Ray itself blocks SIGINT.

    A terminal that closes signals its whole process group, and the workers must live until they have saved.
    """
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)
