"""A trained model with its tokenizer, for generating text and computing logits."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import torch

from raylm.artifacts.model_folder import ModelFolder
from raylm.errors import UserError
from raylm.settings.sampling import Filling, Sampling
from raylm.training import hardware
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


class Model:
    """What `raylm.load` returns. Its `module` is the torch module, which maps token ids to logits."""

    def __init__(self, folder: ModelFolder, device: str = "auto") -> None:
        self.path = str(folder.place)
        self.provenance = folder.provenance
        self.tokenizer = folder.tokenizer()
        self.module = load_model(folder).to(hardware.local_device(device))

    def __repr__(self) -> str:
        return f"<raylm {self.module.settings.family} model of {self.module.parameter_count():,} parameters>"

    def encode(self, text: str) -> list[int]:
        """Text as token ids. For a model of pre-tokenized data, the text is numbers with spaces or commas between."""
        if self.tokenizer.vocabulary.is_text:
            return self._encode_text(text)
        return self._parse_token_ids(text)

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

        The result is text if the prompt is, and token ids otherwise.
        """
        sampling = self._sampling_settings(options, has_suffix=suffix is not None)
        prompt_ids = self._to_token_ids(prompt)
        suffix_ids = None if suffix is None else self._to_token_ids(suffix)
        with torch.no_grad():
            generated_ids = self.module.generate(prompt_ids, sampling, suffix_ids)
        token_ids = prompt_ids + generated_ids + (suffix_ids or [])
        return self.decode(token_ids) if isinstance(prompt, str) else token_ids

    def _sampling_settings(self, options: SamplingOptions, has_suffix: bool) -> Sampling:
        """The family's defaults with the given options. Options for filling gaps are refused unless it can fill."""
        defaults = self.module.sampling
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
        token_ids = encode(text).tolist()
        unknown_id = self.tokenizer.vocabulary.unknown_id
        if unknown_id in token_ids:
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
