"""Dropout whose masks follow from one seed for each sequence, and not from torch's random state.

torch draws one mask for a whole micro-batch, so a sequence's mask would depend on which others are beside it, on the
device and on whether the model is compiled. Here a mask is computed from its sequence's seed with integer arithmetic,
which gives the same bits everywhere. Without seeds, `dropout` is torch's own.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raylm.models.layers import repeat_kv_heads

LOW_32_BITS = 2**32 - 1
GOLDEN_RATIO = 0x9E3779B9  # 2^32 over the golden ratio. Its multiples are spread evenly over the 32-bit numbers.
HASH_MULTIPLIER = 0x45D9F3B  # From Thomas Mueller's integer hash. A 32-bit number times this fits into an int64.


def seeds_by_layer(seeds: np.ndarray, layers: int, device: torch.device) -> Tensor:
    """Turn the sequences' seeds [batch] into unrelated ones for each layer, [layers, batch]."""
    layer_seeds = _random_integers(torch.from_numpy(seeds), layers)
    return layer_seeds.T.contiguous().to(device, non_blocking=True)


def dropout(x: Tensor, p: float, training: bool, seeds: Tensor | None, site: int = 0) -> Tensor:
    """Apply dropout to x [batch, ...], with seeds [batch]. Calls that share their seeds must differ in `site`."""
    if seeds is None or not training or not p:
        return F.dropout(x, p, training)
    is_dropped = _dropped_elements(seeds + site, x.shape, p)
    return x.masked_fill(is_dropped, 0) / (1 - p)


def attend_with_dropout(q: Tensor, k: Tensor, v: Tensor, p: float, seeds: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute causal attention with dropout on its weights. The shapes are those of `raylm.models.layers.attend`.

    torch's fused kernels cannot be given a mask for dropout, so the weights [batch, heads, length, length] are formed.
    The backward pass forms them again, so that only one layer's exist at a time.
    """
    return checkpoint(_attend, q, k, v, p, seeds, bias, use_reentrant=False)


def _attend(q: Tensor, k: Tensor, v: Tensor, p: float, seeds: Tensor, bias: Tensor | None) -> Tensor:
    _, length, heads, head_size = q.shape
    k, v = repeat_kv_heads(k, v, heads)

    scores = (q / math.sqrt(head_size)).transpose(1, 2) @ k.permute(0, 2, 3, 1)
    if bias is None:
        bias = scores.new_full((length, length), -math.inf).triu(1)
    weights = (scores + bias).softmax(-1)
    weights = weights.masked_fill(_dropped_elements(seeds, weights.shape, p), 0)
    attended = weights.to(v.dtype) @ v.transpose(1, 2)
    return attended.transpose(1, 2) / (1 - p)


def _dropped_elements(seeds: Tensor, shape: torch.Size, p: float) -> Tensor:
    """Return a boolean tensor of `shape`, [batch, ...], in which each element is true with probability `p`.

    Each row and each column of a sequence gets a random odd number. Their product modulo 2^32 is uniform, and any two
    products are independent. So an element costs one multiplication, and not a whole hash.
    """
    rows = math.prod(shape[1:-1])
    factors = (_random_integers(seeds, rows + shape[-1]) | 1).to(torch.int32)
    products = factors[:, :rows, None] * factors[:, None, rows:]
    threshold = int(p * 2**32) - 2**31  # The products are signed.
    return (products < threshold).view(shape)


def _random_integers(seeds: Tensor, count: int) -> Tensor:
    """Return `count` pseudo-random 32-bit numbers for each seed, as int64 [seeds, count]."""
    # The mask changes no value. Without it, the compiler would take the product below for index arithmetic, which a GPU
    # kernel does in 32 bits, and Triton refuses a constant that does not fit.
    counters = torch.arange(count, device=seeds.device) & LOW_32_BITS
    values = (seeds[:, None] + counters * GOLDEN_RATIO) & LOW_32_BITS
    for _ in range(2):
        values = ((values ^ (values >> 16)) * HASH_MULTIPLIER) & LOW_32_BITS
    return values ^ (values >> 16)
