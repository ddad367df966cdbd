"""Draws tokens from logits, with a repetition penalty, a temperature, top-k and top-p, applied in that order."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from raylm.settings.sampling import Sampling


def sample_tokens(logits: Tensor, sampling: Sampling, random: torch.Generator, seen: Sequence[int] = ()) -> Tensor:
    """Draw one token id for each row of logits [tokens, vocab_size]. The repetition penalty applies to `seen` ids.

    This works in float64, because in lower precision rare tokens would not be drawn as often as they should be.
    """
    logits = logits.to(torch.float64, copy=True)
    if sampling.repetition_penalty != 1 and seen:
        _penalise_in_place(logits, list(set(seen)), sampling.repetition_penalty)
    if sampling.temperature == 0:
        return logits.argmax(-1)

    # Subtracting the maximum first keeps a tiny temperature from causing an overflow.
    logits = (logits - logits.amax(-1, keepdim=True)) / sampling.temperature
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = _keep_top_k(logits, sampling.top_k)

    probabilities = logits.softmax(-1)
    if sampling.top_p < 1:
        probabilities = _keep_top_p(probabilities, sampling.top_p)
    return torch.multinomial(probabilities, 1, generator=random)[:, 0]


def _penalise_in_place(logits: Tensor, ids: list[int], penalty: float) -> None:
    """Divide the ids' positive logits by the penalty and multiply their negative ones, which lowers both."""
    selected = logits[:, ids]
    logits[:, ids] = torch.where(selected > 0, selected / penalty, selected * penalty)


def _keep_top_k(logits: Tensor, k: int) -> Tensor:
    top = logits.topk(k)
    return torch.full_like(logits, -math.inf).scatter(-1, top.indices, top.values)


def _keep_top_p(probabilities: Tensor, p: float) -> Tensor:
    """Keep the fewest likeliest tokens whose total probability exceeds p, and set the others to zero."""
    descending, order = probabilities.sort(descending=True, stable=True)
    mass_before = descending.cumsum(-1) - descending
    return probabilities.scatter(-1, order, descending.masked_fill(mass_before > p, 0))


# A released name, which users' stored families may import.
choose = sample_tokens
