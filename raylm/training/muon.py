"""Muon: SGD with Nesterov momentum, whose update of each matrix is orthogonalised before it is applied.

The method is from Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024). `torch.optim.Muon`
takes one matrix at a time and always iterates in bfloat16, which many CPUs multiply 15 to 40 times slower than float32.
This version batches matrices of the same shape, and uses bfloat16 only on a GPU.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from raylm.ops.orthogonalize import orthogonalize

MAX_STACK_ELEMENTS = 1 << 26  # Bounds the temporary memory: 256 MB for each float32 copy of a stack.


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, momentum: float) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            with_gradients = [matrix for matrix in group["params"] if matrix.grad is not None]
            for matrices in _stacks(with_gradients):
                self._update_stack(matrices, group)

    def _update_stack(self, matrices: list[Tensor], group: dict[str, Any]) -> None:
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        gradients: list[Any] = [matrix.grad for matrix in matrices]
        buffers = [self.state[matrix]["momentum"] for matrix in matrices]

        torch._foreach_lerp_(buffers, gradients, 1 - group["momentum"])
        nesterov_directions = torch._foreach_lerp(gradients, buffers, group["momentum"])
        updates = orthogonalize(torch.stack(nesterov_directions))

        if group["weight_decay"]:
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
        # A tall orthogonal matrix has smaller entries than a square one with as many columns. This makes up for it.
        rows, columns = matrices[0].shape
        shape_scale = max(1, rows / columns) ** 0.5
        torch._foreach_add_(matrices, updates.unbind(), alpha=-group["lr"] * shape_scale)


def _stacks(matrices: list[Tensor]) -> Iterator[list[Tensor]]:
    """Group matrices of the same shape, so that each group is orthogonalised in one batched call."""
    by_shape = defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.shape].append(matrix)
    for shape, same_shape in by_shape.items():
        stack_size = max(1, MAX_STACK_ELEMENTS // shape.numel())
        for start in range(0, len(same_shape), stack_size):
            yield same_shape[start : start + stack_size]
