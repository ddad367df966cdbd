"""A run's tensors under the names that a checkpoint of format 2 gives them, on their way out and on their way back.

    model/NAME                  a weight or a buffer
    optimizer/PARAMETER/FIELD   the optimizer's state. A field that is not a tensor is stored in the manifest.
    carried/NAME                the state that a recurrent family carries over steps
    average/NAME                the moving average of model/NAME, if `optim.average` is set

The names and shapes do not depend on the number of workers or on `train.parallel`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from raylm.artifacts.checkpoints import OPTIMIZER, ROW_STATE
from raylm.settings.section import flatten, nest
from raylm.storage import Place
from raylm.training.parts import Parts
from raylm.training.sharded import is_sharded, shard_like
from raylm.training.step import TrainStep
from raylm.training.weights import MODEL_PREFIX, load_into, read_tensors

OPTIMIZER_PREFIX = "optimizer/"
CARRIED_PREFIX = "carried/"
AVERAGE_PREFIX = "average/"
SEPARATOR = "/"  # Parameter names hold dots.
VALUES_KEY = "optimizer_values"  # In the manifest.
AVERAGE_KEY = "average_total_weight"  # In the manifest, if the checkpoint has an average.


def take(train_step: TrainStep) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return copies in host memory of the tensors that this rank writes, and the manifest's entries for the rest."""
    model = train_step.model
    optimizer_state = flatten(train_step.optimizer.state_dict(model), separator=SEPARATOR)
    values = {name: value for name, value in optimizer_state.items() if not isinstance(value, Tensor)}

    tensors = {MODEL_PREFIX + name: tensor for name, tensor in model.state_dict().items()}
    tensors |= {OPTIMIZER_PREFIX + name: value for name, value in optimizer_state.items() if name not in values}
    tensors |= {CARRIED_PREFIX + name: tensor for name, tensor in train_step.state.items()}

    entries: dict[str, Any] = {VALUES_KEY: values}
    average = train_step.average
    if average and not average.is_empty:
        tensors |= {AVERAGE_PREFIX + name: tensor for name, tensor in average.tensors.items()}
        entries[AVERAGE_KEY] = average.total_weight

    group = train_step.process_group
    own_names = sorted(_own_names(tensors, group.rank, group.world_size))  # The weights then lie together in the file.
    return {name: tensors[name].detach().to("cpu", copy=True) for name in own_names}, entries


def _own_names(tensors: dict[str, Tensor], rank: int, world_size: int) -> Iterator[str]:
    """Every rank writes its part of a sharded tensor. Each other tensor goes to the rank that has least so far."""
    bytes_by_rank = [0] * world_size
    for name in sorted(tensors, key=lambda name: (-tensors[name].numel(), name)):
        if is_sharded(tensors[name]):
            yield name
            continue
        owner = bytes_by_rank.index(min(bytes_by_rank))
        bytes_by_rank[owner] += tensors[name].nbytes
        if owner == rank:
            yield name


def restore(train_step: TrainStep, folder: Place, manifest: dict[str, Any]) -> None:
    """Load a verified checkpoint of either format from a local folder."""
    load_into(train_step.model, folder)
    parameters = dict(train_step.model.named_parameters())
    if manifest["version"] == 1:
        optimizer_state = _read_format_1_optimizer(folder, parameters)
        carried = read_tensors(folder / ROW_STATE) if train_step.state else {}
    else:
        parts = Parts(folder)
        optimizer_state = nest(_read_optimizer(parts, parameters) | manifest[VALUES_KEY], separator=SEPARATOR)
        carried = parts.read(parts.placeholders(CARRIED_PREFIX), CARRIED_PREFIX)
        if train_step.average and AVERAGE_KEY in manifest:
            parts.read_into(train_step.average.tensors, AVERAGE_PREFIX)
            train_step.average.total_weight = manifest[AVERAGE_KEY]
    train_step.optimizer.load_state_dict(train_step.model, optimizer_state)
    train_step.state = {name: tensor.to(train_step.device) for name, tensor in carried.items()}


def _read_optimizer(parts: Parts, parameters: dict[str, Any]) -> dict[str, Tensor]:
    targets = {}
    for name, stored in parts.placeholders(OPTIMIZER_PREFIX).items():
        parameter = parameters[name.partition(SEPARATOR)[0]]
        if stored.shape == parameter.shape:
            targets[name] = torch.empty_like(parameter.detach(), dtype=stored.dtype)
        else:
            targets[name] = torch.empty_like(stored, device="cpu")
    return parts.read_into(targets, OPTIMIZER_PREFIX)


def _read_format_1_optimizer(folder: Place, parameters: dict[str, Any]) -> dict[str, Any]:
    has_shards = any(map(is_sharded, parameters.values()))
    state = torch.load((folder / OPTIMIZER).path, map_location="cpu", weights_only=True, mmap=has_shards)
    for name, fields in state.items():
        for field, value in fields.items():
            if has_shards and isinstance(value, Tensor):
                is_per_element = value.shape == parameters[name].shape
                fields[field] = shard_like(value, parameters[name]) if is_per_element else value.clone()
    return state
