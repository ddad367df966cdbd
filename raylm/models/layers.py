"""Layers that several families use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raylm.models.family import Cache, State
from raylm.ops.rms_norm import rms_norm


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float = 1e-6, gain: bool = True) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width)) if gain else None

    def forward(self, x: Tensor) -> Tensor:
        x = rms_norm(x, self.eps)
        return x if self.weight is None else x * self.weight


class GatedMLP(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def attend(
    q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, scale: float | None = None, keys: Tensor | None = None
) -> Tensor:
    """Attention over [rows, length, heads, size]: causal, or else to all of the `keys` [rows, length] that are true.

    With fewer queries than keys, as in decoding, the queries are the last positions.
    """
    queries, length = q.shape[1], k.shape[1]
    mask = None if keys is None else keys[:, None, None, :]
    if keys is None and 1 < queries < length:
        mask = torch.ones(queries, length, dtype=torch.bool, device=q.device).tril(length - queries)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    is_causal, is_grouped = keys is None and queries == length, k.shape[1] != q.shape[1]
    mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, bool(is_causal), scale=scale, enable_gqa=is_grouped)
    return mixed.transpose(1, 2)


def remember(memory: State | None, name: str, new: Tensor) -> Tensor:
    """`new` [rows, length, ...] after all that this layer has kept under the name."""
    if memory is not None:
        new = memory[name] = torch.cat([memory[name], new], 1) if name in memory else new
    return new


def advance(cache: Cache | None, length: int, context: int | None) -> int:
    """Count `length` more positions, and give the first one's number."""
    start = cache.length if cache else 0
    if context and start + length > context:
        raise ValueError(f"{start + length} positions are more than the model's context of {context}.")
    if cache:
        cache.length += length
    return start
