"""Writing a model into a model folder and loading it from one. The format is in `raylm.artifacts.model_folder`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from raylm.artifacts.checkpoints import UNSEALED, Checkpoint
from raylm.artifacts.model_folder import (
    CONFIG,
    FORMAT,
    PROVENANCE,
    PUBLISHED,
    SPEECH_VERSION,
    VERSION,
    WEIGHTS,
    ModelFolder,
    source_file,
)
from raylm.data.tokenizer import FILE as TOKENIZER_FILE
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.models.family import Family
from raylm.storage import Place, to_json
from raylm.training.sharded import is_sharded, shard_like

if TYPE_CHECKING:
    from raylm.training.parts import Parts

MODEL_PREFIX = "model/"  # Of the weights' names in a checkpoint of format 2.
PLAIN_MODULE_PREFIX = "net."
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
    with _explaining_damage(file), file.fetched() as local_file:
        return load_file(local_file)


@contextmanager
def _explaining_damage(file: Place) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{file} is damaged or missing ({error}). Restore it, or use a checkpoint.") from None


@contextmanager
def _verified_weights(folder: Place) -> Iterator[Path]:
    """Yield a local path to a model folder's weights, which have the hash that its provenance gives."""
    file = folder / WEIGHTS
    provenance = (folder / PROVENANCE).read_json() if (folder / PROVENANCE).exists() else {}
    expected_hash = provenance.get("weights_hash")
    with _explaining_damage(file), file.fetched() as local_file:
        actual_hash = Place.of(local_file).digest()
        if expected_hash and actual_hash and actual_hash != expected_hash:
            remedy = "Restore it, or use a checkpoint"
            if "published_as" in provenance:
                remedy = "Delete its folder, and the published model will be converted again"
            raise UserError(
                f"{file} is damaged: its hash is not the weights_hash in {PROVENANCE}. {remedy}. "
                f"If you changed the weights on purpose, set that key to {actual_hash}."
            )
        yield local_file


def write_model(
    folder: Path, blueprint: Blueprint, weights: dict[str, Tensor], tokenizer: Tokenizer, provenance: dict[str, Any]
) -> None:
    """Fill a local folder with all files of a model folder."""
    write_tensors(weights, folder / WEIGHTS)
    weights_hash = Place.of(folder / WEIGHTS).digest()
    for name, content in small_files(blueprint, tokenizer, {"weights_hash": weights_hash} | provenance).items():
        (folder / name).write_bytes(content)


def small_files(blueprint: Blueprint, tokenizer: Tokenizer, provenance: dict[str, Any]) -> dict[str, bytes]:
    """Return the files of a model folder other than its weights, by name."""
    config = {
        "format": FORMAT,
        "version": SPEECH_VERSION if blueprint.vocabulary.codec else VERSION,
        "model": blueprint.settings.model_dump(mode="json"),
        "vocabulary": blueprint.vocabulary.to_dict(),
        "seq_len": blueprint.seq_len,
    }
    files = {CONFIG: to_json(config), TOKENIZER_FILE: tokenizer.definition.encode(), PROVENANCE: to_json(provenance)}
    files |= {source_file(key): source.encode() for key, source in blueprint.sources.items()}
    if blueprint.published_files is not None:
        files[PUBLISHED] = to_json(blueprint.published_files)
    return files


def parts_in(folder: Place) -> "Parts | None":
    """Return the tensors of a checkpoint of format 2, or None for any other model folder."""
    if (folder / WEIGHTS).exists() or not (folder / ".metadata").exists():
        return None
    if Checkpoint(0, folder).manifest() is None:
        raise UserError(f"{folder} is no whole checkpoint: {UNSEALED}. Use another one, or best/.")
    from raylm.training.parts import Parts  # Torch's distributed checkpoints take a second to import.

    return Parts(folder)


def load_weights(model: nn.Module, weights: dict[str, Tensor], origin: object, assign: bool = False) -> None:
    """Load weights strictly. `origin` names them in an error. A model on the meta device needs `assign=True`."""
    try:
        model.load_state_dict(weights, assign=assign)
    except RuntimeError as error:
        # The first line of torch's message is a heading, and the second is the first mismatch.
        first_mismatch = str(error).splitlines()[1]
        problem = " ".join(first_mismatch.split())[:MAX_PROBLEM_LENGTH]
        raise _misfit_error(origin, problem) from None


