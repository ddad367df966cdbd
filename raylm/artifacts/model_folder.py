"""A model folder: weights with all that it takes to use them. A run's `best/` and `final/` are such.

config.json        the model's settings, vocabulary and sequence length
model.safetensors  the weights
tokenizer.json     the tokenizer
provenance.json    how the model was made
family.py          the source code, if the family is a user's own

A checkpoint serves as one too, although in format 2 its weights are in parts.
`raylm.training.weights` writes these files and loads the weights, since that needs torch.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from raylm.data import tokenizer
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError, check_version
from raylm.models.blueprint import Blueprint
from raylm.settings.families import parse_model_settings
from raylm.storage import Place
from raylm.vocabulary import Vocabulary

FORMAT = "raylm model"
VERSION = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
PROVENANCE = "provenance.json"
SOURCE = "family.py"


@dataclass(frozen=True)
class ModelFolder:
    place: Place
    blueprint: Blueprint
    provenance: dict[str, Any]

    @classmethod
    def at(cls, place: Place) -> ModelFolder | None:
        """The model folder at this place, or None if there is none. The weights are not read."""
        if not (place / CONFIG).exists():
            return None
        config = (place / CONFIG).read_json()
        if not isinstance(config, dict) or config.get("format") != FORMAT:
            return None  # It may be another library's config.json.
        check_version("model folder", place, config["version"], VERSION)
        for name in (PROVENANCE, tokenizer.FILE):
            if not (place / name).exists():
                raise UserError(f"The model folder {place} lacks its {name}. Copy the whole folder.")

        source = (place / SOURCE).read().decode() if (place / SOURCE).exists() else None
        settings = parse_model_settings(config["model"])
        vocabulary = Vocabulary(**config["vocabulary"])
        blueprint = Blueprint(settings, vocabulary, config["seq_len"], source)
        return cls(place, blueprint, provenance=(place / PROVENANCE).read_json())

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.read(self.place, self.blueprint.vocabulary)
