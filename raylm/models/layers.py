"""Layers and KV cache helpers that several families share. A user's own family may use them too."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from raylm.models.structures import Cache, LayerCache, State
from raylm.ops.rms_norm import rms_norm

_BACKENDS_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class RMSNorm(nn.Module):
    """RMS normalisation over the last dimension. With `gain`, the result is multiplied by a learned weight."""

    def __init__(self, width: int, eps: float = 1e-6, gain: bool = True) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width)) if gain else None

    def forward(self, x: Tensor) -> Tensor:
        x = rms_norm(x, self.eps)
        return x if self.weight is None else x * self.weight


class GatedMLP(nn.Module):
    """The SwiGLU feed-forward layer of Shazeer, "GLU Variants Improve Transformer" (2020)."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0.0,
    scale: float | None = None,
    keys: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Compute scaled dot-product attention. q, k, v and the result are [batch, length, heads, head_size].

    Attention is causal by default. If there are fewer queries than keys, as with a KV cache, the queries are the last
    positions. If the boolean mask `keys` [batch, length] is given, attention is bidirectional instead, and every query
    sees the keys at which the mask is true. k and v may have fewer heads than q, for grouped-query attention.
    A `bias` [batch, 1, queries, keys] is added to the scores, and takes the place of either mask.
    """
    query_length = q.shape[1]
    key_length = k.shape[1]

    mask = None
    is_causal = False
    if bias is not None:
        mask = bias
        # A bias rules out FlashAttention on a GPU, and not all other fused kernels take grouped queries.
        k, v = repeat_kv_heads(k, v, heads=q.shape[2])
    elif keys is not None:
        mask = keys[:, None, None, :]
    elif query_length == key_length:
        is_causal = True
    elif 1 < query_length < key_length:
        # PyTorch's `is_causal` would align the queries with the first keys. A single query sees all keys unmasked.
        mask = torch.ones(query_length, key_length, dtype=torch.bool, device=q.device).tril(key_length - query_length)

    # cuDNN builds a plan for each new shape. That pays in causal training, but lengths vary in decoding, in evaluation
    # and in padded batches.
    lengths_vary = keys is not None or not torch.is_grad_enabled()
    with sdpa_kernel(_BACKENDS_WITHOUT_CUDNN) if lengths_vary and q.is_cuda else nullcontext():
        attended = F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            attn_mask=mask,
            dropout_p=dropout,
            is_causal=is_causal,
            scale=scale,
            enable_gqa=k.shape[2] != q.shape[2],
        )
    return attended.transpose(1, 2)


def repeat_kv_heads(k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Repeat the heads of grouped-query attention's keys and values, so that each of `heads` queries has its own."""
    queries_per_key = heads // k.shape[2]
    if queries_per_key == 1:
        return k, v
    return k.repeat_interleave(queries_per_key, dim=2), v.repeat_interleave(queries_per_key, dim=2)


def append_to_cache(layer_cache: LayerCache | None, name: str, new: Tensor) -> Tensor:
    """Append `new` [batch, length, ...] to the layer's cached tensor of this name, and return all positions so far.

    Without a cache, as in training, return `new`.
    """
    if layer_cache is None:
        return new
    if name in layer_cache:
        layer_cache[name] = torch.cat([layer_cache[name], new], 1)
    else:
        layer_cache[name] = new
    return layer_cache[name]


def advance_cache(cache: Cache | None, length: int, context: int | None) -> int:
    """Add `length` positions to the cache's count, and return the index of the first of them (0 without a cache)."""
    start = cache.length if cache else 0
    check_context(start + length, context)
    if cache:
        cache.length += length
    return start


def check_context(length: int, context: int | None) -> None:
    """Raise ValueError if `length` positions do not fit in the context. A context of None has no limit."""
    if context and length > context:
        raise ValueError(f"{length} positions are more than the model's context of {context}.")


# Released names, which users' stored families may import.
advance = advance_cache


def remember(memory: State | None, name: str, new: Tensor) -> Tensor:
    return append_to_cache(memory, name, new)
