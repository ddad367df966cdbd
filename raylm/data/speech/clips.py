"""Finding the audio file that a row of metadata names. A name is relative to its table, and must stay in the corpus."""

import os
import posixpath
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from raylm.codecs import audio
from raylm.data.read import listing
from raylm.data.read.inputs import AUDIO_FORMAT, File, Span
from raylm.data.speech.tables import Flaw, Row, Table, clip_name
from raylm.storage import Place
from raylm.storage.place import is_uri

CLIP_FOLDERS = ("", "wavs", "clips")  # Beside the table, as in LJ Speech, and as in Common Voice.
LINKED_OUTSIDE = "clips that are links to files outside the corpus"  # A key of the counts.


class Clip(NamedTuple):
    file: File
    prompt: tuple[str, ...] = ()
    origin: str = ""  # The table and the line that name it, if any do.


class ClipFinder:
    """Looks up names among the files below one root."""

    def __init__(self, root: Place, listed: Iterable[File], archives: Iterable[Place]) -> None:
        self.root = root
        self._real_folder = cache(os.path.realpath)  # Many clips share a folder.
        listed = list(listed)
        if not root.is_local and not any(file.is_audio for file in listed):
            listed = list(listing.walk(root))  # One listing is far quicker than a request for each clip.

        self._files = {_comparable(file.place.path): file for file in listed}
        # A table beside an archive names the clips as they would lie once that is unpacked.
        for archive in archives:
            for file in listed:
                if file.place.path.startswith(f"{archive.path}/"):
                    unpacked_path = archive.parent.path + file.place.path.removeprefix(archive.path)
                    self._files.setdefault(_comparable(unpacked_path), file)

    def clips_of(self, table: Table, counts: Counter[str]) -> Iterator[Clip | Flaw]:
        seen = set()
        for row in table.rows(Span(table.file), counts):
            clip = row if isinstance(row, Flaw) else self._clip(row, table.file.place.parent)
            if isinstance(clip, Clip):
                counts["clips that are listed more than once"] += clip.file.place in seen
                counts[LINKED_OUTSIDE] += self._is_linked_outside(clip.file)
                seen.add(clip.file.place)
            yield clip

    def _clip(self, row: Row, folder: Place) -> Clip | Flaw:
        name = clip_name(row.speech)
        if not name or "\0" in name:
            return Flaw("without a clip", f"{row.origin}: the row does not name a clip")

        relative = name.replace("\\", "/")  # A table that was written on Windows has backslashes.
        path = posixpath.normpath(posixpath.join(folder.path, relative))
        if is_uri(name) or not self._is_inside(path, self.root.path):
            return Flaw(
                "outside the corpus",
                f"{row.origin}: the clip {name} lies outside {self.root}. Copy it there, or give a folder that holds "
                "both in data.path",
            )

        endings = [""] if name.lower().endswith(audio.ENDINGS) else audio.ENDINGS
        for subfolder in CLIP_FOLDERS:
            for ending in endings:
                candidate = posixpath.normpath(posixpath.join(folder.path, subfolder, relative + ending))
                file = self._look_up(candidate)
                if file:
                    return Clip(replace(file, format=AUDIO_FORMAT), row.prompt, row.origin)
        if self._look_up(path):
            return Flaw("not audio", f"{row.origin}: the clip {name} ends in none of {' '.join(audio.ENDINGS)}")
        return Flaw("missing", f"{row.origin}: the clip {name} is missing from {folder}")

    def _look_up(self, path: str) -> File | None:
        if not self._is_inside(path, self.root.path):
            return None
        file = self._files.get(_comparable(path))
        if file is None and self.root.is_local and os.path.isfile(path):
            return listing.stat(Place(path))
        return file

    def _is_linked_outside(self, file: File) -> bool:
        if file.unpacked or not file.place.is_local:
            return False
        path = file.place.path
        real_path = os.path.realpath(path) if os.path.islink(path) else self._real_folder(os.path.dirname(path))
        return not self._is_inside(real_path, self._real_folder(self.root.path))

    @staticmethod
    def _is_inside(path: str, folder: str) -> bool:
        return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _comparable(path: str) -> str:
    """macOS stores an accent apart from its letter, while a table usually has the two joined."""
    return unicodedata.normalize("NFC", path)
