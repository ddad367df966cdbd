"""x / √(mean(x²) + ε), in float32 at least."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raylm.ops import wide


def rms_norm_plain(x: Tensor, eps: float) -> Tensor:
    return (wide(x) * torch.rsqrt(wide(x).square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def rms_norm(x: Tensor, eps: float) -> Tensor:
    if x.device.type != "cpu" or torch.compiler.is_compiling():
        return F.rms_norm(wide(x), x.shape[-1:], eps=eps).to(x.dtype)
    return _RMSNorm.apply(wide(x), eps).to(x.dtype)


class _RMSNorm(torch.autograd.Function):
    """On a CPU torch has no kernel for this, and autograd's way back takes twice the passes over x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        y = x * scale
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None]:
        y, scale = ctx.saved_tensors
        along = (d_y * y).sum(-1, keepdim=True)
        return torch.addcmul(d_y, y, along, value=-1 / y.shape[-1]).mul_(scale), None
