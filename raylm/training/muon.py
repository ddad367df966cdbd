"""Muon: SGD with Nesterov momentum, whose update of each matrix is orthogonalised before it is applied.

The method is from Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024). `torch.optim.Muon`
takes one matrix at a time and always iterates in bfloat16, which many CPUs multiply 15 to 40 times slower than float32.
This version batches small matrices of the same shape into stacks, and uses bfloat16 only on a GPU.

Orthogonalising is expensive, so each stack has one owner: the rank that computes its update and broadcasts it. The
stacks do not depend on the world size, so neither does the result. The momentum is cheap to update, so every rank keeps
all of it, and a checkpoint resumes at any world size.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raylm.ops.dispatch import device_type
from raylm.ops.orthogonalize import orthogonalize, orthogonalize_flops
from raylm.training.distributed import ProcessGroup

# A stack of this size keeps a GPU busy. Larger ones would be too few to divide evenly among the ranks.
MAX_STACK_ELEMENTS = 1 << 22


class Stack(NamedTuple):
    """Matrices of one shape and one parameter group, which are orthogonalised in one batched call."""

    matrices: list[Tensor]
    group: dict[str, Any]

    @property
    def flops(self) -> int:
        return len(self.matrices) * orthogonalize_flops(*self.matrices[0].shape)


class Muon(torch.optim.Optimizer):
    """All ranks must call `step` together, with the same gradients."""

    def __init__(
        self, groups: Iterable[dict[str, Any]], lr: float, momentum: float, process_group: ProcessGroup | None = None
    ) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": 0.0})
        self.process_group = process_group or ProcessGroup()

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        stacks = [stack for group in self.param_groups for stack in stacks_of(group)]
        for stack_by_owner in assign_owners(stacks, self.process_group.world_size):
            # Every rank computes its own update before it waits for any other.
            updates = {owner: self._make_update(stack, owner) for owner, stack in stack_by_owner.items()}
            self.process_group.broadcast_from_each(updates)
            for owner, stack in stack_by_owner.items():
                _apply_update(stack, updates[owner])

    def _make_update(self, stack: Stack, owner: int) -> Tensor:
        """Advance the momentum. Return the stack's update on its owner, and a buffer to receive it on other ranks."""
        matrices, group = stack
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        gradients: list[Any] = [matrix.grad for matrix in matrices]
        buffers = [self.state[matrix]["momentum"] for matrix in matrices]
        torch._foreach_lerp_(buffers, gradients, 1 - group["momentum"])

        # A GPU orthogonalises in bfloat16, so sending the result in that type halves the traffic and loses nothing.
        first = matrices[0]
        is_float32_on_gpu = first.dtype == torch.float32 and device_type(first) == "cuda"
        dtype = torch.bfloat16 if is_float32_on_gpu else first.dtype
        if owner != self.process_group.rank:
            return first.new_empty(len(matrices), *first.shape, dtype=dtype)

        nesterov_directions = torch._foreach_lerp(gradients, buffers, group["momentum"])
        return orthogonalize(torch.stack(nesterov_directions)).to(dtype).contiguous()


def assign_owners(stacks: list[Stack], world_size: int) -> Iterator[dict[int, Stack]]:
    """Yield rounds in which each rank owns at most one stack.

    A round takes as long as its slowest stack, so stacks of similar cost go together. Every second round runs through
    the ranks backwards, so that rank 0 does not always get the most expensive one.
    """
    by_cost = sorted(stacks, key=lambda stack: stack.flops, reverse=True)
    ranks = list(range(world_size))
    for start in range(0, len(by_cost), world_size):
        yield dict(zip(ranks, by_cost[start : start + world_size], strict=False))
        ranks.reverse()


def stacks_of(group: dict[str, Any]) -> Iterator[Stack]:
    by_shape = defaultdict(list)
    for matrix in group["params"]:
        if matrix.grad is not None:
            by_shape[matrix.shape].append(matrix)
    for shape, matrices in by_shape.items():
        stack_size = max(1, MAX_STACK_ELEMENTS // shape.numel())
        for start in range(0, len(matrices), stack_size):
            yield Stack(matrices[start : start + stack_size], group)


def _apply_update(stack: Stack, update: Tensor) -> None:
    matrices, group = stack
    if group["weight_decay"]:
        torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
    # A tall orthogonal matrix has smaller entries than a square one with as many columns. This makes up for it.
    rows, columns = matrices[0].shape
    shape_scale = max(1, rows / columns) ** 0.5
    torch._foreach_add_(matrices, update.to(matrices[0].dtype).unbind(), alpha=-group["lr"] * shape_scale)
