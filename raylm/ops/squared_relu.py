"""The squared ReLU activation, max(x, 0)².

Source: So et al., "Primer: Searching for Efficient Transformers for Language Modeling" (2021).

Shapes: it works element by element, so x may have any shape.
"""

from typing import Any

import torch
from torch import Tensor

from raylm.ops.dispatch import use_fast_path
from raylm.ops.trials import Trial, TrialSetup


def squared_relu_plain(x: Tensor) -> Tensor:
    return x.relu().square()


def squared_relu(x: Tensor) -> Tensor:
    """Compute `squared_relu_plain` with a hand-written backward pass."""
    if use_fast_path("squared_relu", x):
        return _SquaredReLU.apply(x)
    return squared_relu_plain(x)


class _SquaredReLU(torch.autograd.Function):
    """The derivative is 2·max(x, 0). Applying it directly takes two passes over the tensor; autograd takes four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        positive = x.relu()
        ctx.save_for_backward(positive)
        return positive * positive

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Tensor:
        (positive,) = ctx.saved_tensors
        return (grad_y * positive).mul_(2)


def trial(setup: TrialSetup) -> Trial:
    tokens, width = setup.size(small=(64, 64), cpu=(2048, 512), gpu=(16384, 3072))
    return Trial(squared_relu, squared_relu_plain, (setup.randn(tokens, width),), f"{tokens} tokens × {width}")
