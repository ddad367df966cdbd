"""Finding the runs, sweeps and comparisons below a folder, for `raylm status`, `raylm report` and `raylm cache`."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple, TypeVar

import yaml

from raylm.artifacts import comparison_folder, run, sweep_folder
from raylm.artifacts.cache_users import ENTRY_NAME
from raylm.errors import RaylmError, UserError
from raylm.storage import Place
from raylm.storage.lock import LOCK, is_locked

T = TypeVar("T")
R = TypeVar("R")

MAX_DEPTH = 4  # The levels of subfolders that are searched. Without a limit, a home folder would take minutes.
PARALLEL_REQUESTS = 16
# What reading a folder raises if its files are missing, cut short, or hold values of the wrong kind.
DAMAGE = (RaylmError, OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, yaml.YAMLError)

_RUN_FILES = {run.RECORD, "config.yaml", "metrics.jsonl", "checkpoints", "report.json", "attempt.json", LOCK}
_SWEEP_FILES = {sweep_folder.RECORD, sweep_folder.TRIALS_TABLE, "trial-000", "attempt.json", LOCK}
_COMPARISON_FILES = {comparison_folder.RECORD, "results.csv", "attempt.json", LOCK}

Kind = Literal["run", "sweep", "comparison"]


class RunFolder(NamedTuple):
    place: Place
    kind: Kind


class Listing(NamedTuple):
    names: set[str]
    folders: list[str]  # Those of the names that are folders, sorted.


def find_all(places: Iterable[Place]) -> list[RunFolder]:
    """Return the runs and sweeps in or below these folders, each once. Raise for a place that is no folder."""
    found: dict[str, RunFolder] = {}
    for place in places:
        folders = find(place)
        if not folders and not place.is_folder():
            problem = "is a file" if place.exists() else "does not exist"
            raise UserError(f"{place} {problem}. Give a run folder, a sweep folder, or a folder that holds some.")
        for folder in folders:
            found.setdefault(real_path(folder.place), folder)
    return list(found.values())


def find(place: Place, depth: int = MAX_DEPTH) -> list[RunFolder]:
    """Return the runs and sweeps in or below a folder, sorted by path. A sweep's trials are left to the sweep."""
    found = []
    level = [place]
    for _ in range(depth + 1):
        subfolders = []
        for folder, listing in zip(level, map_quickly(list_folder, level, place.is_local), strict=True):
            kind = _kind(folder, listing.names)
            if kind:
                found.append(RunFolder(folder, kind))
            elif not _is_cache_entry(folder, listing.names):
                subfolders += [folder / name for name in listing.folders if not name.startswith(".")]
        level = subfolders
    return sorted(found)


def _kind(folder: Place, names: set[str]) -> Kind | None:
    """The names decide, so that a damaged folder is found too. One name is not enough, as other tools use them also."""
    if sweep_folder.RECORD in names and len(names & _SWEEP_FILES) > 1:
        return "sweep"
    if comparison_folder.RECORD in names and len(names & _COMPARISON_FILES) > 1:
        return "comparison"
    if run.RECORD in names and len(names & _RUN_FILES) > 1:
        return "run"
    if {"attempt.json", "config.yaml"} <= names:
        return "run"  # It has lost its run.json.
    is_starting = LOCK in names and not _is_cache_entry(folder, names) and _is_held(folder)
    return "run" if is_starting else None


def _is_cache_entry(folder: Place, names: set[str]) -> bool:
    """A data set may have a great many shards, which are not worth listing."""
    return bool(ENTRY_NAME.fullmatch(folder.name) and names & {LOCK, "manifest.json"})


def _is_held(folder: Place) -> bool:
    try:
        return is_locked(folder, wait=False)
    except DAMAGE:
        return False  # It is some other program's file.


def list_folder(folder: Place) -> Listing:
    """Return what a folder holds. A local one is listed without pyarrow, whose import takes longer than the search."""
    if not folder.is_local:
        is_folder = {info.base_name: info.type.name == "Directory" for info in folder.listing()}
    else:
        try:
            with os.scandir(folder.path) as entries:
                is_folder = {entry.name: entry.is_dir() for entry in entries}
        except OSError:  # It is absent, or it is someone else's.
            is_folder = {}
    return Listing(set(is_folder), sorted(name for name in is_folder if is_folder[name]))


def map_quickly(function: Callable[[T], R], items: Sequence[T], is_local: bool) -> list[R]:
    """Apply a function that reads files to each item. Requests to an object store are slow, so they overlap."""
    if is_local:
        return [function(item) for item in items]
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        return list(pool.map(function, items))


def real_path(place: Place) -> str:
    """Return a name that is the same for all symbolic links to one folder."""
    return os.path.realpath(place.path) if place.is_local else str(place)


def common_parent(places: Sequence[Place]) -> Place | None:
    """Return the deepest folder that holds all these places, or None if there is none."""
    if len({(place.scheme, place.options) for place in places}) != 1:
        return None
    path = os.path.commonpath([place.parent.path for place in places])
    return places[0].at(path) if path.strip("/") else None


def name_within(parent: Place | None, place: Place) -> str:
    """Return a place's path from a parent that `common_parent` gave."""
    return place.path.removeprefix(f"{parent.path}/") if parent else str(place)


def describe_damage(error: Exception) -> str:
    """Return one sentence for an error of `DAMAGE`."""
    if isinstance(error, RaylmError):
        return str(error)
    if isinstance(error, FileNotFoundError):
        return f"{error.filename or error} is missing."
    return f"One of its files is damaged ({type(error).__name__}: {' '.join(str(error).split())})."
