"""Muon: SGD with Nesterov momentum, whose update of each matrix is orthogonalised before it is applied.

The method is from Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024). `torch.optim.Muon`
takes one matrix at a time and always iterates in bfloat16, which many CPUs multiply 15 to 40 times slower than float32.
This version batches small matrices of the same shape into stacks, and uses bfloat16 only on a GPU.

Orthogonalising is expensive, so each stack has one owner: the rank that computes its update and broadcasts it. The
stacks do not depend on the world size, so neither does the result. The momentum is cheap to update, so every rank keeps
all of it, and a checkpoint resumes at any world size.

Under FSDP, each rank has only some rows of each matrix and of its momentum. The owner then gathers the stack's rows,
and sends each rank its rows of the update.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from raylm.ops.dispatch import device_type
from raylm.ops.orthogonalize import orthogonalize, orthogonalize_flops
from raylm.training.distributed import ProcessGroup
from raylm.training.sharded import is_sharded, local

# A stack of this size keeps a GPU busy. Larger ones would be too few to divide evenly among the ranks.
MAX_STACK_ELEMENTS = 1 << 22


class Stack(NamedTuple):
    """Matrices of one shape and one parameter group, which are orthogonalised in one batched call."""

    matrices: list[Tensor]
    group: dict[str, Any]

    @property
    def flops(self) -> int:
        return len(self.matrices) * orthogonalize_flops(*_matrix_shape(self.matrices[0]))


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
        if stacks and is_sharded(stacks[0].matrices[0]):
            self._step_sharded(stacks)
            return
        for stack_by_owner in assign_owners(stacks, self.process_group.world_size):
            # Every rank computes its own update before it waits for any other.
            updates = {owner: self._make_update(stack, owner) for owner, stack in stack_by_owner.items()}
            self.process_group.broadcast_from_each(updates)
            for owner, stack in stack_by_owner.items():
                _apply_update(stack, updates[owner])

    def _make_update(self, stack: Stack, owner: int) -> Tensor:
        """Advance the momentum. Return the stack's update on its owner, and a buffer to receive it on other ranks."""
        self._advance_momentum(stack)
        first = stack.matrices[0]
        if owner != self.process_group.rank:
            return first.new_empty(len(stack.matrices), *_matrix_shape(first), dtype=_update_dtype(first))
        return orthogonalize(self._nesterov_directions(stack)).to(_update_dtype(first)).contiguous()

    def _step_sharded(self, stacks: list[Stack]) -> None:
        group = cast(Any, stacks[0].matrices[0]).device_mesh.get_group("shard")
        for stack_by_owner in assign_owners(stacks, group.size()):
            gathered = {}
            for owner, stack in stack_by_owner.items():
                self._advance_momentum(stack)
                gathered[owner] = _gather_rows(self._nesterov_directions(stack), len(stack.matrices[0]), owner, group)

            updates = {owner: orthogonalize(whole) for owner, whole in gathered.items() if whole is not None}
            for owner, stack in stack_by_owner.items():
                _apply_update(stack, _scatter_rows(updates.get(owner), stack, owner, group))

    def _advance_momentum(self, stack: Stack) -> None:
        for matrix in stack.matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        torch._foreach_lerp_(self._momenta(stack), _gradients(stack), 1 - stack.group["momentum"])

    def _nesterov_directions(self, stack: Stack) -> Tensor:
        directions = torch._foreach_lerp(_gradients(stack), self._momenta(stack), stack.group["momentum"])
        return torch.stack(directions).flatten(2)

    def _momenta(self, stack: Stack) -> list[Tensor]:
        return [local(self.state[matrix]["momentum"]) for matrix in stack.matrices]


def _matrix_shape(weight: Tensor) -> tuple[int, int]:
    """A convolution's filters count as a matrix with one row for each output channel, as in the original Muon."""
    return len(weight), math.prod(weight.shape[1:])


def _gradients(stack: Stack) -> list[Tensor]:
    return [local(cast(Tensor, matrix.grad)) for matrix in stack.matrices]


def _update_dtype(matrix: Tensor) -> torch.dtype:
    """A GPU orthogonalises in bfloat16, so sending the result in that type halves the traffic and loses nothing."""
    return torch.bfloat16 if matrix.dtype == torch.float32 and device_type(matrix) == "cuda" else matrix.dtype


def _padded(stacked: Tensor, rows: int) -> Tensor:
    """Collectives need equal sizes, and the last ranks may have fewer rows."""
    return F.pad(stacked, (0, 0, 0, rows - stacked.shape[1]))


def _gather_rows(own_rows: Tensor, total_rows: int, owner: int, group: dist.ProcessGroup) -> Tensor | None:
    """Return the whole stack on its owner, and None on the other ranks."""
    own_rows = _padded(own_rows, math.ceil(total_rows / group.size()))
    by_rank = [torch.empty_like(own_rows) for _ in range(group.size())] if owner == group.rank() else None
    dist.gather(own_rows, by_rank, group=group, group_dst=owner)
    return torch.cat(by_rank, dim=1)[:, :total_rows].contiguous() if by_rank else None


def _scatter_rows(update: Tensor | None, stack: Stack, owner: int, group: dist.ProcessGroup) -> Tensor:
    """Return this rank's rows of the update, which only the owner has."""
    total_rows, columns = _matrix_shape(stack.matrices[0])
    rows = math.ceil(total_rows / group.size())
    own_matrix = local(stack.matrices[0])
    received = own_matrix.new_empty(len(stack.matrices), rows, columns, dtype=_update_dtype(own_matrix))
    by_rank = None
    if update is not None:
        by_rank = [part.to(received.dtype).contiguous() for part in _padded(update, rows * group.size()).split(rows, 1)]
    dist.scatter(received, by_rank, group=group, group_src=owner)
    return received[:, : len(own_matrix)]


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
    group = stack.group
    matrices = [local(matrix) for matrix in stack.matrices]
    if group["weight_decay"]:
        torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
    # A tall orthogonal matrix has smaller entries than a square one with as many columns. This makes up for it.
    rows, columns = _matrix_shape(stack.matrices[0])
    shape_scale = max(1, rows / columns) ** 0.5
    updates = update.to(matrices[0].dtype).unflatten(2, matrices[0].shape[1:]).unbind()
    torch._foreach_add_(matrices, updates, alpha=-group["lr"] * shape_scale)
