"""Finding the files that a path names: a file, a folder, a glob or an archive."""

import os
import sysconfig
from dataclasses import dataclass, field, replace
from pathlib import Path

from raylm.codecs import audio
from raylm.data.read import listing
from raylm.data.read.archives import Members
from raylm.data.read.folder_rules import AUDIO_REASON, FolderRules, Search, is_binary, is_readme
from raylm.data.read.formats import FORMAT_BY_ENDING, TOKEN_FORMATS
from raylm.data.read.inputs import AUDIO_ADVICE, File
from raylm.errors import UserError
from raylm.settings.config import BUILT_IN_CORPUS
from raylm.storage import Place, in_uploaded_folder


@dataclass
class FoundFiles:
    files: list[File] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)  # For each path that is not read, the reason.
    root: Place | None = None  # The folder or archive that was searched. It is None for a file that the user named.
    listed: list[File] = field(default_factory=list)  # All files below `root`, read or not.


def find_files(path: str, search: Search) -> FoundFiles:
    """The files of the built-in corpus, a glob, a folder, an archive or a file, sorted by path."""
    found = _expand(path, search)
    if not found.files:
        raise _no_files_error(path, search, found.passed_over)
    if search.format:
        found.files = [replace(file, format=search.format) for file in found.files]
    return found


def identity(file: File) -> str:
    """A name that is the same for all symbolic links to one file."""
    return os.path.realpath(file.place.path) if file.place.is_local else str(file.place)


def describe(passed_over: dict[str, str], most: int = 5) -> str:
    """Name the first few files that were passed over, with the reasons. Hidden files matter least, so they go last."""
    ordered = sorted(passed_over.items(), key=lambda item: item[1] == "hidden")
    text = ", ".join(f"{Place.of(path).name} ({reason})" for path, reason in ordered[:most])
    if len(ordered) > most:
        text += f" and {len(ordered) - most:,} more"
    return text


def _expand(path: str, search: Search) -> FoundFiles:
    if path == BUILT_IN_CORPUS:
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        return FoundFiles([listing.stat(Place.of(module)) for module in modules])

    place = Place.of(path)
    # A name such as "[1] a.csv" only looks like a glob. It is taken literally if it exists locally or matches nothing.
    exists_locally = place.is_local and place.exists()
    if listing.WILDCARD.search(place.path) and not exists_locally:
        matches = listing.glob_files(path) or listing.glob_files(listing.with_literal_brackets(path))
        if matches:
            # "*.py" asks for files by their ending, known or not, while "*" takes only what a folder would give.
            ending = os.path.splitext(place.name)[1]
            names_an_ending = bool(ending) and not listing.WILDCARD.search(ending)
            return _select(matches, listing.glob_root(place), search, any_ending=names_an_ending)

    if place.is_folder():
        return _select(list(listing.walk(place)), place, search)
    if not place.exists():
        return FoundFiles()
    file = listing.stat(place)
    if place in search.members:
        return _select([file], _top_folder(search.members[place]) or place, search)
    _refuse_binary(file, search)
    return FoundFiles([file])


def _top_folder(members: Members) -> Place | None:
    """The deepest folder that holds all of an archive. Most archives are made of one folder.

    What macOS adds beside that folder, such as `._NAME` and `.DS_Store`, does not count.
    """
    places = [file.place for file in members.files]
    folders = [place.parent for place in places if not place.name.startswith(".") and "/__MACOSX/" not in place.path]
    return folders[0].at(os.path.commonpath([folder.path for folder in folders])) if folders else None


def _refuse_binary(file: File, search: Search) -> None:
    if file.is_audio and not search.takes_audio and not search.as_first_release:
        raise UserError(f"{search.key}: {file.place} is audio, and this run is on text ({AUDIO_ADVICE}).")
    if not search.as_first_release and is_binary(file):
        raise UserError(
            f"{search.key}: raylm cannot read {file.ending} files such as {file.place}. Unpack it, or save it as text."
        )


def _select(files: list[File], root: Place, search: Search, any_ending: bool = False) -> FoundFiles:
    """Sort the files below `root`, and pass over those that are not part of the corpus."""
    found = FoundFiles(root=root)
    for file in files:
        members = search.members.get(file.place, Members([file], links=[]))
        found.listed += members.files
        found.passed_over |= {str(link): "a link inside an archive" for link in members.links}
    found.listed.sort(key=lambda file: file.place.path)
    if search.as_first_release:  # It knew no token files, and read one as text if a glob asked for it.
        found.listed = [replace(file, format="text") if file.format in TOKEN_FORMATS else file for file in found.listed]

    folder = FolderRules(found.listed, root, search)
    for file in found.listed:
        is_asked_for = any_ending and not file.unpacked
        reason = folder.reason_to_pass_over(file, is_asked_for)
        if reason:
            found.passed_over[str(file.place)] = reason
        else:
            _refuse_binary(file, search)
            found.files.append(file)

    has_audio = AUDIO_REASON in found.passed_over.values()
    if has_audio and all(file.is_metadata or is_readme(file) for file in found.files):
        advice = " To train on the transcripts alone, name their file." if found.files else ""
        raise UserError(f"{search.key}: {root} holds audio, and this run is on text ({AUDIO_ADVICE}).{advice}")
    return found


def _no_files_error(path: str, search: Search, passed_over: dict[str, str]) -> UserError:
    place = Place.of(path)
    key = search.key
    if passed_over and search.takes_audio:
        return UserError(
            f"{key}: {place} has no recordings, but only {describe(passed_over)}. Audio files end in "
            f"{' '.join(audio.ENDINGS)}. Convert others."
        )
    if passed_over:
        return UserError(
            f"{key}: nothing in {place} can be read; it has {describe(passed_over)}. The endings known are "
            f"{' '.join(FORMAT_BY_ENDING)}. To read others, name their format, as in data.format=text or "
            f"data.format=jsonl, or ask for them by a glob such as '{place}/**/*.py'."
        )

    if listing.WILDCARD.search(place.path):
        problem = "matches no file"
    elif place.exists():
        problem = "is an empty folder" if place.is_folder() else "is an empty archive"
    else:
        problem = "does not exist"
    remedy = "Check the path."
    if in_uploaded_folder() and place.is_local:
        remedy = (
            "This job runs in an uploaded copy of --working-dir, which leaves out all that .gitignore names. "
            "Put the data where the cluster can read it, and give its absolute path or URI."
        )
    return UserError(f"{key}: {place} {problem}. {remedy}")
