"""Which files belong to the corpus that a path names, and which only lie beside it."""

import os
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from raylm.data.read import listing
from raylm.data.read.formats import FORMAT_BY_ENDING
from raylm.data.read.inputs import File
from raylm.errors import UserError
from raylm.settings.config import BUILT_IN_CORPUS
from raylm.storage import Place, in_uploaded_folder

# A file that the user names is read as text if its ending is unknown. These endings are known not to be text.
BINARY_ENDINGS = {".zip", ".tar", ".tgz", ".7z", ".rar", ".pdf", ".doc", ".docx", ".xls", ".xlsx", ".npy", ".bin"}

# What Hugging Face `datasets` saves beside the data. The prefixes count only in a folder with a dataset_info.json.
HF_METADATA_NAMES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
HF_METADATA_PREFIXES = ("state.json", "cache-")

README_PREFIXES = ("readme.", "license.", "licence.")


@dataclass
class FoundFiles:
    files: list[File] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)  # For each path that is not read, the reason.


def find_files(paths: str | Sequence[str], key: str, cache: Place) -> FoundFiles:
    """Every file that `paths` means, once: in the order given, and sorted by path within a folder or glob.

    `key` is the setting that holds `paths`, for messages. Files in the folder `cache` are passed over.
    """
    if isinstance(paths, str):
        paths = [paths]
    found = FoundFiles()
    seen = set()
    for path in paths:
        expanded = _expand(path, key, cache)
        if not expanded.files:
            raise _no_files_error(path, key, expanded.passed_over)
        found.passed_over.update(expanded.passed_over)
        for file in expanded.files:
            real_path = identity(file)
            if real_path not in seen:
                seen.add(real_path)
                found.files.append(file)
    return found


def identity(file: File) -> str:
    """A name that is the same for all symbolic links to one file."""
    return os.path.realpath(file.place.path) if file.place.is_local else str(file.place)


def describe(passed_over: dict[str, str], most: int = 5) -> str:
    """Name the first few files that were passed over, with the reasons. Hidden files matter least, so they go last."""
    ordered = sorted(passed_over.items(), key=lambda item: item[1] == "hidden")
    text = ", ".join(f"{os.path.basename(path)} ({reason})" for path, reason in ordered[:most])
    if len(ordered) > most:
        text += f" and {len(ordered) - most:,} more"
    return text


def _expand(path: str, key: str, cache: Place) -> FoundFiles:
    """The files of one path, which is the built-in corpus, a glob, a folder or a file."""
    if path == BUILT_IN_CORPUS:
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        return FoundFiles([listing.stat(Place.of(module)) for module in modules])

    place = Place.of(path)
    # A name such as "[1] a.csv" only looks like a glob. It is taken literally if it exists locally or matches nothing.
    exists_locally = place.is_local and place.exists()
    if listing.WILDCARD.search(place.path) and not exists_locally:
        matches = listing.glob_files(path)
        if matches:
            # "*.py" asks for files by their ending, known or not, while "*" takes only what a folder would give.
            ending = os.path.splitext(place.name)[1]
            names_an_ending = bool(ending) and not listing.WILDCARD.search(ending)
            return _select(matches, listing.glob_root(place), cache, any_ending=names_an_ending)

    if place.is_folder():
        return _select(list(listing.walk(place)), place, cache, any_ending=False)
    if not place.exists():
        return FoundFiles()
    file = listing.stat(place)
    if file.ending in BINARY_ENDINGS:
        raise UserError(f"{key}: raylm cannot read {file.ending} files such as {place}. Unpack it, or save it as text.")
    return FoundFiles([file])


def _select(files: list[File], root: Place, cache: Place, any_ending: bool) -> FoundFiles:
    """Sort the files below `root`, and pass over those that are not part of the corpus."""
    job_folders = _folders_holding(files, "run.json", "sweep.json")
    output_folders = (f"{cache.path}/", *(folder for folder in job_folders if _is_run_or_sweep(root.at(folder))))
    hf_folders = _folders_holding(files, "dataset_info.json")
    has_records = any(file.format != "text" for file in files)

    def reason_to_pass_over(file: File) -> str | None:
        path = file.place.path
        name = file.place.name
        names_below_root = path.removeprefix(root.path).split("/")
        if any(part.startswith(".") or part == "__MACOSX" for part in names_below_root):
            return "hidden"
        if path.startswith(output_folders):
            return "raylm's own output"
        if name in HF_METADATA_NAMES or (path.startswith(hf_folders) and name.startswith(HF_METADATA_PREFIXES)):
            return "describes the data set"
        # Among text files a README is one more document, but beside JSON or Parquet files it is not.
        if has_records and file.format == "text" and name.lower().startswith(README_PREFIXES):
            return "describes the data set"
        if not any_ending and file.ending not in FORMAT_BY_ENDING:
            return "unknown ending"
        return None

    found = FoundFiles()
    for file in sorted(files, key=lambda file: file.place.path):
        reason = reason_to_pass_over(file)
        if reason:
            found.passed_over[str(file.place)] = reason
        else:
            found.files.append(file)
    return found


def _folders_holding(files: list[File], *names: str) -> tuple[str, ...]:
    """The folders that hold a file with one of these names. Each ends in a slash, for `str.startswith`."""
    return tuple(f"{file.place.parent.path}/" for file in files if file.place.name in names)


def _is_run_or_sweep(folder: Place) -> bool:
    """A corpus may have a run.json of its own, so a second file must confirm that raylm wrote this folder."""
    return (folder / "config.yaml").exists() or (folder / "trials.csv").exists()


def _no_files_error(path: str, key: str, passed_over: dict[str, str]) -> UserError:
    place = Place.of(path)
    if passed_over:
        return UserError(
            f"{key}: nothing in {place} can be read; it has {describe(passed_over)}. The endings known are "
            f"{' '.join(FORMAT_BY_ENDING)}. To read others as text, name them by a glob such as '{place}/**/*.py'."
        )

    if listing.WILDCARD.search(place.path):
        problem = "matches no file"
    elif place.is_folder():
        problem = "is an empty folder"
    else:
        problem = "does not exist"
    remedy = "Check the path."
    if in_uploaded_folder() and place.is_local:
        remedy = (
            "This job runs in an uploaded copy of --working-dir, which leaves out all that .gitignore names. "
            "Put the data where the cluster can read it, and give its absolute path or URI."
        )
    return UserError(f"{key}: {place} {problem}. {remedy}")
