"""Notes in a cache entry that say which run and sweep folders use it, so that `raylm cache --prune` keeps it.

A `run.dir` can be anywhere, so nothing else leads from the cache to all of its users. Each user has a file of its own,
which needs no lock. A note only says where to look: what a folder needs is read from the folder itself.
"""

import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from raylm.errors import RaylmError
from raylm.storage import Place, digest, outages

USERS_FOLDER = ".users"
# raylm names the data sets and the imported models in a cache by a hash of this form.
ENTRY_NAME = re.compile(r"[0-9a-f]{16}")
_NOTE_NAME_DIGITS = 16


class User(NamedTuple):
    folder: Place
    host: str  # The machine on which `folder` has this meaning.


def note_user(folder: Place, entries: Iterable[Place]) -> None:
    """Note that the run or sweep in `folder` uses these data sets and models. Those outside a cache are left alone."""
    for entry in entries:
        if not ENTRY_NAME.fullmatch(entry.name):
            continue
        note = entry / USERS_FOLDER / f"{digest(str(folder))[:_NOTE_NAME_DIGITS]}.json"
        with outages.without_waiting(), suppress(RaylmError):  # A read-only cache must not stop a run.
            note.write_json({"folder": str(folder), "host": socket.gethostname()})


def noted_users(entry: Place) -> list[User]:
    """Return the folders that have used this entry. They may have been deleted since."""
    files = [file for file in (entry / USERS_FOLDER).children() if file.name.endswith(".json")]
    notes = [file.read_json() for file in files]
    return [User(Place.of(note["folder"]), note["host"]) for note in notes]
