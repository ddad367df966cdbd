"""What it takes to find or rebuild a data set exactly as release 0.1.0 prepared it.

That release misread some corpora: it trained on test splits, merged the rows of tables without quoting, and more. A run
must go on with the data that it began with, so those rules live on behind the flag `as_first_release`. Nothing else
uses them. `as_begun` decides which runs get them.
"""

from typing import Any

from raylm.data.dataset import HELD_OUT_SPLITS
from raylm.settings.config import PATH_SETTINGS, Source
from raylm.storage import Place

_LATER_SETTINGS = {"format", "delimiter", "quoting", "header", "subset", "find_splits"}


def key_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as they went into a cache key. A later setting stays if it is set, and so gives another key."""

    def without_later(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in _LATER_SETTINGS or value is not None}

    mixture = {name: without_later(source) for name, source in settings["mixture"].items()}
    return without_later(settings) | {"mixture": mixture}


def paths_by_split(source: Source) -> dict[str, str | list[str]]:
    """The paths of each split that has any. Their order numbers the work units, and so names the shards."""
    given = {split: getattr(source, setting) for split, setting in PATH_SETTINGS.items() if getattr(source, setting)}
    saved = _saved_dataset_splits(source.path) if isinstance(source.path, str) else None
    if saved is None:
        return given
    return saved | {split: given[split] for split in HELD_OUT_SPLITS if split in given}


def _saved_dataset_splits(path: str) -> dict[str, str | list[str]] | None:
    """The splits of a saved `DatasetDict`, of which all but those named "validation" and "test" were trained on."""
    listing = Place.of(path) / "dataset_dict.json"
    if not listing.exists():
        return None
    names = listing.read_json()["splits"]
    train_paths = [str(listing.parent / name) for name in names if name not in HELD_OUT_SPLITS]
    if not train_paths:
        return None
    held_out = {split: str(listing.parent / split) for split in HELD_OUT_SPLITS if split in names}
    return {"train": train_paths, **held_out}
