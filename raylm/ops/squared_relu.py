"""max(x, 0)²."""

from typing import Any

import torch
from torch import Tensor


def squared_relu_plain(x: Tensor) -> Tensor:
    return x.relu().square()


def squared_relu(x: Tensor) -> Tensor:
    return squared_relu_plain(x) if torch.compiler.is_compiling() else _SquaredReLU.apply(x)


class _SquaredReLU(torch.autograd.Function):
    """The slope is 2·max(x, 0), which takes two passes where autograd takes four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        positive = x.relu()
        ctx.save_for_backward(positive)
        return positive * positive

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Tensor:
        return (d_y * ctx.saved_tensors[0]).mul_(2)
