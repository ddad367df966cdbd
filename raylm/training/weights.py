"""Writing a model into a model folder and loading it from one. The format is in `raylm.artifacts.model_folder`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from raylm.artifacts.model_folder import CONFIG, FORMAT, PROVENANCE, SOURCE, VERSION, WEIGHTS, ModelFolder
from raylm.data.tokenizer import FILE as TOKENIZER_FILE
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.models.family import Family
from raylm.storage import Place, to_json

MAX_PROBLEM_LENGTH = 300  # Torch lists every mismatched key, which can fill a screen.


def write_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    # safetensors rejects tensors that share memory, as tied weights do, so later ones are copied.
    seen_storages = set()
    unshared = {}
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        unshared[name] = tensor.detach().to("cpu", copy=storage in seen_storages).contiguous()
        seen_storages.add(storage)
    try:
        save_file(unshared, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    # safetensors makes files that only their owner can read. Give this one its folder's read and write permissions.
    file.chmod(file.parent.stat().st_mode & 0o666)


def read_tensors(file: Place) -> dict[str, Tensor]:
    try:
        with file.fetched() as local_file:
            return load_file(local_file)
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{file} is damaged or missing ({error}). Restore it, or use a checkpoint.") from None


def write_model(
    folder: Path, blueprint: Blueprint, weights: dict[str, Tensor], tokenizer: Tokenizer, provenance: dict[str, Any]
) -> None:
    """Fill a local folder with all files of a model folder."""
    write_tensors(weights, folder / WEIGHTS)
    (folder / TOKENIZER_FILE).write_bytes(tokenizer.definition.encode())
    weights_hash = Place.of(folder / WEIGHTS).digest()
    (folder / PROVENANCE).write_bytes(to_json({"weights_hash": weights_hash} | provenance))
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
    """Load weights strictly. `origin` names them in an error. A model on the meta device needs `assign=True`."""
    try:
        model.load_state_dict(weights, assign=assign)
    except RuntimeError as error:
        # The first line of torch's message is a heading, and the second is the first mismatch.
        first_mismatch = str(error).splitlines()[1]
        problem = " ".join(first_mismatch.split())[:MAX_PROBLEM_LENGTH]
        raise UserError(
            f"The weights of {origin} do not fit this model: {problem} Keep their model settings and data.seq_len."
        ) from None


def load_into(model: nn.Module, folder: Place) -> None:
    """Load the weights of a model folder into an existing model."""
    load_weights(model, read_tensors(folder / WEIGHTS), folder)


def load_model(folder: ModelFolder) -> Family:
    """Build a model folder's model on the CPU, in evaluation mode."""
    model = folder.blueprint.build(for_loading=True)
    weights = read_tensors(folder.place / WEIGHTS)
    if any(tensor.dtype == torch.float64 for tensor in weights.values()):
        model.double()
    load_weights(model, weights, folder.place)
    return model.eval()
