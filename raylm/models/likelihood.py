"""The log-probability of a continuation after a context, from which every task's score is computed.

`score_plain` reads each request whole, in batches that are padded on the right. In a causal model, no position sees
that padding. `score_sharing_contexts` is its fast path for the choices of a question: it reads their context once, and
copies the cache for each choice. A cache has one length, so only contexts of equal length go into one batch. Both
compute logits only at the positions that are scored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raylm.errors import UserError
from raylm.models.batching import PassSize, batches_by_length, select_rows
from raylm.models.structures import Batch, Cache
from raylm.ops.cross_entropy import IGNORED

if TYPE_CHECKING:
    from raylm.models.family import Family

Request = tuple[Sequence[int], Sequence[int]]  # The token ids of a context and of its continuation.
Score = tuple[float, bool]  # The continuation's log-probability in nats, and whether greedy decoding gives it.
Scores = Iterator[tuple[int, Score]]  # Each with the index of its request, in any order.


def loglikelihood(
    model: Family,
    requests: Sequence[Request],
    any_rank: Callable[[bool], bool] = bool,
    on_progress: Callable[[int], None] | None = None,
) -> list[Score]:
    """Score each request. Call this in evaluation mode and without gradients.

    Args:
        model: If its `is_bound` is set, the log-probabilities are lower bounds.
        requests: A context that is too long loses its first tokens. An empty one is the start of a document.
        any_rank: For a sharded model, a collective that says whether any rank gave it True. A rank that has scored its
            own requests then makes empty passes until all have, because each pass gathers weights from all ranks.
        on_progress: It is given the number of requests that have been scored since its last call.
    """
    check_requests(model, requests)
    scores = [(0.0, True)] * len(requests)  # An empty continuation is certain.
    indices = [index for index, (_, continuation) in enumerate(requests) if len(continuation)]
    for position, score in model.score_requests([requests[index] for index in indices], lambda: any_rank(True)):
        scores[indices[position]] = score
        if on_progress:
            on_progress(1)

    while any_rank(False):
        model.features(torch.tensor([[model.vocabulary.end_id]], device=model.device))
    return scores


def check_requests(model: Family, requests: Sequence[Request]) -> None:
    """Raise a `UserError` unless the model can score all of these requests. The model may be on the "meta" device."""
    if not (model.is_causal or model.is_bound):
        raise UserError(
            f"model.family={model.settings.family} is not causal, so it gives no likelihood. "
            "To score it by a bound, give it `is_bound = True` and a method `score_requests`."
        )
    limit = model.longest_continuation
    longest = max((len(continuation) for _, continuation in requests), default=0)
    if limit and longest > limit:
        raise UserError(
            f"A continuation has {longest:,} tokens, and this model can score at most {limit:,} at once. "
            "Shorten it, or use a model with a longer context."
        )


def score_plain(model: Family, requests: Sequence[Request], before_pass: Callable[[], object]) -> Scores:
    """Score a causal model without its cache."""
    fitted = dict(enumerate(_fit_to_context(model, request) for request in requests))
    return _score_in_batches(model, fitted, before_pass)


def score_sharing_contexts(model: Family, requests: Sequence[Request], before_pass: Callable[[], object]) -> Scores:
    """Score a causal model whose cache is batch-first, and read a context that several requests have only once."""
    fitted = [_fit_to_context(model, request) for request in requests]
    size = PassSize.on(model.device)

    # A prefix is a context without its last token. That token is read with each continuation, and predicts its first.
    indices_by_prefix = defaultdict(list)
    for index, (context, _) in enumerate(fitted):
        indices_by_prefix[tuple(context[:-1])].append(index)
    prefixes_by_length = defaultdict(list)
    for prefix in indices_by_prefix:
        prefixes_by_length[len(prefix)].append(prefix)

    unshared = {}
    for length, prefixes in prefixes_by_length.items():
        indices = [index for prefix in prefixes for index in indices_by_prefix[prefix]]
        saved_tokens = length * (len(indices) - len(prefixes))
        if saved_tokens <= size.overhead:
            unshared.update({index: fitted[index] for index in indices})
            continue

        for batch in batches_by_length(prefixes, len, size):
            cache = Cache()
            before_pass()
            model.features(torch.tensor(batch, device=model.device), cache)
            _check_cache(model, cache, length)
            cache_rows = {index: row for row, prefix in enumerate(batch) for index in indices_by_prefix[prefix]}
            remainders = {index: (fitted[index][0][-1:], fitted[index][1]) for index in cache_rows}
            yield from _score_in_batches(model, remainders, before_pass, (cache, cache_rows))
    yield from _score_in_batches(model, unshared, before_pass)


def score_targets(model: Family, batch: Batch, cache: Cache | None = None) -> list[Score]:
    """Make one pass. For each sequence, add up its targets' log-probabilities, and say if all are the likeliest id."""
    is_scored = batch.targets != IGNORED
    on_device = is_scored.to(model.device)
    features = model.features(batch.inputs.to(model.device), cache)[on_device]

    losses: list[Tensor] = []
    hits: list[Tensor] = []
    for logits, targets in model.logits_in_chunks(features, batch.targets[is_scored].to(model.device)):
        losses.append(F.cross_entropy(logits, targets, reduction="none"))
        hits.append(logits.argmax(-1) == targets)

    log_probabilities = torch.zeros(is_scored.shape, dtype=torch.float64)
    log_probabilities[is_scored] = -torch.cat(losses).to("cpu", torch.float64)
    is_greedy = torch.ones_like(is_scored)
    is_greedy[is_scored] = torch.cat(hits).cpu()
    return list(zip(log_probabilities.sum(1).tolist(), is_greedy.all(1).tolist(), strict=True))


def _check_cache(model: Family, cache: Cache, length: int) -> None:
    """A family that ignores its cache would score each continuation without its context."""
    if cache.length != length:
        raise UserError(
            f"model.family={model.settings.family} sets cache_is_batch_first, but its cache covers {cache.length} "
            f"positions after it read {length}. Add them to `cache.length` in `features`, or do not set that attribute."
        )


def _fit_to_context(model: Family, request: Request) -> Request:
    context, continuation = request
    if not len(context):
        return [model.vocabulary.end_id], continuation  # In training, a new document follows the end id.
    if model.context:
        room = model.context + 1 - len(continuation)  # The last token is only a target.
        context = context[-room:]
    return context, continuation


def _score_in_batches(
    model: Family,
    requests: dict[int, Request],
    before_pass: Callable[[], object],
    prefixes: tuple[Cache, dict[int, int]] | None = None,
) -> Scores:
    """`requests` are by index. `prefixes` is a cache of what precedes them, and the row of each index in it."""
    sequences = {index: np.array([*context, *continuation]) for index, (context, continuation) in requests.items()}
    cached = prefixes[0].length if prefixes else 0
    size = PassSize.on(model.device)

    for indices in batches_by_length(sequences, lambda index: len(sequences[index]) - 1, size, cached):
        batch = Batch.of_next_tokens([sequences[index] for index in indices], model.vocabulary.end_id)
        for row, index in enumerate(indices):
            context, _ = requests[index]
            batch.targets[row, : len(context) - 1] = IGNORED

        cache = None
        if prefixes:
            prefix_cache, cache_rows = prefixes
            cache = select_rows(prefix_cache, [cache_rows[index] for index in indices], model.device)
        before_pass()
        yield from zip(indices, score_targets(model, batch, cache), strict=True)
