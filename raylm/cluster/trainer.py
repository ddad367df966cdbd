"""One group of Ray Train workers, each of which runs the loop."""

import os
import re
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
import ray.train
import torch.distributed as dist
from ray.train import Checkpoint, CheckpointUploadMode
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig

from raylm.artifacts.job import Job
from raylm.cluster import internals
from raylm.cluster.mailbox import Arrived, Ended, Failed
from raylm.cluster.resources import WorkerResources
from raylm.errors import RaylmError
from raylm.storage import Place
from raylm.training.events import Event, Hooks, Stepped

PROGRESS_SECONDS = 0.5
# What a worker sees when another dies or a machine fails. A restart can mend that, and nothing else.
_TRANSIENT = re.compile(r"gloo/transport|Connection (closed|reset)|NCCL|ECC error|unspecified launch failure")


class _NoRendezvous(Backend):
    share_cuda_visible_devices = True


@dataclass
class _MeetingInAFile(TorchConfig):
    """Torch's rendezvous server listens on every address. On a private cluster, the workers meet in a file instead."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoRendezvous


def trainer_for(job: Job, crew: WorkerResources, workers: int, mailbox: Any, meeting: str | None) -> TorchTrainer:
    # Ray's own list of checkpoints is not the truth, and a torn or stale one would keep it from starting.
    (job.run.place / "checkpoint_manager_snapshot.json").remove()
    cluster = job.config.cluster.model_copy(update={"threads": crew.threads})
    job = replace(job, config=job.config.model_copy(update={"cluster": cluster}))
    return TorchTrainer(
        partial(_work, job, mailbox, meeting),
        torch_config=_MeetingInAFile() if meeting else TorchConfig(),
        scaling_config=ScalingConfig(num_workers=workers, use_gpu=crew.on_gpus, resources_per_worker=crew.resources),
        run_config=RunConfig(  # type: ignore[arg-type]
            name=job.run.place.name,
            storage_path=job.run.place.parent.path,
            storage_filesystem=job.run.place.filesystem,
            # Ray would retry bugs too, and never forget a failure. The supervisor decides instead.
            failure_config=FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0),
            callbacks=[internals.controller_without_teardown()],
        ),
    )


def _work(job: Job, mailbox: Any, meeting: str | None) -> None:
    from raylm.training import loop
    from raylm.training.distributed import ProcessGroup

    context = ray.train.get_context()
    process_group = ProcessGroup(get_device(), context.get_world_rank(), context.get_world_size())
    here = ray.get_runtime_context()
    mailbox.post.remote(Arrived(here.get_node_id(), here.get_placement_group_id() or ""))
    stop = mailbox.wait_for_stop.remote().future()
    told = 0.0

    def tell(event: Event) -> None:
        nonlocal told
        if isinstance(event, Stepped):
            if time.monotonic() - told < PROGRESS_SECONDS:
                return
            told = time.monotonic()
        mailbox.post.remote(event)

    try:
        if meeting and process_group.world_size > 1:
            backend = "nccl" if process_group.device.type == "cuda" else "gloo"
            dist.init_process_group(
                backend, f"file://{meeting}", rank=process_group.rank, world_size=process_group.world_size
            )
        _calm_gloo()
        finished = loop.train(job, process_group, Hooks(tell, stop.done, _report_checkpoint))
    except Exception as error:
        if isinstance(error, RaylmError):
            ray.get(mailbox.post.remote(Failed(error)))
        elif not is_transient(error):
            bug = RaylmError(
                f"Worker {process_group.rank} failed in a way that a restart would repeat.\n{traceback.format_exc()}"
            )
            ray.get(mailbox.post.remote(Failed(bug)))
        raise
    if process_group.is_rank_zero:
        ray.get(mailbox.post.remote(Ended(finished)))


def _calm_gloo() -> None:
    """Gloo's socket thread preempts the sender and then spins on its lock, which on busy cores costs each exchange a
    time slice. Linux lets no batch thread preempt."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            if name.read_bytes().startswith(b"gloo_tcp_loop"):
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))


def is_transient(error: Exception) -> bool:
    if isinstance(error, dist.DistError | ray.exceptions.RayError):
        return True
    return isinstance(error, RuntimeError) and bool(_TRANSIENT.search(str(error)))


def _report_checkpoint(place: Place, step: int) -> None:
    is_rank_zero = ray.train.get_context().get_world_rank() == 0
    ray.train.report(
        {"step": step},
        Checkpoint(place.path, place.filesystem) if is_rank_zero else None,
        checkpoint_upload_mode=CheckpointUploadMode.NO_UPLOAD,
        delete_local_checkpoint_after_upload=False,
    )
