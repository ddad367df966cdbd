"""The samples that a run on speech writes. They hold the codec's ids, so that no worker needs the codec itself."""

from dataclasses import asdict
from typing import Any

from raylm.data.loader import BatchLoader
from raylm.data.speech.transcripts import BETWEEN_FIELDS, prompt_ids, prompt_text
from raylm.models.family import Family
from raylm.models.speaking import SPEECH_SAMPLING, utterances
from raylm.terminal import plural
from raylm.training.evaluation import inference

MAX_TOKENS = 1000  # Ten seconds of Codec 2.


def sample(model: Family, loader: BatchLoader, precision: str, *, in_lockstep: bool) -> dict[str, Any]:
    """Return the entries of a record in samples.jsonl. Its "text" describes the speech for a terminal or a tracker."""
    vocabulary = model.vocabulary
    codec = vocabulary.codec
    assert codec is not None
    prompt = _prompt(loader)
    room = model.seq_len - len(prompt)  # The model has never seen a longer sequence.
    max_tokens = max(len(codec.codebook_sizes), min(room, MAX_TOKENS))
    with inference(model, precision):
        sampling = SPEECH_SAMPLING.model_copy(update={"max_tokens": max_tokens})
        (utterance,) = utterances(model, [prompt], sampling, in_lockstep=in_lockstep)

    words = prompt_text(prompt, vocabulary)
    text = f"{plural(len(utterance.ids), 'token')} of speech"
    if words:
        text = f"{words.replace(BETWEEN_FIELDS, ': ')} → {text}"
    if not utterance.has_ended:
        text += ", which did not stop"
    return {"text": text, "prompt": words, "speech": utterance.ids, "codec": asdict(codec)}


def _prompt(loader: BatchLoader) -> list[int]:
    """Without transcripts there is no prompt. With them, the default is that of the first held-out recording."""
    vocabulary = loader.dataset.vocabulary
    if not loader.dataset.example_kinds:
        return []
    if loader.config.train.has_own_sample_prompt:
        return prompt_ids(loader.config.train.sample_prompt, vocabulary)
    return [token for token in loader.first_example().tolist() if token >= vocabulary.scored_size]
