"""Fixing each hub repository of a corpus at one commit, so that a push during preparation cannot mix two versions."""

import re

from raylm.settings.config import PATH_SETTINGS, Source
from raylm.storage import Place
from raylm.storage.place import HUB_SCHEME

_COMMIT = re.compile(r"@([0-9a-f]{40})(?=/|$)")


class Pins:
    def __init__(self) -> None:
        self.commits: dict[str, str] = {}  # By the repository's URI, with the revision that the user gave.

    def apply(self, source: Source) -> Source:
        """Return the source with a commit in each of its hf:// paths."""
        changes: dict[str, str | list[str]] = {}
        for key in PATH_SETTINGS.values():
            paths = getattr(source, key)
            if paths:
                changes[key] = self._pin(paths) if isinstance(paths, str) else [self._pin(path) for path in paths]
        return source.model_copy(update=changes)

    def _pin(self, path: str) -> str:
        place = Place.of(path)
        if place.scheme != HUB_SCHEME:
            return path
        from raylm.storage.hub_store import HubPath  # It imports the hub's client.

        where = HubPath.parse(place.path)
        repository = place.at(str(where._replace(file="")))
        if str(repository) not in self.commits:
            self.commits[str(repository)] = str(HubPath.parse(repository.pinned().path).revision)
        return str(place.at(str(where._replace(revision=self.commits[str(repository)]))))


def without_commit(place: Place) -> str:
    """Return the place as text that stays the same when a hub repository gets a new commit."""
    return _COMMIT.sub("", str(place)) if place.scheme == HUB_SCHEME else str(place)
