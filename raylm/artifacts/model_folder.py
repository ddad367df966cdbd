"""A model folder: weights with all that it takes to use them. Every checkpoint is one too."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raylm.data import tokenizer
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError, check_version
from raylm.models.blueprint import Blueprint
from raylm.settings.families import parse_model_settings
from raylm.storage import Place, to_json
from raylm.vocabulary import Vocabulary

if TYPE_CHECKING:
    from torch import Tensor, nn

    from raylm.models.family import Family

FORMAT = "raylm model"
VERSION = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
PROVENANCE = "provenance.json"
SOURCE = "family.py"
FILES = (CONFIG, WEIGHTS, PROVENANCE, SOURCE, tokenizer.FILE)


def write_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    seen, apart = set(), {}
    for name, tensor in tensors.items():  # The format refuses tensors that share memory, as tied ones do.
        memory = tensor.untyped_storage().data_ptr()
        apart[name] = tensor.detach().to("cpu", copy=memory in seen).contiguous()
        seen.add(memory)
    try:
        save_file(apart, file, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    file.chmod(file.parent.stat().st_mode & 0o666)  # The library makes files that only their owner can read.


def read_tensors(file: Place) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        with file.fetched() as local:
            return load_file(local)
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{file} is damaged or missing ({error}). Restore it, or use a checkpoint.") from None


def write_model(
    folder: Path, blueprint: Blueprint, weights: dict[str, Tensor], used: Tokenizer, provenance: dict[str, Any]
) -> None:
    write_tensors(weights, folder / WEIGHTS)
    (folder / tokenizer.FILE).write_bytes(used.definition.encode())
    (folder / PROVENANCE).write_bytes(to_json({"weights_hash": Place.of(folder / WEIGHTS).digest()} | provenance))
    if blueprint.source is not None:
        (folder / SOURCE).write_bytes(blueprint.source.encode())
    config = {
        "format": FORMAT,
        "version": VERSION,
        "model": blueprint.settings.model_dump(mode="json"),
        "vocabulary": asdict(blueprint.vocabulary),
        "seq_len": blueprint.seq_len,
    }
    (folder / CONFIG).write_bytes(to_json(config))


@dataclass(frozen=True)
class ModelFolder:
    place: Place
    blueprint: Blueprint
    provenance: dict[str, Any]

    @classmethod
    def at(cls, place: Place) -> ModelFolder | None:
        config = (place / CONFIG).read_json() if (place / CONFIG).exists() else None
        if not isinstance(config, dict) or config.get("format") != FORMAT:
            return None
        check_version("model folder", place, config["version"], VERSION)
        for name in (PROVENANCE, tokenizer.FILE):
            if not (place / name).exists():
                raise UserError(f"The model folder {place} lacks its {name}. Copy the whole folder.")
        source = (place / SOURCE).read().decode() if (place / SOURCE).exists() else None
        settings, vocabulary = parse_model_settings(config["model"]), Vocabulary(**config["vocabulary"])
        return cls(place, Blueprint(settings, vocabulary, config["seq_len"], source), (place / PROVENANCE).read_json())

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.read(self.place, self.blueprint.vocabulary)

    def load_into(self, model: nn.Module) -> None:
        load_weights(model, read_tensors(self.place / WEIGHTS), self.place)

    def build(self) -> Family:
        """The model on the CPU, ready to be used."""
        import torch

        model, weights = self.blueprint.build(), read_tensors(self.place / WEIGHTS)
        if any(tensor.dtype == torch.float64 for tensor in weights.values()):
            model.double()
        load_weights(model, weights, self.place)
        return model.eval()

    def copy_to(self, target: Place) -> None:
        """As a model folder only: a checkpoint's optimizer stays behind."""
        with target.publishing(CONFIG) as draft:
            for name in FILES:
                if (self.place / name).exists():
                    (self.place / name).copy_to(Place.of(draft) / name)


def load_weights(model: nn.Module, weights: dict[str, Tensor], origin: object, assign: bool = False) -> None:
    """Strictly. `assign` is for a model on the meta device."""
    try:
        model.load_state_dict(weights, assign=assign)
    except RuntimeError as error:
        problem = " ".join(str(error).splitlines()[1].split())[:300]
        raise UserError(
            f"The weights of {origin} do not fit this model: {problem} Keep their model settings and data.seq_len."
        ) from None
