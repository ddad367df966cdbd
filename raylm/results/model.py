"""A trained model, ready to use."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import torch

from raylm.artifacts.model_folder import ModelFolder
from raylm.errors import UserError
from raylm.settings.sampling import Filling
from raylm.training import hardware
from raylm.training.weights import load_model


class SamplingOptions(TypedDict, total=False):
    """What is left out or None is the family's default. See `Sampling` and `Filling`."""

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
    """A model with its tokenizer, as `raylm.load` returns it. `module` is the torch module: ids to logits."""

    def __init__(self, folder: ModelFolder, device: str = "auto") -> None:
        self.path = str(folder.place)
        self.provenance = folder.provenance
        self.tokenizer = folder.tokenizer()
        self.module = load_model(folder).to(hardware.local_device(device))

    def __repr__(self) -> str:
        return f"<raylm {self.module.settings.family} model of {self.module.parameter_count():,} parameters>"

    def encode(self, text: str) -> list[int]:
        """For a model of ready ids, the text is numbers with spaces or commas between."""
        if not self.tokenizer.vocabulary.is_text:
            words = text.strip().strip("[]").replace(",", " ").split()
            if not all(word.isdecimal() for word in words):
                raise UserError(f"This model reads ready ids, not text. Give a prompt such as '12 7', not {text!r}.")
            return self._checked([int(word) for word in words])
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise UserError("The prompt is not valid UTF-8. Check the terminal's encoding.")
        ids = self.tokenizer.encode_plainly(text).tolist()
        if (unknown := self.tokenizer.vocabulary.unknown_id) in ids:
            strange = "".join(it for it in dict.fromkeys(text) if unknown in self.tokenizer.encode_plainly(it))
            raise UserError(f"The model's tokenizer does not know {strange or text!r}. Leave that out of the prompt.")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    def logits(self, text: str | Sequence[int]) -> torch.Tensor:
        """[positions, vocabulary]."""
        with torch.no_grad():
            return self.module(torch.tensor([self._ids(text)], device=self.module.device))[0]

    @overload
    def generate(self, prompt: str = "", *, suffix: str | None = None, **options: Unpack[SamplingOptions]) -> str: ...
    @overload
    def generate(
        self, prompt: list[int], *, suffix: list[int] | None = None, **options: Unpack[SamplingOptions]
    ) -> list[int]: ...
    def generate(self, prompt: Any = "", *, suffix: Any = None, **options: Unpack[SamplingOptions]) -> str | list[int]:
        """The prompt with its continuation, or with a gap filled and then `suffix`. Ids in give ids out."""
        defaults = self.module.sampling
        given = {key: value for key, value in options.items() if value is not None}
        for_gaps = given.keys() & (Filling.model_fields.keys() - type(defaults).model_fields.keys())
        if for_gaps or (suffix is not None and self.module.is_causal):
            raise UserError(f"{min(for_gaps, default='suffix')} is for a denoiser; this model only continues text.")
        sampling = defaults.checked(defaults.model_dump() | given)
        before, after = self._ids(prompt), None if suffix is None else self._ids(suffix)
        with torch.no_grad():
            ids = before + self.module.generate(before, sampling, after) + (after or [])
        return self.decode(ids) if isinstance(prompt, str) else ids

    def _ids(self, text: str | Sequence[int]) -> list[int]:
        return self.encode(text) if isinstance(text, str) else self._checked([int(id) for id in text])

    def _checked(self, ids: list[int]) -> list[int]:
        size = self.tokenizer.vocabulary.size
        if wrong := [id for id in ids if not 0 <= id < size]:
            raise UserError(f"The id {wrong[0]} is not in this model's vocabulary. Use 0…{size - 1}.")
        return ids
