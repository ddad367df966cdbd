"""Resolving the name that a user gives for a model or a checkpoint."""

import os
from collections.abc import Callable

from raylm.artifacts.checkpoints import MANIFEST, Checkpoint
from raylm.artifacts.model_folder import WEIGHTS, ModelFolder
from raylm.artifacts.run import Run
from raylm.convert.importing import import_model
from raylm.errors import UserError
from raylm.storage import Place


def find_model(name: str | os.PathLike[str], key: str = "MODEL") -> ModelFolder:
    """A model folder, a checkpoint, a run folder's `best/`, or a published model in a folder or on the hub.

    `key` is the setting or argument that `name` came from, for error messages.
    """
    place = Place.of(name)
    folder = stored_model(place)
    if folder:
        _verify_parts(folder.place, key)
        return folder
    if Run(place).record():
        raise UserError(f"{key}: the run {place} has no best/ before its first evaluation. Name a checkpoint of it.")

    folder = import_model(os.fspath(name))
    if folder:
        return folder
    problem = "holds no model" if place.exists() else "does not exist"
    raise UserError(f"{key}: {place} {problem}. Give a run folder, a model folder or a hub name.")


def stored_model(place: Place) -> ModelFolder | None:
    """The model folder at this place, or its run's `best/`. Nothing is downloaded or converted."""
    return ModelFolder.at(place) or ModelFolder.at(place / "best")


def _verify_parts(place: Place, key: str) -> None:
    """Weights in one file are verified as they are loaded. A checkpoint in parts has its hashes in its manifest."""
    if (place / WEIGHTS).exists() or not (place / MANIFEST).exists():
        return
    fault = Checkpoint(0, place).fault()
    if fault:
        raise UserError(f"{key}: {place} is no whole checkpoint: {fault}. Use another one, or best/.")


def find_checkpoint(name: str, warn: Callable[[str], None]) -> ModelFolder:
    """The checkpoint for `train.resume_from`. Of a run, the one before the learning rate decays, or the newest."""
    place = Place.of(name)
    checkpoints = Run(place).checkpoints
    checkpoint = checkpoints.before_decay() or checkpoints.newest_whole(warn)
    if checkpoint is None:
        checkpoint = Checkpoint(0, place)  # The name may be that of a checkpoint itself. Its step is not used.

    fault = checkpoint.fault()
    folder = None if fault else ModelFolder.at(checkpoint.place)
    if folder is None:
        reason = fault if place.exists() else "it is absent"
        raise UserError(
            f"train.resume_from: {checkpoint.place} is no whole checkpoint ({reason}). "
            "Give a run folder or one of its checkpoints/step-N; for weights alone, use train.init_from."
        )
    return folder
