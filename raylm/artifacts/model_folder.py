"""A model folder: weights with all that it takes to use them. A run's `best/` and `final/` are such.

config.json        the model's settings, vocabulary (with any codec) and sequence length
model.safetensors  the weights
tokenizer.json     the tokenizer
provenance.json    how the model was made, with the template of any chats that it was trained on
family.py          the source code, if the family is a user's own
mixer.py, mlp.py   the source code of `model.mixer` and `model.mlp`, if they are set
published.json     the original files of the published model that the weights descend from, if any

A checkpoint serves as one too, although in format 2 its weights are in parts.
`raylm.training.weights` writes these files and loads the weights, since that needs torch.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from raylm.artifacts.leaks import LEAK_KEY
from raylm.artifacts.published import Published
from raylm.data import tokenizer
from raylm.data.chat_template import ChatTemplate
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError, check_version
from raylm.models.blueprint import Blueprint
from raylm.settings.families import Length, parse_model_settings
from raylm.storage import Place
from raylm.vocabulary import Vocabulary

FORMAT = "raylm model"
VERSION = 1
SPEECH_VERSION = 2  # That of a model whose vocabulary has a codec.
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
PROVENANCE = "provenance.json"
PUBLISHED = "published.json"


def source_file(key: str) -> str:
    """Return the name of the file that holds the code of the setting `model.KEY`."""
    return f"{key}.py"


@dataclass(frozen=True)
class ModelFolder:
    place: Place
    blueprint: Blueprint
    provenance: dict[str, Any]
    trained_template: ChatTemplate | None = None  # That of the latest chats that raylm trained these weights on.

    @classmethod
    def at(cls, place: Place) -> ModelFolder | None:
        """The model folder at this place, or None if there is none. The weights are not read."""
        if not (place / CONFIG).exists():
            return None
        config = (place / CONFIG).read_json()
        if not isinstance(config, dict) or config.get("format") != FORMAT:
            return None  # It may be another library's config.json.
        try:
            check_version("model folder", place, config["version"], SPEECH_VERSION)
            return cls._read(place, config)
        except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
            reason = f"{type(error).__name__}: {str(error).splitlines()[0]}"
            raise UserError(
                f"The model folder {place} has a damaged file ({reason}). Restore it from a copy."
            ) from None

    @classmethod
    def _read(cls, place: Place, config: dict[str, Any]) -> ModelFolder:
        settings = parse_model_settings(dict(config["model"]))
        source_files = {key: source_file(key) for key in settings.code_references()}
        for name in (PROVENANCE, tokenizer.FILE, *source_files.values()):
            if not (place / name).exists():
                raise UserError(f"The model folder {place} lacks its {name}. Copy the whole folder.")

        provenance = dict((place / PROVENANCE).read_json())
        published_files = None
        if (place / PUBLISHED).exists():
            published_files = TypeAdapter(dict[str, str]).validate_python((place / PUBLISHED).read_json())
        seq_len = TypeAdapter(Length).validate_python(config["seq_len"])
        longest = TypeAdapter(Length).validate_python(max([seq_len, *map(_seq_len_of, phases(provenance))]))
        blueprint = Blueprint(
            settings,
            TypeAdapter(Vocabulary).validate_python(config["vocabulary"]),
            seq_len,
            published_files=published_files,
            earlier_seq_len=longest if longest > seq_len else None,
        )
        sources = {key: (place / name).read().decode() for key, name in source_files.items()}
        return cls(place, blueprint.with_sources(sources), provenance, _trained_template(provenance))

    @property
    def longest_seq_len(self) -> int:
        """The length of the longest sequences that these weights were trained on, in any phase."""
        return self.blueprint.earlier_seq_len or self.blueprint.seq_len

    @property
    def leak(self) -> str | None:
        """The leak that was found when the model was trained, if any; see `raylm.artifacts.leaks`."""
        leak = self.provenance.get(LEAK_KEY)
        return str(leak) if leak else None

    @property
    def published(self) -> Published | None:
        files = self.blueprint.published_files
        return None if files is None else Published(files)

    @property
    def chat_template(self) -> ChatTemplate | None:
        """The template in which the model expects a chat, or None if it knows no chats."""
        published = self.published
        return self.trained_template or (published.chat_template if published else None)

    def tokenizer(self) -> Tokenizer:
        stored = Tokenizer.read(self.place, self.blueprint.vocabulary)
        stored.chat_template = self.chat_template
        stored.start_id = self.blueprint.settings.document_start_id()
        return stored


def phases(provenance: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The provenance of each run that the weights went through, with the earliest first. That may be an import."""
    found = []
    while provenance:
        found.append(provenance)
        provenance = provenance.get("earlier_phase")
    return found[::-1]


def had_prompts(phase: dict[str, Any]) -> bool:
    """Whether a run trained on prompts with responses, or on chats."""
    match phase:
        case {"data": {"splits": {"train": {"scored_tokens": _}}}}:
            return True
    return False


def _trained_template(provenance: dict[str, Any]) -> ChatTemplate | None:
    for phase in reversed(phases(provenance)):
        if phase.get("chat_template"):
            return TypeAdapter(ChatTemplate).validate_python(phase["chat_template"])
    return None


def _seq_len_of(phase: dict[str, Any]) -> int:
    """An import has the length at its top level, if at all, and a run has it among its settings."""
    return phase.get("seq_len") or phase.get("settings", {}).get("data", {}).get("seq_len", 0)
