"""Samples one utterance from a model of speech. `raylm.models.generation` holds each draw to its codebook."""

from typing import NamedTuple

from raylm.models.family import Family
from raylm.models.generation import sample_continuations
from raylm.models.rwkv7_step import fastest_features
from raylm.settings.sampling import Sampling

# The limit is the original's. The original is greedy, and so has only one way to say a text.
SPEECH_SAMPLING = Sampling(max_tokens=2000, temperature=0.4)


class Utterance(NamedTuple):
    ids: list[int]  # Whole frames of the codec's ids.
    has_ended: bool  # Whether the model drew the end id. If not, `max_tokens` cut it off.


def utterances(
    model: Family, prompts: list[list[int]], sampling: Sampling, *, in_lockstep: bool = False
) -> list[Utterance]:
    """Sample the speech that follows each prompt. Call this in evaluation mode and without gradients.

    With `in_lockstep`, the number of passes does not depend on what is drawn, as the ranks of a sharded model need.
    """
    vocabulary = model.vocabulary
    assert vocabulary.codec is not None
    limit = sampling.max_tokens - sampling.max_tokens % len(vocabulary.codec.codebook_sizes)
    # One more draw shows whether speech of exactly the longest length would have ended there.
    sampling = sampling.model_copy(update={"max_tokens": limit + 1, "stop_at_end": not in_lockstep})

    features = model.features if in_lockstep else fastest_features(model)
    results = []
    for ids in sample_continuations(model, prompts, sampling, features=features):
        length = ids.index(vocabulary.end_id) if vocabulary.end_id in ids else len(ids)
        results.append(Utterance(ids[: min(length, limit)], has_ended=length <= limit))
    return results
