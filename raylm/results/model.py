"""A trained model with its tokenizer, for generating text and computing logits."""

import re
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import torch

from raylm.artifacts import trust
from raylm.artifacts.model_folder import ModelFolder, phases
from raylm.errors import UserError
from raylm.settings.sampling import Filling, Sampling
from raylm.terminal import html_facts, plural
from raylm.training.weights import load_model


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


class Model:
    """What `raylm.load` returns. Its `module` is the torch module, which maps token ids to logits."""

    def __init__(self, folder: ModelFolder, device: str = "auto") -> None:
        torch_device = _parse_device(str(device))
        trust.confirm_code(folder)
        self.path = str(folder.place)
        self.provenance = folder.provenance
        self.tokenizer = folder.tokenizer()
        self.module = load_model(folder).to(torch_device)

        start_id = folder.blueprint.settings.document_start_id()
        self._start = [] if start_id is None else [start_id]
        self._published = folder.published
        if self._published:
            self.module.stop_ids = {folder.blueprint.vocabulary.end_id, *self._published.stop_ids}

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
            "Context": f"{module.context:,} tokens" if module.context else "unlimited",
            "Published as": phases(provenance)[0].get("published_as") if provenance else None,
            "Steps": provenance.get("step"),
            "Tokens": provenance.get("tokens"),
            "Validation loss": provenance.get("val_loss"),
        }
        return html_facts({name: value for name, value in facts.items() if value is not None})

    def encode(self, text: str) -> list[int]:
        """Text as the token ids that the model reads, which begin with its start token if it has one.

        For a model of pre-tokenized data, the text is numbers with spaces or commas between.
        """
        return self._with_start(self._encode_without_start(text))

    def _encode_without_start(self, text: str) -> list[int]:
        if self.tokenizer.vocabulary.is_text:
            return self._encode_text(text)
        return self._parse_token_ids(text)

    def _with_start(self, token_ids: list[int]) -> list[int]:
        """A chat template may have written the start token already."""
        return token_ids if token_ids[:1] == self._start else self._start + token_ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    def logits(self, text: str | Sequence[int]) -> torch.Tensor:
        """The logits for a text or for token ids, of shape [length, vocabulary]."""
        token_ids = torch.tensor([self._to_token_ids(text)], device=self.module.device)
        with torch.no_grad():
            return self.module(token_ids)[0]

    @overload
    def generate(self, prompt: str = "", *, suffix: str | None = None, **options: Unpack[SamplingOptions]) -> str: ...
    @overload
    def generate(
        self, prompt: list[int], *, suffix: list[int] | None = None, **options: Unpack[SamplingOptions]
    ) -> list[int]: ...
    def generate(self, prompt: Any = "", *, suffix: Any = None, **options: Unpack[SamplingOptions]) -> str | list[int]:
        """The prompt and its continuation. With `suffix`, a denoiser fills the gap between the two instead.

        The result is text if the prompt is, and token ids otherwise. A prompt of token ids gets no start token.
        """
        sampling = self._sampling_settings(options, has_suffix=suffix is not None)
        is_text = isinstance(prompt, str)
        prompt_ids = self._encode_without_start(prompt) if is_text else self._to_token_ids(prompt)
        input_ids = self._with_start(prompt_ids) if is_text or not prompt_ids else prompt_ids
        suffix_ids = None if suffix is None else self._to_token_ids(suffix)
        with torch.no_grad():
            generated_ids = self.module.generate(input_ids, sampling, suffix_ids)
        token_ids = prompt_ids + generated_ids + (suffix_ids or [])
        return self.decode(token_ids) if is_text else token_ids

    def _sampling_settings(self, options: SamplingOptions, has_suffix: bool) -> Sampling:
        """The family's defaults with the given options. Options for filling gaps are refused unless it can fill."""
        defaults = self.module.sampling
        if self._published and self._published.has_chat_template:
            defaults = defaults.model_copy(update={"stop_at_end": True})  # A chat model's answer ends with its turn.
        given = {key: value for key, value in options.items() if value is not None}
        filling_options = Filling.model_fields.keys() - type(defaults).model_fields.keys()
        unsupported = sorted(given.keys() & filling_options)
        if has_suffix and self.module.is_causal:
            unsupported.append("suffix")
        if unsupported:
            raise UserError(f"{unsupported[0]} is for a denoiser; this model only continues text.")
        return defaults.checked(defaults.model_dump() | given)

    def _to_token_ids(self, text_or_ids: str | Sequence[int]) -> list[int]:
        if isinstance(text_or_ids, str):
            return self.encode(text_or_ids)
        token_ids = [int(token_id) for token_id in text_or_ids]
        self._check_in_vocabulary(token_ids)
        return token_ids

    def _encode_text(self, text: str) -> list[int]:
        # Python turns the bytes of a command line that are not UTF-8 into surrogates.
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise UserError("The prompt is not valid UTF-8. Check the terminal's encoding.")
        encode = self.tokenizer.encode_plainly
        token_ids = self._published.encode_prompt(text) if self._published else encode(text).tolist()
        unknown_id = self.tokenizer.vocabulary.unknown_id
        if unknown_id in token_ids and unknown_id in encode(text):  # A prompt may spell that token on purpose.
            unknown = "".join(character for character in dict.fromkeys(text) if unknown_id in encode(character))
            raise UserError(f"The model's tokenizer does not know {unknown or text!r}. Leave that out of the prompt.")
        return token_ids

    def _parse_token_ids(self, text: str) -> list[int]:
        words = text.strip().strip("[]").replace(",", " ").split()
        if not all(word.isdecimal() for word in words):
            raise UserError(f"This model reads token ids, not text. Give a prompt such as '12 7', not {text!r}.")
        token_ids = [int(word) for word in words]
        self._check_in_vocabulary(token_ids)
        return token_ids

    def _check_in_vocabulary(self, token_ids: list[int]) -> None:
        vocab_size = self.tokenizer.vocabulary.size
        for token_id in token_ids:
            if not 0 <= token_id < vocab_size:
                raise UserError(f"The token id {token_id} is not in this model's vocabulary. Use 0…{vocab_size - 1}.")
