"""RMS normalisation without a weight: x / √(mean(x²) + ε), computed in at least float32.

Source: Zhang and Sennrich, "Root Mean Square Layer Normalization" (2019).

Shapes: x and the result are [..., width], and the mean is taken over the last dimension.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raylm.ops import upcast
from raylm.ops.dispatch import use_fast_path
from raylm.ops.trials import Trial, TrialSetup


def rms_norm_plain(x: Tensor, eps: float) -> Tensor:
    mean_square = upcast(x).square().mean(-1, keepdim=True)
    return (upcast(x) * torch.rsqrt(mean_square + eps)).to(x.dtype)


def rms_norm(x: Tensor, eps: float) -> Tensor:
    """Compute `rms_norm_plain` with a hand-written backward pass, or with PyTorch's own kernel where it has one."""
    if use_fast_path("rms_norm", x):
        return _RMSNorm.apply(upcast(x), eps).to(x.dtype)
    return F.rms_norm(upcast(x), x.shape[-1:], eps=eps).to(x.dtype)


class _RMSNorm(torch.autograd.Function):
    """PyTorch has no fused kernel for this on a CPU, and autograd's backward pass reads x twice as often as this."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1])
        scale = mean_square.add_(eps).rsqrt_()
        y = x * scale
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, None]:
        """grad_x = scale · (grad_y − y · mean(grad_y · y))."""
        y, scale = ctx.saved_tensors
        dot_product = (grad_y * y).sum(-1, keepdim=True)
        grad_x = torch.addcmul(grad_y, y, dot_product, value=-1 / y.shape[-1]).mul_(scale)
        return grad_x, None


def trial(setup: TrialSetup) -> Trial:
    tokens, width = setup.size(small=(64, 64), cpu=(2048, 128), gpu=(16384, 768))
    return Trial(
        fast=lambda x: rms_norm(x, eps=1e-5),
        twin=lambda x: rms_norm_plain(x, eps=1e-5),
        inputs=(setup.randn(tokens, width),),
        shape=f"{tokens} tokens × {width}",
    )
