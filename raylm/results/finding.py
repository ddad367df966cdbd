"""What a name for a model or a checkpoint means."""

import os
from collections.abc import Callable

from raylm.artifacts.checkpoints import Checkpoint
from raylm.artifacts.model_folder import ModelFolder
from raylm.artifacts.run import Run
from raylm.convert.importing import imported
from raylm.errors import UserError
from raylm.storage import Place


def find_model(name: str | os.PathLike[str], key: str = "MODEL") -> ModelFolder:
    """A model folder, a checkpoint, a run folder's `best/`, or a published model in a folder or on the hub."""
    place = Place.of(name)
    if folder := ModelFolder.at(place) or ModelFolder.at(place / "best"):
        return folder
    if Run(place).record():
        raise UserError(f"{key}: the run {place} has no best/ before its first evaluation. Name a checkpoint of it.")
    if folder := imported(os.fspath(name)):
        return folder
    problem = "holds no model" if place.exists() else "does not exist"
    raise UserError(f"{key}: {place} {problem}. Give a run folder, a model folder or a hub name.")


def find_checkpoint(name: str, warn: Callable[[str], None]) -> ModelFolder:
    """A whole checkpoint. Of a run, that is the last before its decay, or else its newest."""
    place = Place.of(name)
    checkpoints = Run(place).checkpoints
    found = checkpoints.before_decay() or checkpoints.newest_whole(warn) or Checkpoint(0, place)
    if (fault := found.fault()) or not (folder := ModelFolder.at(found.place)):
        raise UserError(
            f"train.resume_from: {found.place} is no whole checkpoint ({fault if place.exists() else 'it is absent'}). "
            "Give a run folder or one of its checkpoints/step-N; for weights alone, use train.init_from."
        )
    return folder
