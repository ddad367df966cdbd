"""The commands as Python functions. Each checks its settings before it imports anything heavy.

A recipe is a built-in name, a YAML or JSON file, or a `Config`. Overrides are "key=value" or {"key": value}.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from raylm import recipe as recipes
from raylm.errors import UserError
from raylm.recipe import DEFAULT, Override, Recipe
from raylm.storage import Place

if TYPE_CHECKING:
    from raylm.data.dataset import Dataset
    from raylm.planning import Plan
    from raylm.results.model import Model
    from raylm.training.run import Run

Path = str | os.PathLike[str]


def prepare(recipe: Recipe = DEFAULT, *overrides: Override) -> Dataset:
    """Tokenize and pack the corpus, unless the cache has it."""
    config = recipes.load(recipe, *overrides)
    from raylm.cluster.session import Cluster
    from raylm.jobs import Draft

    with Cluster(config.cluster) as cluster:
        return Draft.of(config).prepare(cluster.map)


def pretrain(recipe: Recipe = DEFAULT, *overrides: Override) -> Run:
    """Prepare the data if needed, then train. The same call again resumes."""
    config = recipes.load(recipe, *overrides)
    from raylm import pretraining

    return pretraining.pretrain(config, recipes.name_of(recipe))


def plan(recipe: Recipe = DEFAULT, *overrides: Override) -> Plan:
    """Parameters, FLOPs, memory, tokens and epochs, without training or allocating anything."""
    config = recipes.load(recipe, *overrides)
    from raylm import planning

    return planning.plan(config)


def stop(run: Path | Run) -> bool:
    """Ask a run or a sweep to checkpoint and end. False if nothing is working on it."""
    from raylm.lock import LOCK, is_locked
    from raylm.stopping import STOP

    place = Place.of(_path(run))
    if not any((place / name).exists() for name in (LOCK, "run.json", "sweep.json")):
        raise UserError(f"{place} is no run or sweep folder. Give the path that `raylm pretrain` printed.")
    if is_working := is_locked(place):
        (place / STOP).write(b"")
    return is_working


def load(model: Path | Run, device: str = "auto") -> Model:
    """A model folder, a checkpoint, or a run's best weights, on "cpu", "cuda" or whichever is there."""
    from raylm.results.finding import find_model

    folder = find_model(_path(model))
    from raylm.results.model import Model

    return Model(folder, device)


def _path(where: Path | Run) -> str:
    return os.fspath(where) if isinstance(where, str | os.PathLike) else where.path
