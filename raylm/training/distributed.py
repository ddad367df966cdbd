"""The ranks of a data-parallel run, and the collectives that the loop uses.

With a world size of 1 every collective is a no-op, so `torch.distributed` need not be initialised.
"""

import math
from dataclasses import dataclass, field
from typing import TypeVar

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

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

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

    def broadcast_flags(self, *flags: bool) -> list[bool]:
        """Return rank 0's flags on every rank. Nothing is pickled, so this is cheap enough for every step."""
        if self.world_size == 1:
            return list(flags)
        tensor = torch.tensor(flags, dtype=torch.uint8, device=self.device)
        dist.broadcast(tensor, src=0)
        return [bool(flag) for flag in tensor.tolist()]

    def wait_for_rank_zero(self) -> None:
        self.broadcast_object(None)

    def micro_batch_size(self, batch_size: int, requested: int | None) -> int:
        """The requested size, or else the size that gives each rank one micro-batch."""
        return requested or math.ceil(batch_size / self.world_size)

    def split_batch(self, batch_size: int, micro_batch_size: int | None) -> list[slice]:
        """Cut a batch into micro-batches, assign them round-robin, and return this rank's. It may get none."""
        size = self.micro_batch_size(batch_size, micro_batch_size)
        micro_batches = [slice(start, min(start + size, batch_size)) for start in range(0, batch_size, size)]
        return micro_batches[self.rank :: self.world_size]


def add_sums(total: Sums, more: Sums) -> None:
    """Add `more` to `total`, in place and in float64."""
    for key, value in more.items():
        if key in total:
            total[key] = total[key] + value
        else:
            total[key] = value.double()
