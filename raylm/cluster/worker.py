"""What each Ray Train worker runs: it enters the process group, calls the training loop, and reports to the mailbox.

The driver imports this module in order to name `run_worker`, so torch is imported only inside the functions.
"""

from __future__ import annotations

import re
import time
import traceback
from typing import TYPE_CHECKING, Any

import ray
import ray.train
from ray.train import Checkpoint, CheckpointUploadMode

from raylm.artifacts.job import Job
from raylm.cluster.mailbox import LoopEnded, WorkerArrived, WorkerFailed
from raylm.data.loader import BatchLoader
from raylm.errors import RaylmError
from raylm.settings.config import seconds_in
from raylm.storage import Place
from raylm.storage.place import as_storage_error
from raylm.training.events import Event, Hooks, Stepped

if TYPE_CHECKING:
    from raylm.training.distributed import ProcessGroup

PROGRESS_INTERVAL_SECONDS = 0.5  # Often enough for a progress bar. Steps can be far more frequent.
# The errors that a worker sees when another worker dies or hardware fails. A restart can fix these and no others.
_TRANSIENT_ERROR = re.compile(
    "gloo/transport|Connection (closed|reset)|NCCL|ECC error|NVLink error|unspecified launch failure"
    "|busy or unavailable|system not yet initialized|launch timed out"
)


def run_worker(job: Job, mailbox: Any, rendezvous_file: str | None) -> None:
    """Train as one rank."""
    from raylm.training import loop

    process_group = own_process_group()
    runtime_context = ray.get_runtime_context()
    mailbox.post.remote(WorkerArrived(runtime_context.get_node_id(), runtime_context.get_placement_group_id() or ""))
    # The loop asks after every step whether to stop. Looking at this future costs no call to the mailbox.
    stop_request = mailbox.wait_for_stop.remote().future()
    hooks = Hooks(_EventSender(mailbox), stop_request.done, _report_checkpoint)

    try:
        connect_ranks(process_group, rendezvous_file, seconds_in(job.config.cluster.timeout))
        finished = loop.train(job, process_group, hooks)
    except Exception as error:
        fatal_error = _as_fatal_error(error, process_group.rank)
        if fatal_error:
            ray.get(mailbox.post.remote(WorkerFailed(fatal_error)))  # Wait for delivery, since this worker will end.
        raise

    if process_group.is_rank_zero:
        ray.get(mailbox.post.remote(LoopEnded(finished)))


def fetch_shards(job: Job, step: int) -> None:
    """Bring a step's shards into the cache of a node that is about to join the run."""
    job.dataset.fetch()
    BatchLoader(job.dataset, job.config, job.shuffle_shards).fetch(step)


class _EventSender:
    """Posts the loop's events to the mailbox, but leaves out steps that closely follow the last one posted."""

    def __init__(self, mailbox: Any) -> None:
        self.mailbox = mailbox
        self.step_sent_at = 0.0

    def __call__(self, event: Event) -> None:
        if isinstance(event, Stepped):
            now = time.monotonic()
            if now - self.step_sent_at < PROGRESS_INTERVAL_SECONDS:
                return
            self.step_sent_at = now
        self.mailbox.post.remote(event)


def own_process_group() -> ProcessGroup:
    """Return the device and the rank that Ray Train has given this worker."""
    from ray.train.torch import get_device

    from raylm.training.distributed import ProcessGroup

    context = ray.train.get_context()
    return ProcessGroup(get_device(), context.get_world_rank(), context.get_world_size())


def connect_ranks(process_group: ProcessGroup, rendezvous_file: str | None, timeout: float) -> None:
    """Connect to the other ranks. Without a `rendezvous_file`, Ray Train must have done so already."""
    from raylm.training.distributed import keep_gloo_from_preempting

    if rendezvous_file:
        process_group.connect(rendezvous_file, timeout)
    keep_gloo_from_preempting()


def _as_fatal_error(error: Exception, rank: int) -> RaylmError | None:
    """Return the error with which the run should end, or None if a restart may help."""
    if isinstance(error, RaylmError):
        return error
    if is_transient(error):
        return None
    details = "".join(traceback.format_exception(error))
    bug = RaylmError(f"Worker {rank} failed in a way that a restart would repeat.\n{details}")
    return as_storage_error(error) or bug


def is_transient(error: Exception) -> bool:
    """Return whether the error comes from a lost peer or failing hardware, and not from a bug."""
    import torch.distributed as dist

    if isinstance(error, dist.DistError | ray.exceptions.RayError):
        return True
    return isinstance(error, RuntimeError) and bool(_TRANSIENT_ERROR.search(str(error)))


def _report_checkpoint(place: Place, metrics: dict[str, Any]) -> None:
    """Tell Ray Train about a checkpoint that the loop has already written. Every rank must call this."""
    is_rank_zero = ray.train.get_context().get_world_rank() == 0
    ray.train.report(
        metrics,
        checkpoint=Checkpoint(place.path, place.filesystem) if is_rank_zero else None,
        checkpoint_upload_mode=CheckpointUploadMode.NO_UPLOAD,
        delete_local_checkpoint_after_upload=False,
    )
