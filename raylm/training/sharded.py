"""Helpers for tensors that may be sharded. FSDP gives each rank some of a parameter's rows, wrapped in a `DTensor`."""

from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # Asking for the class would import it, which takes a second.


def local(tensor: Tensor) -> Tensor:
    """Return this rank's rows, which share their memory with the sharded tensor. A plain tensor is all local."""
    if not is_sharded(tensor):
        return tensor
    sharded: Any = tensor
    with torch.no_grad():
        return sharded.to_local()


def shard_like(whole: Tensor, parameter: Tensor) -> Tensor:
    """Shard a tensor that has a parameter's shape as that parameter is. Every rank has the whole, so none is sent."""
    if not is_sharded(parameter):
        return whole
    from torch.distributed.tensor import distribute_tensor

    sharded: Any = parameter
    return distribute_tensor(whole, sharded.device_mesh, sharded.placements, src_data_rank=None).clone()
