"""A trained model with its tokenizer, for generating text or speech, scoring text and computing logits."""

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, TypedDict, Unpack, overload

import torch

from raylm.artifacts import trust
from raylm.artifacts.leaks import LEAK_KEY, describe_leak
from raylm.artifacts.model_folder import ModelFolder, had_prompts, phases
from raylm.artifacts.model_text import ModelText
from raylm.data.example_encoding import end_of_turn_id
from raylm.data.messages import looks_like_chat
from raylm.data.stop_strings import StopStrings
from raylm.errors import UserError
from raylm.models import likelihood
from raylm.models.generation import generate_many
from raylm.results.speech import Speech
from raylm.results.voice import Recording, Voice
from raylm.settings.sampling import Filling, Sampling
from raylm.terminal import html_facts, plural, warn
from raylm.training.weights import load_model

Text = str | Sequence[int]  # A text, or its token ids.
Messages = Sequence[Mapping[str, Any]]  # Each has a "role" and a "content".
Stop = str | Sequence[str] | None


class SamplingOptions(TypedDict, total=False):
    """An option that is left out or None takes the family's default. `Sampling` and `Filling` describe them."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    stop_at_end: bool | None
    seed: int | None
    gap: int | None
    block: int | None
    passes: int | None
    policy: Literal["confidence", "left_to_right", "adaptive"] | None
    threshold: float | None


def _parse_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")

    match = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", name)
    if not match:
        raise UserError(f"The device {name!r} is unknown. Choose cpu, cuda, cuda:N or auto.")
    index = int(match[1] or 0)
    if index >= torch.cuda.device_count():
        found = plural(torch.cuda.device_count(), "GPU")
        raise UserError(f"The device is {name}, but torch finds {found} on this machine. Choose another, such as cpu.")
    return torch.device("cuda", index)


def _is_list_of_prompts(prompt: Any) -> bool:
    """A list of numbers is one prompt of token ids, and so is an empty list."""
    if not isinstance(prompt, list | tuple) or not prompt:
        return False
    return isinstance(prompt[0], str | list | tuple) or getattr(prompt[0], "ndim", 0) > 0


class Model:
    """What `raylm.load` returns. Its `module` is the torch module, which maps token ids to logits."""

    def __init__(self, folder: ModelFolder, device: str = "auto") -> None:
        torch_device = _parse_device(str(device))
        trust.confirm_code(folder)
        if folder.leak:
            warn(describe_leak(folder.leak))
        self.path = str(folder.place)
        self.provenance = folder.provenance
        self.tokenizer = folder.tokenizer()
        self.module = load_model(folder).to(torch_device)

        self._text = ModelText(self.tokenizer, folder.blueprint)
        published = folder.published
        if published:
            self.module.stop_ids = {folder.blueprint.vocabulary.end_id, *published.stop_ids}
        is_chat_model = published is not None and published.has_chat_template
        self._writes_answers = is_chat_model or any(map(had_prompts, phases(folder.provenance)))

    def __repr__(self) -> str:
        return f"<raylm {self.module.settings.family} model of {self.module.parameter_count():,} parameters>"

    def _repr_html_(self) -> str:
        module = self.module
        provenance = self.provenance
        facts = {
            "Model": f"{module.settings.family}, with {module.parameter_count():,} parameters",
            "Folder": self.path,
            "Device": module.device,
            "Vocabulary": f"{module.vocabulary.size:,} ids",
            "Codec": module.vocabulary.codec and module.vocabulary.codec.name,
            "Context": f"{module.context:,} tokens" if module.context else "unlimited",
            "Published as": phases(provenance)[0].get("published_as") if provenance else None,
            "Steps": provenance.get("step"),
            "Tokens": provenance.get("tokens"),
            "Validation loss": provenance.get("val_loss"),
            "Warning": describe_leak(provenance[LEAK_KEY]) if provenance.get(LEAK_KEY) else None,
        }
        return html_facts({name: value for name, value in facts.items() if value is not None})

    def encode(self, text: str) -> list[int]:
        """Text as the token ids that the model reads, which begin with its start token if it has one.

        For a model of pre-tokenized data, the text is numbers with spaces or commas between.
        """
        return self._text.with_start(self._encode_without_start(text))

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    def logits(self, text: str | Sequence[int]) -> torch.Tensor:
        """The logits for a text or for token ids, of shape [length, vocabulary]."""
        token_ids = torch.tensor([self._to_token_ids(text)], device=self.module.device)
        with torch.no_grad():
            return self.module(token_ids)[0]

    @property
    def is_bound(self) -> bool:
        """Whether `loglikelihood` gives only a lower bound, as it does for a denoiser."""
        return self.module.is_bound

    def loglikelihood(self, requests: Iterable[tuple[Text, Text]]) -> list[tuple[float, bool]]:
        """For each (context, continuation), the continuation's log-probability in nats and whether it is greedy.

            model.loglikelihood([("The capital of France is", " Paris"), ("The capital of France is", " Rome")])

        Texts are encoded as lm-evaluation-harness does it, and token ids are taken as they are. A context that is too
        long loses its first tokens. A character that the tokenizer lacks is scored as its unknown token, with a
        warning. If `is_bound` is true, each log-probability is a seeded estimate of a lower bound.
        """
        encoded = [self._encode_request(request) for request in requests]
        vocabulary = self.module.vocabulary
        if any(token >= vocabulary.scored_size for _, continuation in encoded for token in continuation):
            raise UserError(f"The ids from {vocabulary.scored_size} on are a transcript's, which is never predicted.")
        incomplete = sum(self._text.has_unknown(context + continuation) for context, continuation in encoded)
        if incomplete:
            warn(
                f"The tokenizer lacks characters of {plural(incomplete, 'request')}. "
                "They are scored as its unknown token, so those scores do not compare with another tokenizer's."
            )
        with torch.no_grad():
            return likelihood.loglikelihood(self.module, encoded)

    def _encode_request(self, request: Any) -> tuple[list[int], list[int]]:
        match request:
            case (str(context), str(continuation)):
                return self._text.encode_pair(context, continuation)
            case (context, continuation) if not isinstance(context, str) and not isinstance(continuation, str):
                return self._to_token_ids(context) or self._text.with_start([]), self._to_token_ids(continuation)
        raise UserError(
            f"loglikelihood takes a list of (context, continuation) pairs, and was given {reprlib.repr(request)} as "
            "one. Give two texts, or two lists of token ids."
        )

    @overload
    def generate(
        self,
        prompt: str | Messages = "",
        *,
        suffix: str | None = None,
        stop: Stop = None,
        echo: bool = True,
        **options: Unpack[SamplingOptions],
    ) -> str: ...
    @overload
    def generate(
        self,
        prompt: list[int],
        *,
        suffix: list[int] | None = None,
        stop: Stop = None,
        echo: bool = True,
        **options: Unpack[SamplingOptions],
    ) -> list[int]: ...
    @overload
    def generate(
        self,
        prompt: list[str] | list[list[int]],
        *,
        suffix: Text | None = None,
        stop: Stop = None,
        echo: bool = True,
        **options: Unpack[SamplingOptions],
    ) -> list[Any]: ...
    def generate(
        self,
        prompt: Any = "",
        *,
        suffix: Any = None,
        stop: Stop = None,
        echo: bool = True,
        **options: Unpack[SamplingOptions],
    ) -> Any:
        """The prompt and its continuation. The result is text if the prompt is, and token ids otherwise.

        Args:
            prompt: A text, token ids, or a list of either. A list is run in batches, and gives a list of what each
                prompt gives alone. A prompt of token ids gets no start token. Messages are answered as by `chat`.
            suffix: A denoiser fills the gap between the prompt and this, instead of continuing the prompt.
            stop: One or several strings. The continuation ends before the first of them that it contains.
            echo: With False, the result is only what was generated.
            options: How to sample.
        """
        sampling = self._sampling_settings(options, has_suffix=suffix is not None)
        if looks_like_chat(prompt) or (_is_list_of_prompts(prompt) and looks_like_chat(prompt[0])):
            return self.chat(prompt, stop=stop, **options)
        stops = self._stop_strings(stop, has_suffix=suffix is not None)
        is_list = _is_list_of_prompts(prompt)
        prompts = list(prompt) if is_list else [prompt]
        are_texts = [isinstance(each, str) for each in prompts]
        prompt_ids = [self._encode_prompt(each) for each in prompts]
        input_ids = [
            self._text.with_start(ids) if is_text or not ids else ids
            for ids, is_text in zip(prompt_ids, are_texts, strict=True)
        ]

        suffix_ids = [] if suffix is None else self._to_token_ids(suffix)
        with torch.no_grad():
            if suffix is None:
                continuations = generate_many(self.module, input_ids, sampling, stops.is_reached)
            else:
                continuations = [self.module.generate(ids, sampling, suffix_ids) for ids in input_ids]

        results: list[str | list[int]] = []
        for ids, generated, is_text in zip(prompt_ids, continuations, are_texts, strict=True):
            if not is_text:
                kept = stops.ids(ids, generated)
                results.append(ids + kept + suffix_ids if echo else kept)
            elif echo:
                results.append(stops.text(ids, generated + suffix_ids, with_prompt=True))
            else:
                results.append(stops.text(ids, generated))
        return results if is_list else results[0]

    @overload
    def chat(
        self,
        messages: str | Messages,
        *,
        system: str | None = None,
        stop: Stop = None,
        **options: Unpack[SamplingOptions],
    ) -> str: ...
    @overload
    def chat(
        self,
        messages: list[str] | list[Messages],
        *,
        system: str | None = None,
        stop: Stop = None,
        **options: Unpack[SamplingOptions],
    ) -> list[str]: ...
    def chat(
        self, messages: Any, *, system: str | None = None, stop: Stop = None, **options: Unpack[SamplingOptions]
    ) -> Any:
        """The assistant's answer to a chat, which is laid out by the template that the model was trained with.

            model.chat([{"role": "user", "content": "What is the capital of France?"}], temperature=0)

        Args:
            messages: A list of messages, or the user's one text. A list of either gives a list of answers. Text that
                spells one of the template's markers stays text.
            system: A system message to put first.
            stop: As in `generate`.
            options: How to sample.
        """
        sampling = self._sampling_settings(options, has_suffix=False)
        stops = self._stop_strings(stop, has_suffix=False)
        is_list = _is_list_of_prompts(messages) and not looks_like_chat(messages)
        prompts = [self._encode_chat(chat, system) for chat in (messages if is_list else [messages])]

        stop_ids = self.module.stop_ids
        self.module.stop_ids = stop_ids | {end_of_turn_id(self.tokenizer)}
        try:
            with torch.no_grad():
                continuations = generate_many(self.module, prompts, sampling, stops.is_reached)
        finally:
            self.module.stop_ids = stop_ids
        answers = [stops.text(ids, generated) for ids, generated in zip(prompts, continuations, strict=True)]
        return answers if is_list else answers[0]

    @cached_property
    def voice(self) -> Voice:
        """What `speak` uses. It raises for a model that cannot speak."""
        return Voice(self.module, self.provenance)

    @overload
    def speak(
        self,
        text: str = "",
        *,
        fields: Mapping[str, Any] | None = None,
        recording: Recording | None = None,
        **options: Unpack[SamplingOptions],
    ) -> Speech: ...
    @overload
    def speak(
        self,
        text: list[str],
        *,
        fields: Mapping[str, Any] | None = None,
        recording: Recording | None = None,
        **options: Unpack[SamplingOptions],
    ) -> list[Speech]: ...
    def speak(
        self,
        text: Any = "",
        *,
        fields: Mapping[str, Any] | None = None,
        recording: Recording | None = None,
        **options: Unpack[SamplingOptions],
    ) -> Any:
        """The sound of a text, from a model that was trained with `data.codec`.

            model.speak("seven", fields={"speaker": "jackson"}).save("seven.wav")

        Args:
            text: The words to speak. A list is run in batches, and gives a list of what each text gives alone.
            fields: The prompt's further fields, if `data.prompt_field` named several.
            recording: An audio file to continue. `text` then begins with its words, and the result is only what is new.
            options: How to sample.
        """
        texts = list(text) if isinstance(text, list | tuple) else [text]
        if not texts or not all(isinstance(each, str) for each in texts):
            raise UserError(f"speak takes a text or a list of texts, and was given {reprlib.repr(text)}.")
        spoken = self.voice.speak(texts, fields or {}, recording, options)
        return spoken[0] if isinstance(text, str) else spoken

    def _encode_chat(self, chat: Any, system: str | None) -> list[int]:
        token_ids = self._text.encode_chat(chat, system)
        if self._text.has_unknown(token_ids):
            warn("The model's tokenizer lacks characters of the chat, so the model reads its unknown token for them.")
        is_masked = getattr(self.module.settings, "mask_documents", None)
        if is_masked and self.module.vocabulary.end_id in token_ids[1:]:
            raise UserError(
                "This model was trained with model.mask_documents, and its template ends each turn with the end id, "
                "so it would not see the question. Tune it on chats with model.mask_documents=false."
            )
        context = self.module.context
        if context and len(token_ids) > context:
            warn(f"The chat has {len(token_ids):,} tokens, and the model sees only the last {context:,} of them.")
        return token_ids

    def _stop_strings(self, stop: Stop, has_suffix: bool) -> StopStrings:
        strings: list[Any] = []  # `StopStrings` checks that they are texts.
        if stop is not None:
            strings = list(stop) if isinstance(stop, list | tuple | set) else [stop]
        if strings and has_suffix:
            raise UserError("A gap has a fixed length, so stop has no effect with suffix. Leave one of them out.")
        if not self.tokenizer.vocabulary.is_text:
            strings = [self.decode(self._text.encode(str(string))) for string in strings]
        return StopStrings(self.tokenizer, strings)

    def _sampling_settings(self, options: SamplingOptions, has_suffix: bool) -> Sampling:
        """The family's defaults with the given options. Options for filling gaps are refused unless it can fill."""
        defaults = self.module.sampling
        if self._writes_answers:
            defaults = defaults.model_copy(update={"stop_at_end": True})  # Nothing after an answer was ever scored.
        given = {key: value for key, value in options.items() if value is not None}
        filling_options = Filling.model_fields.keys() - type(defaults).model_fields.keys()
        unsupported = sorted(given.keys() & filling_options)
        if has_suffix and self.module.is_causal:
            unsupported.append("suffix")
        if unsupported:
            raise UserError(f"{unsupported[0]} is for a denoiser; this model only continues text.")
        return defaults.checked(defaults.model_dump() | given)

    def _encode_prompt(self, prompt: Text) -> list[int]:
        return self._encode_without_start(prompt) if isinstance(prompt, str) else self._to_token_ids(prompt)

    def _to_token_ids(self, text_or_ids: Text) -> list[int]:
        if isinstance(text_or_ids, str):
            return self.encode(text_or_ids)
        try:
            token_ids = [int(token_id) for token_id in text_or_ids]
        except (TypeError, ValueError):
            raise UserError(f"{reprlib.repr(text_or_ids)} is neither a text nor a list of token ids.") from None
        self._text.check_in_vocabulary(token_ids)
        return token_ids

    def _encode_without_start(self, text: str) -> list[int]:
        """Encode a prompt, and refuse characters that the tokenizer lacks."""
        token_ids = self._text.encode(text)
        encode = self.tokenizer.encode_plainly
        unknown_id = self.tokenizer.vocabulary.unknown_id
        if unknown_id in token_ids and unknown_id in encode(text):  # A prompt may spell that token on purpose.
            unknown = "".join(character for character in dict.fromkeys(text) if unknown_id in encode(character))
            raise UserError(f"The model's tokenizer does not know {unknown or text!r}. Leave that out of the prompt.")
        return token_ids
