"""The workers of a run, and the few things that they do together. A team of one needs no process group."""

from dataclasses import dataclass, field
from typing import TypeVar

import torch
import torch.distributed as dist

from raylm.models.family import Sums

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rank: int = 0
    world_size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_reduce_sums(self, sums: Sums) -> Sums:
        """Over all workers, on the host, in one exchange and one read from the device."""
        if not sums:
            return {}
        flat = torch.cat([value.to(self.device, torch.float64).flatten() for value in sums.values()])
        if self.world_size > 1:
            dist.all_reduce(flat)
        parts = flat.cpu().split([value.numel() for value in sums.values()])
        return {key: part.view(value.shape) for (key, value), part in zip(sums.items(), parts, strict=True)}

    def join(self, tensor: torch.Tensor) -> torch.Tensor:
        """Fill in, in place, what the other workers have where this one has zeros."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def leaders(self, value: T) -> T:
        """The leader's value. The others wait for it."""
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, 0, device=self.device)
        return box[0]

    def leaders_flags(self, *flags: bool) -> list[bool]:
        """`leaders`, cheap enough for every step."""
        if self.world_size == 1:
            return list(flags)
        tensor = torch.tensor(flags, dtype=torch.uint8, device=self.device)
        dist.broadcast(tensor, 0)
        return [bool(flag) for flag in tensor.tolist()]

    def split_batch(self, rows: int, size: int | None) -> list[slice]:
        """This worker's micro-batches of so many rows. There may be none."""
        size = size or -(-rows // self.world_size)
        return [slice(start, min(start + size, rows)) for start in range(0, rows, size)][self.rank :: self.world_size]


def add_sums(total: Sums, more: Sums) -> None:
    for key, value in more.items():
        total[key] = total[key] + value if key in total else value.double()
