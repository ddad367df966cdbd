"""Which runs and sweeps are known to a cache, and which of its entries each of them uses.

A folder is known if it lies where raylm puts runs, if the user names it, or if it has left a note in an entry. Where
there is doubt about what a folder needs, the entry counts as used.
"""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from raylm.artifacts.cache_users import ENTRY_NAME, User
from raylm.artifacts.comparison_folder import ComparisonFolder
from raylm.artifacts.run import DATA_KEY, Run
from raylm.artifacts.sweep_folder import SweepFolder
from raylm.errors import UserError
from raylm.results import run_folders
from raylm.results.cache_entries import Entry
from raylm.results.run_folders import DAMAGE, RunFolder, real_path
from raylm.results.status import runs_in
from raylm.storage import Place, storage_root
from raylm.terminal import warn


@dataclass
class _Needs:
    """What one folder's own files say that it uses."""

    identities: set[str] = field(default_factory=set)  # Of its data and its initial weights.
    entry_names: set[str] = field(default_factory=set)  # Those that occur in its paths.
    trusts_notes: bool = False  # Its files may not tell all.
    is_unreadable: bool = False

    def includes(self, entry: Entry) -> bool:
        # A run's identity holds only the start of its weights' hash.
        has_identity = any(entry.identity.startswith(known) for known in self.identities) if entry.identity else False
        return has_identity or entry.place.name in self.entry_names


def find_users(cache: Place, entries: Sequence[Entry], named: Sequence[Place]) -> dict[Place, list[str]]:
    """Return the paths of the runs and sweeps that use each entry. `named` are further folders to search."""
    users: dict[Place, set[str]] = {entry.place: set() for entry in entries}
    visible = set()
    noted_entries: dict[str, set[Place]] = {}  # By the real path of the folder that left the note.
    for entry in entries:
        for user in entry.notes:
            if _can_see(user, cache):
                visible.add(user.folder)
                noted_entries.setdefault(real_path(user.folder), set()).add(entry.place)
            else:
                users[entry.place].add(str(user.folder))

    folders = _known_folders(cache, named, sorted(visible))
    is_local = all(folder.place.is_local for folder in folders)
    for folder, needs in zip(folders, run_folders.map_quickly(_read_needs, folders, is_local), strict=True):
        noted = noted_entries.get(real_path(folder.place), set())
        if needs.is_unreadable and not noted:
            warn(f"{folder.place} cannot be read, so it may need anything in the cache. Repair it or delete it.")
            noted = {entry.place for entry in entries if entry.identity}
        for entry in entries:
            if needs.includes(entry) or (needs.trusts_notes and entry.place in noted):
                users[entry.place].add(str(folder.place))
    return {place: sorted(paths) for place, paths in users.items()}


def _can_see(user: User, cache: Place) -> bool:
    """Return whether this process could tell that the user's folder has been deleted."""
    folder = user.folder
    try:
        if folder.is_local:
            os.listdir(folder.path)
        else:
            folder.exists()
        return True
    except (FileNotFoundError, NotADirectoryError):
        # A path on another machine may be on that machine's own disk, unless it lies beside the cache.
        is_beside_cache = cache.is_local and folder.path.startswith(f"{cache.parent.path}/")
        return user.host == socket.gethostname() or is_beside_cache
    except DAMAGE:
        return False


def _known_folders(cache: Place, named: Sequence[Place], noted: Sequence[Place]) -> list[RunFolder]:
    root = storage_root()
    roots = {root / "runs", cache.parent / "runs"}
    if root.is_local:
        roots.add(root)  # A run.dir is often a relative path.
    found = [folder for place in sorted(roots) for folder in run_folders.find(place)]
    found += run_folders.find_all(named)
    found += [folder for place in noted for folder in run_folders.find(place, depth=0)]

    # A folder that is gone may only have been renamed.
    parents = {place.parent for place in noted if place.is_local and not place.exists()}
    found += [folder for parent in sorted(parents) for folder in run_folders.find(parent, depth=1)]
    return list({real_path(folder.place): folder for folder in reversed(found)}.values())


def _read_needs(folder: RunFolder) -> _Needs:
    needs = _Needs()
    try:
        if folder.kind == "run":
            _add_run(needs, Run(folder.place))
            return needs
        needs.trusts_notes = True  # Its trials that have not started may need other data or weights.
        parent = SweepFolder.at(folder.place) if folder.kind == "sweep" else ComparisonFolder.at(folder.place)
        if parent:
            _add_identity(needs, parent.identity)
            needs.entry_names |= {Place.of(path).name for path in parent.state().datasets}
        for run in runs_in(folder.place):
            _add_run(needs, run)
    except DAMAGE:
        needs.trusts_notes = True
        needs.is_unreadable = True
    return needs


def _add_run(needs: _Needs, run: Run) -> None:
    record = run.record()
    if record is None and run.attempt.state().status == "running":
        needs.trusts_notes = True  # It is starting.
        return
    if record is None:
        raise UserError(f"{run.path} has no record.")
    _add_identity(needs, record["identity"])
    needs.entry_names |= {Place.of(path).name for path in run.attempt.state().datasets}
    if run.config_file.exists():
        # A setting may name a file in an entry, as data.tokenizer can.
        needs.entry_names |= set(ENTRY_NAME.findall(run.config_file.read().decode()))


def _add_identity(needs: _Needs, identity: dict[str, str]) -> None:
    needs.identities.add(identity[DATA_KEY])
    if identity.get("train.init_from"):
        needs.identities.add(identity["train.init_from"])
