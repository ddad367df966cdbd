"""Gives a sweep that release 0.1.0 began the data that it began with, even if that release misread the corpus."""

from contextlib import suppress
from typing import Any

from raylm.artifacts.run import DATA_KEY
from raylm.artifacts.sweep_folder import SweepFolder
from raylm.data.build.as_begun import say_if_misread
from raylm.data.mapper import Mapper
from raylm.drivers.sweep.datasets import Datasets
from raylm.drivers.sweep.points import settings_identity
from raylm.errors import UserError
from raylm.settings.space import Space
from raylm.storage import Place, storage_root


def prepare_datasets(space: Space, mapper: Mapper) -> Datasets:
    """Return the first release's datasets if a sweep with these settings began on them, and otherwise today's."""
    identities = _data_of_earlier_sweeps(space)
    if identities:
        with suppress(UserError):  # The corpus has changed since. Today's rules will say what is wrong with it.
            earlier = Datasets(as_first_release=True)
            earlier.prepare_all(space, mapper)
            if earlier.first.identity in identities:
                say_if_misread(earlier.first, lambda: earlier.builders[0].prepare(mapper))
                return earlier
    datasets = Datasets()
    datasets.prepare_all(space, mapper)
    return datasets


def _data_of_earlier_sweeps(space: Space) -> set[str]:
    if space.base.run.dir:
        places = [Place.of(space.base.run.dir)]
    else:
        runs = (storage_root() / "runs").children()
        places = [place for place in runs if place.name.startswith(f"sweep-{space.name}-")]

    identities = set()
    for place in places:
        with suppress(UserError):  # Another sweep's damaged record must not stop this one.
            folder = SweepFolder.at(place)
            if folder and folder.reading is None and _settings(folder.identity) == _settings(settings_identity(space)):
                identities.add(folder.identity[DATA_KEY])
    return identities


def _settings(identity: dict[str, Any]) -> dict[str, Any]:
    """The metric is left out as well as the data, because the tokenizers of the data can change it."""
    return {key: value for key, value in identity.items() if key not in (DATA_KEY, "metric", "sweep.mode")}
