"""Choosing tokens from logits."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from raylm.settings.sampling import Sampling


def choose(logits: Tensor, sampling: Sampling, random: torch.Generator, seen: Sequence[int] = ()) -> Tensor:
    """An id for each row of `logits`. In float64, so that rare tokens come as often as they should."""
    logits = logits.to(torch.float64, copy=True)
    if sampling.repetition_penalty != 1 and seen:
        ids, penalty = list(set(seen)), sampling.repetition_penalty
        logits[:, ids] = torch.where(logits[:, ids] > 0, logits[:, ids] / penalty, logits[:, ids] * penalty)
    if sampling.temperature == 0:
        return logits.argmax(-1)
    logits = (logits - logits.amax(-1, keepdim=True)) / sampling.temperature
    if 0 < sampling.top_k < logits.shape[-1]:
        best = logits.topk(sampling.top_k)
        logits = torch.full_like(logits, -math.inf).scatter(-1, best.indices, best.values)
    chances = logits.softmax(-1)
    if sampling.top_p < 1:
        ordered, order = chances.sort(descending=True, stable=True)
        chances = chances.scatter(-1, order, ordered * (ordered.cumsum(-1) - ordered <= sampling.top_p))
    return torch.multinomial(chances, 1, generator=random)[:, 0]