def load_into(model: nn.Module, folder: Place) -> None:
    """Load the weights of a model folder or a checkpoint into an existing model, which may be sharded."""
    targets = model.state_dict()
    parts = parts_in(folder)
    if parts:
        stored = parts.placeholders(MODEL_PREFIX)
        targets = _named_like(targets, stored)
        _check_fit(targets, stored, folder)
        parts.read_into(targets, MODEL_PREFIX)
    elif any(map(is_sharded, targets.values())):
        with _verified_weights(folder) as file:
            _load_one_at_a_time(targets, file, folder)
    else:
        load_weights(model, _named_like(read_weights(folder), targets), folder)


def load_into_larger_vocabulary(model: nn.Module, folder: ModelFolder) -> None:
    """Load weights into a model whose vocabulary has further ids after theirs. The rows of those stay as they are."""
    known_ids = folder.blueprint.vocabulary.size
    targets = model.state_dict()
    stored = _named_like(read_weights(folder.place), targets)
    for name in sorted(stored.keys() & targets.keys()):  # Gathering a shard is a collective, so the order is fixed.
        table = stored[name]
        target: Any = targets[name]
        if table.ndim and table.shape[1:] == target.shape[1:] and known_ids <= len(table) < len(target):
            grown = (target.full_tensor() if is_sharded(target) else target).to("cpu", copy=True)
            grown[:known_ids] = table[:known_ids]
            stored[name] = grown

    _check_fit(targets, stored, folder.place)
    for name, target in targets.items():
        target.copy_(shard_like(stored[name], target))


def _named_like(tensors: dict[str, Tensor], others: dict[str, Tensor]) -> dict[str, Tensor]:
    """A user's plain module is wrapped, which prefixes its weights' names. Add or drop that if the names then match."""
    with_prefix = {PLAIN_MODULE_PREFIX + name: tensor for name, tensor in tensors.items()}
    without_prefix = {name.removeprefix(PLAIN_MODULE_PREFIX): tensor for name, tensor in tensors.items()}
    return next((renamed for renamed in (with_prefix, without_prefix) if renamed.keys() == others.keys()), tensors)


def _load_one_at_a_time(targets: dict[str, Tensor], file: Path, origin: Place) -> None:
    with safe_open(file, "pt") as stored:
        names = stored.keys()
        placeholders = {name: torch.empty(stored.get_slice(name).get_shape(), device="meta") for name in names}
    targets = _named_like(targets, placeholders)
    _check_fit(targets, placeholders, origin)
    for name, target in targets.items():
        with safe_open(file, "pt") as stored:  # Closing the file unmaps it, which frees the memory.
            target.copy_(shard_like(stored.get_tensor(name), target))


def _check_fit(targets: dict[str, Tensor], stored: dict[str, Tensor], origin: Place) -> None:
    for name in sorted(targets.keys() | stored.keys()):
        theirs, ours = (list(tensors[name].shape) if name in tensors else "none" for tensors in (stored, targets))
        if theirs != ours:
            raise _misfit_error(origin, f"for {name}, they have {theirs} and the model has {ours}.")


def _misfit_error(origin: object, problem: str) -> UserError:
    return UserError(
        f"The weights of {origin} do not fit this model: {problem} Keep their model settings and data.seq_len."
    )


def read_weights(folder: Place) -> dict[str, Tensor]:
    """Return all weights of a model folder or a checkpoint."""
    parts = parts_in(folder)
    if parts is None:
        with _verified_weights(folder) as file:
            return load_file(file)
    with parts.fetched(MODEL_PREFIX) as local_parts:
        return local_parts.read(local_parts.placeholders(MODEL_PREFIX), MODEL_PREFIX)


def load_model(folder: ModelFolder) -> Family:
    """Build a model folder's model on the CPU, in evaluation mode."""
    model = folder.blueprint.build(for_loading=True)
    weights = read_weights(folder.place)
    if any(tensor.dtype == torch.float64 for tensor in weights.values()):
        model.double()
    load_weights(model, weights, folder.place)
    return model.eval()
