"""The part of a loaded model that speaks: it checks a prompt, samples the codec's ids and decodes them."""

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from raylm import codecs
from raylm.artifacts.seen_prompts import SeenPrompts
from raylm.codecs.audio import read_recording
from raylm.data.speech import transcripts
from raylm.errors import UserError
from raylm.models.family import Family
from raylm.models.speaking import SPEECH_SAMPLING, Utterance, utterances
from raylm.results.speech import Speech
from raylm.settings.sampling import Sampling
from raylm.terminal import plural, warn

MAX_VALUES_LISTED = 10
_OPTIONS = Sampling.model_fields.keys() - {"stop_at_end"}

Recording = str | os.PathLike[str]


class Voice:
    def __init__(self, module: Family, provenance: dict[str, Any]) -> None:
        vocabulary = module.vocabulary
        if vocabulary.is_text:
            raise UserError("This is a model of text, which cannot speak. The recipe rwkv7-speech trains one that can.")
        if vocabulary.codec is None:
            raise UserError(
                "This model was trained on bare token ids, so it does not know which codec turns them into sound. "
                "Train on from it with the recipe rwkv7-speech, train.init_from and data.codec."
            )
        if not module.is_causal:
            raise UserError(f"A {module.settings.family} model cannot be held to a codec's frames, so it cannot speak.")
        self._module = module
        self._info = vocabulary.codec
        self._seen = SeenPrompts.of_model(provenance)

    @cached_property
    def _codec(self) -> codecs.Codec:
        return codecs.load(self._info, str(self._module.device))

    def speak(
        self, texts: Sequence[str], fields: Mapping[str, Any], recording: Recording | None, options: Mapping[str, Any]
    ) -> list[Speech]:
        codec = self._codec  # It is loaded first, so that no time is spent on speech that could not be decoded.
        return [
            Speech(codec.decode(utterance.ids), codec.sample_rate, utterance.ids, utterance.has_ended)
            for utterance in self.utterances(texts, fields, recording, options)
        ]

    def utterances(
        self, texts: Sequence[str], fields: Mapping[str, Any], recording: Recording | None, options: Mapping[str, Any]
    ) -> list[Utterance]:
        sampling = self._sampling(options)
        recorded_ids = []
        if recording is not None:
            recorded_ids = self._codec.encode(read_recording(recording, self._codec.sample_rate)).tolist()
        prompts = [self._prompt_ids(text, fields, has_recording=bool(recorded_ids)) + recorded_ids for text in texts]
        self._warn_of_unseen(texts, fields)
        # An empty prompt stands for the end id. In this layout, that id is only ever a target and never an input.
        if not all(prompts) and self._module.settings.layout(is_text=False) == "documents":
            warn(
                "This model learned to continue recordings, but not how one begins, so the start of this speech is "
                "arbitrary. Give it a recording to continue."
            )
        context = self._module.context
        if context and max(map(len, prompts)) >= context:
            warn(f"The prompt fills the model's context of {context:,} tokens, so the model does not see its start.")

        with torch.no_grad():
            results = utterances(self._module, prompts, sampling)
        for text, utterance in zip(texts, results, strict=True):
            if not utterance.has_ended:
                subject = f"The speech for {text!r}" if text else "The speech"
                warn(
                    f"{subject} did not stop by itself, and was cut off after {plural(len(utterance.ids), 'token')}. "
                    "If it is too short, raise max_tokens. If it rambles, try another seed, or train for longer."
                )
        return results

    def _sampling(self, options: Mapping[str, Any]) -> Sampling:
        given = {key: value for key, value in options.items() if value is not None}
        idle = sorted(given.keys() - _OPTIONS)
        if idle:
            raise UserError(f"{idle[0]} has no effect on speech. Leave it out.")
        sampling = Sampling.checked(SPEECH_SAMPLING.model_dump() | given)
        frame_tokens = len(self._info.codebook_sizes)
        if sampling.max_tokens < frame_tokens:
            raise UserError(f"max_tokens={sampling.max_tokens} is less than one frame. Give at least {frame_tokens}.")
        return sampling

    def _prompt_ids(self, text: str, fields: Mapping[str, Any], *, has_recording: bool) -> list[int]:
        if self._seen is None:
            if text.strip() or fields:
                raise UserError(
                    "This model was trained on speech without transcripts, so it cannot read. Give it a recording to "
                    "continue, or train on from it with transcripts and train.init_from."
                )
            return []
        if not text.strip() and not has_recording:
            raise UserError("The prompt is empty. Give the words to speak.")
        if not text.strip():
            warn("This model learned to speak a text, and has none. Give the recording's words, and then the new ones.")
        values = [str(fields.get(name, text)) for name in _layout_for(self._seen, fields)]
        return transcripts.prompt_ids(values, self._module.vocabulary)

    def _warn_of_unseen(self, texts: Sequence[str], fields: Mapping[str, Any]) -> None:
        if self._seen is None:
            return
        whole = " ".join([*texts, *map(str, fields.values())])
        unknown = transcripts.unknown_characters(whole)
        if unknown:
            warn(f"The model has no id for {_listed(unknown)}, and reads its unknown token there. Spell that out.")

        if self._seen.characters is not None:
            read = self._as_read(" ".join(texts))
            unseen = [each for each in dict.fromkeys(read) if each not in f"{self._seen.characters} \ufffd"]
            if unseen:
                warn(f"No transcript in training had {_listed(unseen)}, so the model has not learned how that sounds.")

        for name, value in fields.items():
            known = self._seen.values.get(name)
            if known and self._as_read(str(value)) not in known:
                warn(f"The model was not trained on the {name} {value!r}. It knows {_listed(known)}.")

    def _as_read(self, text: str) -> str:
        vocabulary = self._module.vocabulary
        return transcripts.prompt_text(transcripts.prompt_ids([text], vocabulary), vocabulary)


def _layout_for(seen: SeenPrompts, fields: Mapping[str, Any]) -> list[str]:
    """Return the names of a prompt's fields, of which `fields` has all but the one that the text fills."""
    for names in reversed(seen.layouts):
        if fields.keys() <= set(names) and len(names) == len(fields) + 1:
            return names

    names = seen.layouts[-1]
    if len(names) == 1:
        raise UserError(
            f"This model's prompt is only the words to speak, so it has no field {next(iter(fields))!r}. Leave that "
            f"out, or train with it in data.prompt_field."
        )
    example = {name: seen.values.get(name, ["..."])[0] for name in names[:-1]}
    flags = " ".join(f"--field {shlex.quote(f'{name}={value}')}" for name, value in example.items())
    raise UserError(
        f"This model's prompt has the fields {_listed(names)}. The words to speak fill one of them. Give each of the "
        f"others by name, as in {flags}, or fields={example!r} in Python."
    )


def _listed(values: Iterable[str]) -> str:
    quoted = [repr(value) for value in values]
    more = len(quoted) - MAX_VALUES_LISTED
    return ", ".join(quoted[:MAX_VALUES_LISTED]) + (f" and {more:,} more" if more > 0 else "")
