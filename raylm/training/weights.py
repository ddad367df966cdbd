"""Writing a model into a model folder, and loading it from one."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from raylm.artifacts.model_folder import CONFIG, FORMAT, PROVENANCE, SOURCE, VERSION, WEIGHTS, ModelFolder
from raylm.data import tokenizer
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.models.family import Family
from raylm.storage import Place, to_json


def write_tensors(tensors: dict[str, Tensor], file: Path) -> None:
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


def load_weights(model: nn.Module, weights: dict[str, Tensor], origin: object, assign: bool = False) -> None:
    """Strictly. `assign` is for a model on the meta device."""
    try:
        model.load_state_dict(weights, assign=assign)
    except RuntimeError as error:
        problem = " ".join(str(error).splitlines()[1].split())[:300]
        raise UserError(
            f"The weights of {origin} do not fit this model: {problem} Keep their model settings and data.seq_len."
        ) from None


def load_into(model: nn.Module, folder: Place) -> None:
    load_weights(model, read_tensors(folder / WEIGHTS), folder)


def load_model(folder: ModelFolder) -> Family:
    """The model on the CPU, ready to be used."""
    model, weights = folder.blueprint.build(), read_tensors(folder.place / WEIGHTS)
    if any(tensor.dtype == torch.float64 for tensor in weights.values()):
        model.double()
    load_weights(model, weights, folder.place)
    return model.eval()
