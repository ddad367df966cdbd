"""Samples continuations of several prompts at once, each of them as if it were alone.

A cache has one length, so a batch moves through the positions together, without padding. It starts at the end of its
shortest prompt. A sequence that is still inside its prompt takes its next token from there, and the others sample one.
Each has a random generator of its own.

A model of speech is held to its codec's layout: each draw comes from the codebook whose turn it is, and the end id can
be drawn only between frames. So whatever it has learned, its output decodes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from raylm.errors import Diverged
from raylm.models.batching import select_rows
from raylm.models.sampling import sample_tokens
from raylm.models.structures import Cache
from raylm.ops import upcast
from raylm.settings.sampling import Sampling
from raylm.vocabulary import CodecInfo

if TYPE_CHECKING:
    from raylm.models.family import Family

# It is given a prompt and the ids that were generated so far, and says whether those are enough.
StopRule = Callable[[list[int], list[int]], bool]
Features = Callable[[Tensor, Cache], Tensor]

MAX_BATCH_SEQUENCES = 64
MAX_BATCH_POSITIONS = 16384  # This bounds the cache's memory.
MAX_LENGTH_SPREAD = 32  # The part of a prompt beyond the batch's shortest is read slowly, one token in each pass.


@dataclass
class _Sequence:
    prompt: list[int]
    generator: torch.Generator
    generated: list[int] = field(default_factory=list)
    is_finished: bool = False

    def ids(self, start: int, stop: int, padding: int) -> list[int]:
        """The ids at these positions, with padding after a finished sequence's end."""
        prompt_length = len(self.prompt)
        ids = self.prompt[start:stop] + self.generated[max(0, start - prompt_length) : max(0, stop - prompt_length)]
        return ids + [padding] * (stop - start - len(ids))


def generate_many(
    model: Family, prompts: Sequence[list[int]], sampling: Sampling, should_stop: StopRule | None = None
) -> list[list[int]]:
    """Return what `model.generate` gives for each prompt. Call this in evaluation mode and without gradients.

    A family that has its own `generate` gets one prompt at a time, and runs to its end whatever `should_stop` says.
    """
    if model.has_own_generate:
        return [model.generate(prompt, sampling, None) for prompt in prompts]
    return sample_continuations(model, prompts, sampling, should_stop)


def sample_continuations(
    model: Family,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    should_stop: StopRule | None = None,
    features: Features | None = None,
) -> list[list[int]]:
    """Sample one token at a time from a causal model, which sees the last `model.context` tokens.

    `features` is a fast path to call in place of `model.features`.
    """
    empty_prompt = [model.vocabulary.end_id]  # In training, a new document follows the end id.
    sequences = [
        _Sequence(list(prompt) or empty_prompt, torch.Generator().manual_seed(sampling.seed)) for prompt in prompts
    ]
    for batch in _batches(sequences, sampling.max_tokens, model.context):
        _finish_batch(model, features or model.features, batch, sampling, should_stop)
    return [sequence.generated for sequence in sequences]


def _batches(sequences: list[_Sequence], max_tokens: int, context: int | None) -> Iterator[list[_Sequence]]:
    """Group prompts of similar length. Each batch begins with its shortest."""
    batch: list[_Sequence] = []
    for sequence in sorted(sequences, key=lambda sequence: len(sequence.prompt)):
        if batch:
            spread = len(sequence.prompt) - len(batch[0].prompt)
            positions = min(len(sequence.prompt) + max_tokens, context or math.inf)
            is_full = len(batch) == MAX_BATCH_SEQUENCES or (len(batch) + 1) * positions > MAX_BATCH_POSITIONS
            if is_full or spread > min(max_tokens, MAX_LENGTH_SPREAD):
                yield batch
                batch = []
        batch.append(sequence)
    if batch:
        yield batch


def _finish_batch(
    model: Family, features: Features, batch: list[_Sequence], sampling: Sampling, should_stop: StopRule | None
) -> None:
    position = len(batch[0].prompt)  # That of the token to predict.
    context_start = 0
    cache = Cache()

    while not all(sequence.is_finished for sequence in batch):
        if model.context and position - context_start > model.context:
            # Dropping the oldest token shifts every position, which invalidates the cache.
            context_start = position - model.context
            cache = Cache()

        # A finished sequence leaves the batch if the cache allows that. If not, it goes on as padding.
        unfinished = [row for row, sequence in enumerate(batch) if not sequence.is_finished]
        if len(unfinished) < len(batch) and model.cache_is_batch_first:
            batch = [batch[row] for row in unfinished]
            cache = select_rows(cache, unfinished, model.device)

        first_uncached = context_start + cache.length
        ids = [sequence.ids(first_uncached, position, padding=model.vocabulary.end_id) for sequence in batch]
        last_features = features(torch.tensor(ids, device=model.device), cache)[:, -1]
        logits = upcast(model.logits(last_features)).cpu()
        logits[:, model.never_sampled(logits.shape[1])] = -math.inf

        for sequence, sequence_logits in zip(batch, logits, strict=True):
            if not sequence.is_finished and position >= len(sequence.prompt):
                _add_token(model, sequence, sequence_logits, sampling, should_stop)
        position += 1


def _add_token(
    model: Family, sequence: _Sequence, logits: Tensor, sampling: Sampling, should_stop: StopRule | None
) -> None:
    if logits.isnan().any():
        raise Diverged("The model's output is not a number, so nothing can be sampled. It has diverged.")
    seen = sequence.prompt + sequence.generated
    vocabulary = model.vocabulary
    if vocabulary.codec:
        logits = _held_to_codebook(logits, vocabulary.codec, vocabulary.end_id, seen, is_first=not sequence.generated)
    token = int(sample_tokens(logits[None], sampling, sequence.generator, seen=seen))
    if sampling.stop_at_end and token in model.stop_ids:
        sequence.is_finished = True
        return

    sequence.generated.append(token)
    is_full = len(sequence.generated) >= sampling.max_tokens
    sequence.is_finished = is_full or bool(should_stop and should_stop(sequence.prompt, sequence.generated))


def _held_to_codebook(logits: Tensor, codec: CodecInfo, end_id: int, seen: list[int], *, is_first: bool) -> Tensor:
    """Return the logits with −∞ for each id that cannot follow `seen`. Speech never ends before it has begun."""
    position = sum(1 for _ in takewhile(lambda token: token < codec.size, reversed(seen)))
    codebook = codec.ids_at(position)
    held = torch.full_like(logits, -math.inf)
    held[codebook.start : codebook.stop] = logits[codebook.start : codebook.stop]

    is_between_frames = position > 0 and position % len(codec.codebook_sizes) == 0
    if is_between_frames and not is_first:
        held[end_id] = logits[end_id]
    return held
