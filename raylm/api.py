"""The commands as Python functions. Each checks its settings before it imports anything heavy.

A recipe is a built-in name, a YAML or JSON file, or a `Config`. Overrides are "key=value" or {"key": value}.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from raylm.errors import UserError
from raylm.settings import recipe as recipes
from raylm.settings.recipe import DEFAULT, Override, Recipe
from raylm.storage import Place

if TYPE_CHECKING:
    import pandas as pd

    from raylm.artifacts.run import Run
    from raylm.data.dataset import Dataset
    from raylm.drivers.planning import Plan
    from raylm.results.model import Model

Path = str | os.PathLike[str]


def prepare(recipe: Recipe = DEFAULT, *overrides: Override) -> Dataset:
    """Tokenize and pack the corpus, unless the cache has it."""
    config = recipes.load(recipe, *overrides)
    from raylm.cluster.session import Cluster
    from raylm.drivers.jobs import JobBuilder

    with Cluster(config.cluster) as cluster:
        return JobBuilder.of(config).prepare(cluster.map)


def pretrain(recipe: Recipe = DEFAULT, *overrides: Override) -> Run:
    """Prepare the data if needed, then train. The same call again resumes."""
    config = recipes.load(recipe, *overrides)
    from raylm.drivers import pretraining

    return pretraining.pretrain(config, recipes.name_of(recipe))


def plan(recipe: Recipe = DEFAULT, *overrides: Override) -> Plan:
    """Parameters, FLOPs, memory, tokens and epochs, without training or allocating anything."""
    config = recipes.load(recipe, *overrides)
    from raylm.drivers import planning

    return planning.plan(config)


def sweep(space: Path | Mapping[str, Any], *overrides: Override) -> pd.DataFrame:
    """Search a space: a built-in name, a file or its content. The same call again resumes.

    The result has a row for each trial, the best first. Its `attrs` hold the sweep's "path" and the "best" recipe.
    """
    from raylm.settings.space import load

    checked = load(space, *overrides)
    from raylm.drivers.sweep import driver

    return driver.sweep(checked).frame()


def stop(run: Path | Run) -> bool:
    """Ask a run or a sweep to checkpoint and end. False if nothing is working on it."""
    from raylm.drivers.stopping import STOP
    from raylm.storage.lock import LOCK, is_locked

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


def evaluate(model: Path | Run, *overrides: Override) -> dict[str, Any]:
    """A model's metrics on its own validation split (with "test" beside them), or on all of `data.path`."""
    changes = recipes.parse(overrides)
    from raylm.cluster.session import Cluster
    from raylm.results.finding import find_model
    from raylm.results.scoring import Scoring

    scoring = Scoring.of(find_model(_path(model)), changes)
    with Cluster(scoring.config.cluster) as cluster:
        cluster.check()
        dataset = scoring.dataset(cluster.map)
        return scoring.result(dataset, cluster.spread(partial(scoring.share, dataset)))


def export(model: Path | Run, out: Path) -> float:
    """Write a model for transformers, or for the rwkv package. Returns how far its logits are off there."""
    from raylm.results.finding import find_model

    folder = find_model(_path(model))
    from raylm.convert import export

    return export.export(folder, Place.of(out))


def report(*runs: Path | Run, out: Path = "report.html") -> str:
    """Write one HTML page for runs and sweeps, and return where it is."""
    from raylm.results.report import render

    place = Place.of(out)
    if place.exists() and (place.is_folder() or "· raylm</title>".encode() not in place.read()):
        raise UserError(f"{place} exists and is no report of raylm's. Choose another file.")
    place.write(render([Place.of(_path(run)) for run in runs]).encode())
    return str(place)


def _path(where: Path | Run) -> str:
    return os.fspath(where) if isinstance(where, str | os.PathLike) else where.path
