"""`model.mask_documents`: where the documents of a sequence start, so that no position sees an earlier one.

Documents are joined as `a a a END b b END`. As a target, an end id is the last token of its document. As an input, it
is the first position of the next one, whose first token is predicted from it alone. So every token is still a target,
and a document in the middle of a sequence is read exactly as the sequence `END b b` would be.

The boundaries follow from the ids alone, so training, evaluation and generation all see the same ones. Nothing here
reads a tensor's values on the host.

Shapes:
    ids, starts   [batch, length]
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from raylm.models.structures import Cache


class Documents(NamedTuple):
    """What a Transformer needs to keep the documents of its sequences apart."""

    starts: Tensor  # Whether a document starts at this position.
    positions: Tensor  # [batch, length]: each position's index within its document.
    attention_bias: Tensor  # [batch, 1, length, keys]: 0 for the document's keys up to the query, and −∞ for others.


def document_starts(ids: Tensor, end_id: int, start_id: int | None = None) -> Tensor:
    """Return where documents start. A model with a start token reads that before a document, instead of the end id."""
    starts = ids == end_id
    return starts if start_id is None else starts | (ids == start_id)


def find_documents(starts: Tensor, offset: int, cache: Cache | None, dtype: torch.dtype) -> Documents:
    """Describe the positions that follow the `offset` cached ones. `dtype` is that of the attention's queries.

    All layers share the bias. From a boolean mask, PyTorch would make one in each and keep it for the backward pass.
    """
    keys = torch.arange(offset + starts.shape[1], device=starts.device)
    queries = keys[offset:]
    first = torch.where(starts, queries, 0).cummax(1).values  # The index at which each position's document starts.
    if cache:
        first = first.maximum(cache.layers[0].get("document_start", first))
        cache.layers[0]["document_start"] = first[:, -1:]

    is_hidden = (keys < first[:, :, None]) | (keys > queries[:, None])
    bias = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -math.inf)
    return Documents(starts=starts, positions=queries - first, attention_bias=bias[:, None])


def zero_at_starts(x: Tensor, starts: Tensor | None) -> Tensor:
    """Return x [batch, length, ...] with zeros where a document starts. Without `starts`, return it as it is."""
    if starts is None:
        return x
    return x.masked_fill(starts.view(*starts.shape, *[1] * (x.ndim - 2)), 0)
