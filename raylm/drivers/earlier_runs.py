"""Finding the runs that a command began with release 0.1.0, which `raylm.data.build.as_begun` then serves."""

from contextlib import suppress
from typing import Any

import yaml

from raylm.artifacts.run import DATA_KEY, READING_KEY, Run
from raylm.data.build.builder import shard_settings
from raylm.errors import UserError
from raylm.settings.config import Config, DataSettings
from raylm.storage import Place, storage_root


def identities_of_runs(config: Config, name: str, identity: dict[str, Any]) -> set[str]:
    """The identities of the data of the runs that this command began with the first release.

    `identity` is the command's, without its data. A default run folder is named after the data too, which is not known
    yet, so the folders of this recipe are searched.
    """
    if config.run.dir:
        places = [Place.of(config.run.dir)]
    else:
        places = [place for place in (storage_root() / "runs").children() if place.name.startswith(f"{name}-")]

    found = set()
    for run in map(Run, places):
        with suppress(UserError, FileNotFoundError):  # A damaged neighbour must not stop this run.
            record = run.record()
            if record is None or READING_KEY in record:
                continue
            stored = record["identity"]
            # Keys that a later release adds to an identity are not compared.
            has_same_settings = all(identity.get(key) == value for key, value in stored.items() if key != DATA_KEY)
            if has_same_settings and (config.run.dir or _has_same_corpus(run, config)):
                found.add(stored[DATA_KEY])
    return found


def _has_same_corpus(run: Run, config: Config) -> bool:
    stored = shard_settings(DataSettings.checked(yaml.safe_load(run.config_file.read())["data"]))
    return stored == shard_settings(config.data)
