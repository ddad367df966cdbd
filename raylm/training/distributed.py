"""The ranks of a data-parallel run, and the collectives that the loop uses.

With a world size of 1 every collective is a no-op, so `torch.distributed` need not be initialised.
"""

import math
import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from raylm.models.family import Sums

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    """This process's device and its place in torch's default process group."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rank: int = 0
    world_size: int = 1
    node: str = field(default_factory=socket.gethostname)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def connect(self, rendezvous_file: str, timeout: float) -> None:
        """Form torch's default process group with the other ranks, which are on this machine and name the same file."""
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self.device)
        dist.init_process_group(
            backend="nccl" if on_gpu else "gloo",
            init_method=f"file://{rendezvous_file}",
            rank=self.rank,
            world_size=self.world_size,
            timeout=timedelta(seconds=timeout),
        )

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over all ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_reduce_sums(self, sums: Sums) -> Sums:
        """Sum each entry over all ranks, and return the totals on the CPU in float64.

        The entries are packed into one tensor, so this costs one all-reduce and one copy from the device.
        """
        if not sums:
            return {}
        packed = torch.cat([value.to(self.device, torch.float64).flatten() for value in sums.values()])
        packed = self.all_reduce(packed).cpu()
        parts = packed.split([value.numel() for value in sums.values()])
        return {key: part.view(sums[key].shape) for key, part in zip(sums, parts, strict=True)}

    def broadcast_object(self, value: T) -> T:
        """Return rank 0's value on every rank. The other ranks wait until rank 0 gets here."""
        objects = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(objects, src=0, device=self.device)
        return objects[0]

    def broadcast_from_each(self, tensor_by_rank: dict[int, torch.Tensor]) -> None:
        """Overwrite each tensor with the values that it has on the rank under which it is listed."""
        if self.world_size == 1:
            return
        transfers: list[Any] = [dist.broadcast(tensor, rank, async_op=True) for rank, tensor in tensor_by_rank.items()]
        for transfer in transfers:
            transfer.wait()

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's value, by rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        self.all_gather_object(None)

    def side_group(self, timeout: float) -> dist.ProcessGroup | None:
        """Return a second group of all ranks, in which a thread can send Python objects while training goes on."""
        if self.world_size == 1:
            return None
        return dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))

    def all_arrive(self, side_group: dist.ProcessGroup | None) -> bool:
        """Wait for the other ranks to call this too, and return False if the side group's timeout passes first."""
        try:
            if side_group is not None:
                dist.all_reduce(torch.zeros(1), group=side_group)
        except RuntimeError:
            return False
        return True

    def wait_for_rank_zero(self) -> None:
        self.broadcast_object(None)

    def micro_batch_size(self, batch_size: int, requested: int | None) -> int:
        """The requested size, or else the size that gives each rank one micro-batch."""
        return requested or math.ceil(batch_size / self.world_size)

    def split_batch(self, batch_size: int, micro_batch_size: int | None, *, may_shrink: bool = False) -> list[slice]:
        """Cut a batch into micro-batches, assign them round-robin, and return this rank's. It may get none.

        With `may_shrink`, the size is only an upper limit. If the ranks would get unequal numbers of micro-batches,
        each gets an equal part of the batch instead, and cuts that.
        """
        size = self.micro_batch_size(batch_size, micro_batch_size)
        micro_batches = _cut(0, batch_size, size)
        if not may_shrink or len(micro_batches) % self.world_size == 0:
            return micro_batches[self.rank :: self.world_size]
        start = math.ceil(batch_size * self.rank / self.world_size)
        stop = math.ceil(batch_size * (self.rank + 1) / self.world_size)
        return _cut(start, stop, size)

    def most_micro_batches(self, batch_size: int, micro_batch_size: int | None, *, may_shrink: bool = False) -> int:
        """The most micro-batches that `split_batch` gives any rank. Rank 0 always has that many."""
        return len(replace(self, rank=0).split_batch(batch_size, micro_batch_size, may_shrink=may_shrink))


def keep_gloo_from_preempting() -> None:
    """Give gloo's socket threads Linux's batch scheduling policy, under which they preempt no other thread.

    Otherwise such a thread preempts the sending thread and then spins on a lock that the sender holds. On busy cores,
    that costs every all-reduce a whole time slice.
    """
    for name_file in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            if name_file.read_bytes().startswith(b"gloo_tcp_loop"):
                thread_id = int(name_file.parent.name)
                os.sched_setscheduler(thread_id, os.SCHED_BATCH, os.sched_param(0))


def _cut(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def add_sums(total: Sums, more: Sums) -> None:
    """Add `more` to `total`, in place and in float64."""
    for key, value in more.items():
        if key in total:
            total[key] = total[key] + value
        else:
            total[key] = value.double()
