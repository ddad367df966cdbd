"""Finding the runs that a command began with release 0.1.0, so that they go on with the settings and data they had."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from raylm.artifacts.run import DATA_KEY, READING_KEY, Run
from raylm.data.build.builder import shard_settings
from raylm.errors import UserError
from raylm.settings import recipe as recipes
from raylm.settings.config import Config
from raylm.settings.families import SubclassSettings
from raylm.settings.recipe import Override, Recipe
from raylm.storage import Place, storage_root
from raylm.terminal import warn


def settings_as_begun(recipe: Recipe, overrides: Sequence[Override], config: Config) -> Config:
    """`config`, unless that release read the settings differently and began a run with what it read."""
    is_subclass = isinstance(config.model, SubclassSettings)
    if isinstance(recipe, Config) or (os.fspath(recipe) in recipes.packaged("recipes") and not is_subclass):
        return config
    with suppress(UserError):
        earlier = recipes.load(recipe, recipes.parse(overrides, quietly=True), as_first_release=True)
        if _result_settings(earlier) == _result_settings(config):
            return config
        for run, _ in _first_release_runs(earlier, recipes.name_of(recipe)):
            if _result_settings(_stored_config(run)) == _result_settings(earlier):
                cause = f"misread {recipe}, as when a section occurs twice"
                if is_subclass:
                    cause = f"gave {config.model.family} none of its base family's settings"
                warn(
                    f"raylm 0.1.0 {cause}. {run.path} goes on with the settings that it began with, which its "
                    "config.yaml shows. For a new run, choose a new run.dir."
                )
                return earlier
    return config


def data_identities(config: Config, name: str, identity: dict[str, Any]) -> set[str]:
    """The identities of the data that those runs began with. `identity` is the command's, without its data."""
    found = set()
    for run, stored in _first_release_runs(config, name):
        # Keys that a later release adds to an identity are not compared.
        if any(identity.get(key) != value for key, value in stored.items() if key != DATA_KEY):
            continue
        with suppress(UserError):
            if config.run.dir or shard_settings(_stored_config(run).data) == shard_settings(config.data):
                found.add(stored[DATA_KEY])
    return found


def _first_release_runs(config: Config, name: str) -> Iterator[tuple[Run, dict[str, Any]]]:
    """The runs that the command may mean, with their identities.

    A default run folder is named after the data too, which is not known yet, so all folders of the recipe count.
    """
    if config.run.dir:
        places = [Place.of(config.run.dir)]
    else:
        places = [place for place in (storage_root() / "runs").children() if place.name.startswith(f"{name}-")]
    for run in map(Run, places):
        record = None
        with suppress(UserError):  # A damaged neighbour must not stop this run.
            record = run.record()
        if record and READING_KEY not in record and run.config_file.exists():
            yield run, record["identity"]


def _stored_config(run: Run) -> Config:
    return Config.checked(recipes.read_mapping(str(run.config_file), built_in={}, kind="recipe"))


def _result_settings(config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    return config.result_shaping(), shard_settings(config.data)
