"""Listing the files in a folder or behind a glob, on a local disk or in an object store."""

import glob
import os
import re
from collections.abc import Iterator

from raylm.data.read.formats import format_of
from raylm.data.read.inputs import File
from raylm.errors import UserError
from raylm.storage import Place

WILDCARD = re.compile(r"[*?[]")


def stat(place: Place) -> File:
    """Look up one file's size and modification time."""
    if not place.is_local:
        info = place.info()
        return _file(place, info.size, info.mtime_ns)
    try:
        status = os.stat(place.path)
    except OSError as error:
        raise UserError(f"Cannot read {place}: {error.strerror}. If it is a broken link, mend or remove it.") from None
    return _file(place, status.st_size, status.st_mtime_ns)


def _file(place: Place, size: int, modified: int | None) -> File:
    return File(place, size, modified=modified or 0, format=format_of(place.name))


def walk(folder: Place) -> Iterator[File]:
    """Every file in a folder and its subfolders. Links are followed."""
    if not folder.is_local:
        for info in folder.listing(recursive=True):
            if info.is_file:
                yield _file(folder.at(info.path), info.size, info.mtime_ns)
        return

    visited = set()
    for parent, subfolders, names in os.walk(folder.path, onerror=_raise_unlistable, followlinks=True):
        subfolders.sort()  # Of several links to one folder, the same one must win every time.
        real_path = os.path.realpath(parent)
        if real_path in visited:  # Links may form a cycle.
            subfolders.clear()
            continue
        visited.add(real_path)
        for name in names:
            yield stat(Place(os.path.join(parent, name)))


def _raise_unlistable(error: OSError) -> None:
    raise UserError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")


def glob_root(pattern: Place) -> Place:
    """The deepest folder of a glob that has no wildcard in its path."""
    before_wildcard = WILDCARD.split(pattern.path)[0]
    return pattern.at(before_wildcard.rpartition("/")[0])


def with_literal_brackets(pattern: str) -> str:
    """The glob in which "[2024] notes" is a folder's name, and not a choice of one digit."""
    return re.sub(r"(\[[*?\[]\])|\[", lambda match: match[1] or "[[]", pattern)  # "[[]" and "[*]" are escapes already.


def glob_files(pattern: str) -> list[File]:
    """The files that match a glob, and all files in the folders that match it."""
    place = Place.of(pattern)
    if not place.is_local:
        regex = glob_regex(place.path)
        return [file for file in walk(glob_root(place)) if regex.match(file.place.path)]

    # The pattern is used as it was written. `place.path` adds the current folder, whose name may hold brackets.
    local_pattern = os.path.expanduser(pattern.removeprefix("file://"))
    _check_listable(local_pattern)
    files: list[File] = []
    for path in glob.glob(local_pattern, recursive=True):
        match = Place.of(path)
        if match.is_folder():
            files.extend(walk(match))
        else:
            files.append(stat(match))
    return files


def _check_listable(pattern: str) -> None:
    """`glob` passes in silence over a folder that it cannot list, so this tries each folder that it has to list."""
    parents = pattern
    while WILDCARD.search(parents):
        parents, name = os.path.split(parents)
        if not WILDCARD.search(name):
            continue
        listed = os.path.join(parents or ".", "**" if name == "**" else "", "")
        for folder in glob.glob(listed, recursive=True):
            try:
                os.scandir(folder).close()
            except OSError as error:
                _raise_unlistable(error)


def glob_regex(pattern: str) -> re.Pattern[str]:
    """A regular expression for the paths that match a glob or lie in a folder that does."""
    from fsspec.utils import glob_translate  # fsspec is slow to import, and only remote globs need it.

    # fsspec differs from the local `glob` in two ways. It refuses "**" inside a name, which means "*" there.
    pattern = "/".join(name if name == "**" else re.sub(r"\*+", "*", name) for name in pattern.split("/"))
    regex = f"{glob_translate(pattern)}|{glob_translate(f'{pattern}/**')}"
    # And it lets a negated set such as "[!a]" match a slash.
    return re.compile(re.sub(r"\[\^(?!/\])", "(?!/)[^", regex))
