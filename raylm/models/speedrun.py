"""Optional parts of `gpt` that make it learn more from each token. The recipe `gpt-speedrun` turns them on.

They add almost no FLOPs: each is a table lookup or an element-wise product. No other library's model has them all, so
a model that uses one cannot be exported. docs/performance.md measures what each is worth.

Sources: value embeddings are from Zhou et al., "Value Residual Learning" (2024), in the form that the modded-nanogpt
speedrun gave them. The residual weights and the bigram embedding are from that speedrun. The token shift is RWKV's.

Shapes:
    ids     [batch, length]
    x       [batch, length, width]
    starts  [batch, length], where documents start if they are masked; see `raylm.models.documents`
"""

import torch
from torch import Tensor, nn

from raylm.models.documents import zero_at_starts
from raylm.models.structures import LayerCache

# Two primes that mix a pair of token ids into one hash. Stored models depend on them.
BIGRAM_MULTIPLIERS = (36313, 27191)
INITIAL_EMBEDDING_WEIGHT = 0.1  # As in nanochat, each block starts by adding a little of the embeddings.


def previous_positions(x: Tensor, layer_cache: LayerCache | None, name: str, starts: Tensor | None) -> Tensor:
    """Shift `x` [batch, length, ...] one position to the right.

    The first position gets zeros or, in generation, the last position of the previous call, which is cached as `name`.
    The start of a masked document gets zeros too.
    """
    first = torch.zeros_like(x[:, :1])
    if layer_cache is not None:
        first = layer_cache.get(name, first)
        layer_cache[name] = x[:, -1:]
    return zero_at_starts(torch.cat([first, x[:, :-1]], dim=1), starts)


class TokenShift(nn.Module):
    """Adds a learned fraction of the previous position to each channel. Attention need not learn to look one back."""

    def __init__(self, width: int, cache_name: str) -> None:
        super().__init__()
        self.cache_name = cache_name
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, layer_cache: LayerCache | None, starts: Tensor | None = None) -> Tensor:
        return torch.addcmul(x, self.weight, previous_positions(x, layer_cache, self.cache_name, starts))


class ResidualWeights(nn.Module):
    """Rescales the residual stream before a block, and adds the embeddings to it again."""

    def __init__(self) -> None:
        super().__init__()
        self.stream = nn.Parameter(torch.ones(1))
        self.embeddings = nn.Parameter(torch.full((1,), INITIAL_EMBEDDING_WEIGHT))

    def forward(self, x: Tensor, embeddings: Tensor) -> Tensor:
        return torch.addcmul(self.stream * x, self.embeddings, embeddings)


class BigramEmbedding(nn.Module):
    """Embeds each token together with the one before it. Pairs share the table's rows by their hash."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(rows, width)
        nn.init.zeros_(self.table.weight)  # A pair that training has never seen then adds nothing.

    def forward(self, ids: Tensor, layer_cache: LayerCache | None, starts: Tensor | None = None) -> Tensor:
        previous_ids = previous_positions(ids, layer_cache, "ids", starts)
        hashes = (BIGRAM_MULTIPLIERS[0] * ids) ^ (BIGRAM_MULTIPLIERS[1] * previous_ids)
        return self.table(hashes % self.table.num_embeddings)
