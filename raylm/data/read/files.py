"""Which files a path means, and what kind each is."""

import glob
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from raylm.errors import UserError
from raylm.settings.config import BUILT_IN_CORPUS
from raylm.storage import Place, in_uploaded_folder

FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather", ".ipc"], "arrow"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
}
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bzip2", ".xz": "xz"}
_CONTAINERS = {".zip", ".tar", ".tgz", ".7z", ".rar", ".pdf", ".doc", ".docx", ".xls", ".xlsx", ".npy", ".bin"}
_DESCRIPTIONS = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class File:
    place: Place
    size: int
    modified: int  # Nanoseconds; 0 where the store does not say.

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(os.path.splitext(self.place.name)[1].lower())

    @property
    def ending(self) -> str:
        name = os.path.splitext(self.place.name)[0] if self.compression else self.place.name
        return os.path.splitext(name)[1].lower()

    @property
    def format(self) -> str:
        return FORMATS.get(self.ending, "text")


@dataclass
class Found:
    files: list[File] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)  # Path: reason.


def find_files(paths: str | Sequence[str], key: str, cache: Place) -> Found:
    """Every file that `paths` means, once, in the order given and by name within a folder or glob."""
    found = Found()
    seen = set()
    for path in [paths] if isinstance(paths, str) else paths:
        more = _expand(path, key, cache)
        if not more.files:
            raise _nothing_in(path, key, more)
        found.passed_over |= more.passed_over
        for file in more.files:
            if (real := identity(file)) not in seen:
                found.files.append(file)
            seen.add(real)
    return found


def identity(file: File) -> str:
    """The same for all links to one file."""
    return os.path.realpath(file.place.path) if file.place.is_local else str(file.place)


def _expand(path: str, key: str, cache: Place) -> Found:
    if path == BUILT_IN_CORPUS:
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        return Found([_file(Place.of(module)) for module in modules])
    place = Place.of(path)
    is_glob = _WILDCARD.search(place.path) and (not place.is_local or not place.exists())
    if is_glob and (matches := _glob(place, path)):
        files = [file for match in matches for file in (_walk(match) if isinstance(match, Place) else [match])]
        # `*.py` asks for these files by their ending; `*` takes what a folder would.
        names_ending = not _WILDCARD.search(os.path.splitext(place.name)[1] or "*")
        return _sift(files, _fixed_part(place), cache, any_ending=names_ending)
    if place.is_folder():
        return _sift(list(_walk(place)), place, cache, any_ending=False)
    if not place.exists():
        return Found()
    file = _file(place)
    if file.ending in _CONTAINERS:
        raise UserError(f"{key}: raylm cannot read {file.ending} files such as {place}. Unpack it, or save it as text.")
    return Found([file])


def _file(place: Place) -> File:
    if not place.is_local:
        info = place.info()
        return File(place, info.size, info.mtime_ns or 0)
    try:
        status = os.stat(place.path)
    except OSError as error:
        raise UserError(f"Cannot read {place}: {error.strerror}. If it is a broken link, mend or remove it.") from None
    return File(place, status.st_size, status.st_mtime_ns)


def _walk(folder: Place) -> Iterator[File]:
    if not folder.is_local:
        listing = folder.listing(recursive=True)
        yield from (File(folder.at(info.path), info.size, info.mtime_ns or 0) for info in listing if info.is_file)
        return

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    visited = set()
    for parent, folders, names in os.walk(folder.path, onerror=refuse, followlinks=True):
        folders.sort()
        if (real := os.path.realpath(parent)) in visited:  # A link that leads in a circle.
            folders.clear()
            continue
        visited.add(real)
        yield from (_file(Place(os.path.join(parent, name))) for name in names)


def _fixed_part(pattern: Place) -> Place:
    return pattern.at(_WILDCARD.split(pattern.path)[0].rpartition("/")[0])


def _glob(pattern: Place, written: str) -> list[File | Place]:
    """The matching files, and as places the matching folders."""
    if pattern.is_local:
        matches = map(Place.of, glob.glob(os.path.expanduser(written.removeprefix("file://")), recursive=True))
        return [match if match.is_folder() else _file(match) for match in matches]
    parts = pattern.path.split("/")
    return [file for file in _walk(_fixed_part(pattern)) if _matches(file.place.path.split("/"), parts)]


def _matches(names: list[str], pattern: list[str]) -> bool:
    """Whether the pattern matches this path or a folder above it."""
    if not pattern or not names:
        return not pattern
    if pattern[0] == "**":
        return _matches(names, pattern[1:]) or _matches(names[1:], pattern)
    return fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])


def _sift(files: list[File], root: Place, cache: Place, any_ending: bool) -> Found:
    """Part the corpus from what merely lies beside it."""

    def folders_with(*names: str) -> tuple[str, ...]:
        return tuple(f"{file.place.parent.path}/" for file in files if file.place.name in names)

    outputs = (f"{cache.path}/", *folders_with("run.json", "sweep.json"))
    outputs = tuple(folder for folder in outputs if folder == outputs[0] or _is_ours(root.at(folder)))
    saved_datasets = folders_with("dataset_info.json")
    has_records = any(file.format != "text" for file in files)

    def reason(file: File) -> str | None:
        path, name = file.place.path, file.place.name
        if any(part.startswith(".") or part == "__MACOSX" for part in path.removeprefix(root.path).split("/")):
            return "hidden"
        if path.startswith(outputs):
            return "raylm's own output"
        if name in _DESCRIPTIONS or (path.startswith(saved_datasets) and name.startswith(("state.json", "cache-"))):
            return "describes the data set"
        if has_records and file.format == "text" and name.lower().startswith(("readme.", "license.", "licence.")):
            return "describes the data set"
        return None if any_ending or file.ending in FORMATS else "unknown ending"

    found = Found()
    for file in sorted(files, key=lambda file: file.place.path):
        if why := reason(file):
            found.passed_over[str(file.place)] = why
        else:
            found.files.append(file)
    return found


def _is_ours(folder: Place) -> bool:
    return (folder / "config.yaml").exists() or (folder / "trials.csv").exists()


def _nothing_in(path: str, key: str, found: Found) -> UserError:
    place = Place.of(path)
    if found.passed_over:
        return UserError(
            f"{key}: nothing in {place} can be read; it has {describe(found.passed_over)}. The endings known are "
            f"{' '.join(FORMATS)}. To read others as text, name them by a glob such as '{place}/**/*.py'."
        )
    problem = "is an empty folder" if place.is_folder() else "does not exist"
    remedy = "Check the path."
    if in_uploaded_folder() and place.is_local:
        remedy = (
            "This job runs in an uploaded copy of --working-dir, which leaves out all that .gitignore names. "
            "Put the data where the cluster can read it, and give its absolute path or URI."
        )
    return UserError(f"{key}: {place} {'matches no file' if _WILDCARD.search(place.path) else problem}. {remedy}")


def describe(passed_over: dict[str, str], most: int = 5) -> str:
    visible_first = sorted(passed_over.items(), key=lambda item: item[1] == "hidden")
    named = ", ".join(f"{os.path.basename(path)} ({why})" for path, why in visible_first[:most])
    return named + f" and {len(passed_over) - most:,} more" * (len(passed_over) > most)
