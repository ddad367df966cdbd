"""`raylm cache`: what a cache holds, who uses it, and the removal of what nothing needs."""

import os
from collections.abc import Sequence
from typing import Any

from rich.console import Group
from rich.text import Text

from raylm import terminal
from raylm.artifacts.cache_users import noted_users
from raylm.data import node_cache
from raylm.results.cache_entries import BEING_PREPARED, Entry, file_sizes, read_entries
from raylm.results.cache_needs import find_users
from raylm.results.run_folders import common_parent, name_within
from raylm.storage import Place
from raylm.storage.lock import Busy, locked
from raylm.terminal import alert, plural, printable, size

HEADER = ("entry", "size", "holds", "used by")
MAX_USERS_LISTED = 3
NODE_CACHE = "node cache"

Row = dict[str, Any]


class CacheTable(list[Row]):
    """A list with a dict for each entry of a cache. A notebook shows it as a table."""

    def _repr_html_(self) -> str:
        return terminal.html_table(HEADER, self._cells())

    def for_terminal(self) -> Group:
        return Group(terminal.table(HEADER, self._cells()), Text(printable(f"\n{self._summary()}")))

    def _folder(self) -> Place | None:
        return common_parent([Place.of(row["path"]) for row in self if row["kind"] != NODE_CACHE])

    def _cells(self) -> list[list[str]]:
        folder = self._folder()
        return [
            [
                NODE_CACHE if row["kind"] == NODE_CACHE else name_within(folder, Place.of(row["path"])),
                "" if row["bytes"] is None else size(row["bytes"]),
                row["content"],
                _describe_use(row),
            ]
            for row in self
        ]

    def _summary(self) -> str:
        kept = [row for row in self if row["kind"] != NODE_CACHE and not row["removed"]]
        removed = [row for row in self if row["removed"]]
        unused = [row for row in kept if row["unused"]]
        summary = f"{self._folder() or 'The cache'} holds {_total_size(kept)}."
        if removed:
            return f"Removed {_total_size(removed)}.\n{summary}"
        if unused:
            return f"{summary}\nNo known run needs {_total_size(unused)} of that, which --prune removes."
        return f"{summary}\nThere is nothing to remove."


def _total_size(rows: Sequence[Row]) -> str:
    return size(sum(row["bytes"] or 0 for row in rows))


def _describe_use(row: Row) -> str:
    if row["removed"]:
        return "nothing; removed"
    if not row["users"]:
        return f"kept, since {row['kept_because']}" if row["kept_because"] else "nothing"
    names = [user.removeprefix(f"{os.getcwd()}/") for user in row["users"]]
    if len(names) > MAX_USERS_LISTED:
        names[MAX_USERS_LISTED - 1 :] = [f"and {len(names) - MAX_USERS_LISTED + 1:,} more"]
    return "\n".join(names)


def survey(cache: Place, run_folders: Sequence[Place], prune: bool) -> CacheTable:
    """List a cache, the largest entry first. With `prune`, remove the entries that no known run or sweep uses."""
    entries = sorted(read_entries(cache), key=lambda entry: -(entry.bytes or 0))
    users = find_users(cache, entries, run_folders)
    rows = {entry.place: _row(entry, users[entry.place]) for entry in entries}
    unused = [entry for entry in entries if rows[entry.place]["unused"]]

    if prune and unused:
        alert(f"Removing {plural(len(unused), 'folder')} that no known run needs:")
        for entry in unused:
            alert(f"  {entry.place} ({size(entry.bytes or 0)}, {entry.content})")
        for entry in unused:
            rows[entry.place] |= _remove(entry)
        kept_hashes = {hash for entry in entries if not rows[entry.place]["removed"] for hash in entry.shard_hashes}
        _remove_node_copies({hash for entry in unused for hash in entry.shard_hashes} - kept_hashes)
    return CacheTable([*rows.values(), *_node_cache_rows()])


def _row(entry: Entry, users: list[str]) -> Row:
    return {
        "path": str(entry.place),
        "kind": entry.kind,
        "bytes": entry.bytes,
        "content": entry.content,
        "users": users,
        "kept_because": entry.kept_because,
        "unused": not users and not entry.kept_because,
        "removed": False,
    }


def _remove(entry: Entry) -> Row:
    """Remove an entry unless it has come into use since it was looked at. Return the changes to its row."""
    try:
        with locked(entry.place):
            if set(noted_users(entry.place)) - set(entry.notes):
                return {"unused": False, "kept_because": "a run has just started to use it"}
            if entry.seal:
                (entry.place / entry.seal).remove()  # It goes first, so that a half-deleted entry never looks whole.
            entry.place.remove()
    except Busy:
        return {"unused": False, "kept_because": BEING_PREPARED}
    return {"removed": True}


def _remove_node_copies(shard_hashes: set[str]) -> None:
    """The node cache serves all storage roots, so only the copies of removed shards are known to be unused."""
    for hash in shard_hashes:
        (node_cache.root() / "shards" / f"{hash}.arrow").unlink(missing_ok=True)


def _node_cache_rows() -> list[Row]:
    folder = Place.of(node_cache.root())
    total = sum(file_sizes(folder / "shards").values())
    content = f"copies of remote shards, in {folder}"
    entry = Entry(folder, NODE_CACHE, total, content, kept_because="it limits its own size")
    return [_row(entry, users=[])] if total else []
